// The part of the CUDA driver's interface that we use, loaded at run time so that building needs no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "gpu/cuda/library.hpp"

namespace fusemm::cuda {

using Status = int;
/// A context, library, kernel, stream, event or graph.
using Handle = void*;

struct LaunchAttribute {
  int id = 0;
  alignas(8) int value[16] = {};
};

struct LaunchConfig {
  unsigned grid[3] = {1, 1, 1};
  unsigned block[3] = {1, 1, 1};
  unsigned shared_bytes = 0;
  Handle stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

/// The SMs of a context.
struct SmResource {
  int type = 0;
  unsigned char internal[92] = {};
  unsigned count = 0;
  unsigned smallest_part = 0;
  unsigned coscheduled = 0;  ///< How many are sure to lie together. Drivers before CUDA 13 do not say.
  unsigned char spare[148] = {};
};

struct Driver {
  Library library;

  Status (*init)(unsigned) = library["cuInit"];
  Status (*error_text)(Status, const char**) = library["cuGetErrorString"];
  Status (*device_count)(int*) = library["cuDeviceGetCount"];
  Status (*device_name)(char*, int, int) = library["cuDeviceGetName"];
  Status (*device_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  Status (*retain_context)(Handle*, int) = library["cuDevicePrimaryCtxRetain"];
  Status (*current_context)(Handle*) = library["cuCtxGetCurrent"];
  Status (*push_context)(Handle) = library["cuCtxPushCurrent_v2"];
  Status (*pop_context)(Handle*) = library["cuCtxPopCurrent_v2"];
  Status (*current_device)(int*) = library["cuCtxGetDevice"];
  /// It came with green contexts, in CUDA 12.4.
  Status (*context_resource)(Handle, SmResource*, int) = library.optional("cuCtxGetDevResource");

  Status (*load_library)(Handle*, const void*, int*, void**, unsigned, int*, void**,
                         unsigned) = library["cuLibraryLoadData"];
  Status (*get_kernel)(Handle*, Handle, const char*) = library["cuLibraryGetKernel"];
  Status (*set_kernel_attribute)(int, int, Handle, int) = library["cuKernelSetAttribute"];
  Status (*function_in_context)(Handle*, Handle) = library["cuKernelGetFunction"];
  Status (*launch)(const LaunchConfig*, Handle, void**, void**) = library["cuLaunchKernelEx"];
  Status (*encode_tensor_map)(void* map, int type, unsigned rank, void* address, const std::uint64_t* extents,
                              const std::uint64_t* strides, const unsigned* box, const unsigned* steps,
                              int interleave, int swizzle, int promotion,
                              int fill) = library["cuTensorMapEncodeTiled"];

  Status (*allocate)(void**, std::size_t) = library["cuMemAlloc_v2"];
  Status (*free)(void*) = library["cuMemFree_v2"];
  Status (*register_host)(void*, std::size_t, unsigned) = library["cuMemHostRegister_v2"];
  Status (*mapped_address)(std::uint64_t*, void*, unsigned) = library["cuMemHostGetDevicePointer_v2"];
  Status (*allocate_on)(void**, std::size_t, Handle) = library["cuMemAllocAsync"];
  Status (*free_on)(void*, Handle) = library["cuMemFreeAsync"];
  Status (*copy)(void*, const void*, std::size_t, Handle) = library["cuMemcpyAsync"];
  Status (*fill)(void*, unsigned char, std::size_t, Handle) = library["cuMemsetD8Async"];

  Status (*create_stream)(Handle*, unsigned) = library["cuStreamCreate"];
  Status (*destroy_stream)(Handle) = library["cuStreamDestroy_v2"];
  Status (*synchronize)(Handle) = library["cuStreamSynchronize"];
  Status (*stream_context)(Handle, Handle*) = library["cuStreamGetCtx"];
  Status (*stream_id)(Handle, std::uint64_t*) = library["cuStreamGetId"];
  Status (*wait_for_event)(Handle, Handle, unsigned) = library["cuStreamWaitEvent"];
  Status (*capture_status)(Handle, int*) = library["cuStreamIsCapturing"];
  Status (*capture_info)(Handle, int* status, std::uint64_t* id, Handle* graph, const Handle**,
                         std::size_t*) = library["cuStreamGetCaptureInfo_v2"];
  Status (*begin_capture)(Handle, int) = library["cuStreamBeginCapture_v2"];
  Status (*end_capture)(Handle, Handle*) = library["cuStreamEndCapture"];
  Status (*instantiate_graph)(Handle*, Handle, std::uint64_t) = library["cuGraphInstantiateWithFlags"];
  Status (*launch_graph)(Handle, Handle) = library["cuGraphLaunch"];
  Status (*destroy_graph)(Handle) = library["cuGraphDestroy"];
  Status (*destroy_executable)(Handle) = library["cuGraphExecDestroy"];
  Status (*create_user_object)(Handle*, void*, void (*)(void*), unsigned,
                               unsigned) = library["cuUserObjectCreate"];
  Status (*retain_user_object)(Handle, Handle, unsigned, unsigned) = library["cuGraphRetainUserObject"];
  Status (*exchange_capture_mode)(int*) = library["cuThreadExchangeStreamCaptureMode"];
  Status (*create_event)(Handle*, unsigned) = library["cuEventCreate"];
  Status (*destroy_event)(Handle) = library["cuEventDestroy_v2"];
  Status (*record_event)(Handle, Handle) = library["cuEventRecord"];
  Status (*query_event)(Handle) = library["cuEventQuery"];
  Status (*synchronize_event)(Handle) = library["cuEventSynchronize"];
  Status (*elapsed_ms)(float*, Handle, Handle) = library["cuEventElapsedTime"];
};

/// Loads and starts the driver at first use. Throws Unsupported if there is none, or no GPU.
const Driver& driver();

/// Throws a LaunchError that says what was being done, unless `status` is success.
void check(Status status, std::string_view action);

/// The newest CUDA that the driver runs, as in 13000. 0 if there is no driver. It does not start the driver.
int driver_version();

}  // namespace fusemm::cuda
