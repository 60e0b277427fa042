#include "api/memory.hpp"

#include <cstring>

#include "api/layouts.hpp"
#include "api/region.hpp"
#include "core/dtype.hpp"
#include "cpu/memory.hpp"
#include "gpu/cuda/memory.hpp"
#include "gpu/cuda/reclaim.hpp"
#include "io/array.hpp"

namespace fusemm {
namespace {

void check_copyable(const char* name, const TensorView& view) {
  api::check_stride_count(view, [&] { return name; });
  if (api::strides_of(view) != api::strides_of({view.data, view.dtype, view.shape})) {
    throw InvalidArgument(text("{} has shape {} and strides {}, but it must be row-major", name,
                               to_string(view.shape), to_string(view.strides)));
  }
  if (view.data == nullptr && !api::is_empty(view))
    throw InvalidArgument(text("{} has a null address, which only an empty tensor may", name));
}

}  // namespace

std::shared_ptr<void> api::allocate(std::int64_t bytes, Device device, const MemoryOptions& memory) {
  if (!memory.allocate) {
    if (device.kind == Device::Kind::cpu) return cpu::allocate(bytes);
    std::shared_ptr<void> own = cuda::allocate(device.index, bytes);
    cuda::keep_if_captured(own, device.index, memory.stream);
    return own;
  }
  std::shared_ptr<void> given = memory.allocate(bytes, device);
  if (given == nullptr || reinterpret_cast<std::uintptr_t>(given.get()) % lower::kMaxAlignment != 0) {
    throw InvalidArgument(text("allocate gave the address {}, but it must be a multiple of {} and not null",
                               given.get(), lower::kMaxAlignment));
  }
  return given;
}

OwnedTensor allocate_tensor(DType dtype, const Dims& shape, Device device, const MemoryOptions& memory) {
  const std::int64_t bytes = io::dense_bytes(shape, bytes_of(dtype));
  const std::shared_ptr<void> allocated = bytes > 0 ? api::allocate(bytes, device, memory) : nullptr;
  return {{allocated.get(), dtype, shape, device}, allocated};
}

void copy_tensor(const TensorView& from, const TensorView& to, void* stream) {
  if (from.dtype != to.dtype || from.shape != to.shape) {
    throw InvalidArgument(text("the source is {} {}, but the destination is {} {}: type and shape must match",
                               to_string(from.dtype), to_string(from.shape), to_string(to.dtype),
                               to_string(to.shape)));
  }
  const std::int64_t bytes = io::dense_bytes(from.shape, bytes_of(from.dtype));
  check_copyable("the source", from);
  check_copyable("the destination", to);
  if (from.device.kind == to.device.kind && from.device != to.device) {
    throw Unsupported(text("a copy from {} to {} needs two streams: copy it to the CPU first",
                           to_string(from.device), to_string(to.device)));
  }
  if (bytes == 0) return;
  if (from.device == to.device && api::overlap(api::region_of(from), api::region_of(to)) != api::Overlap::no)
    throw InvalidArgument("the source shares memory with the destination: they must be disjoint");

  const Device device = from.device.kind == Device::Kind::cuda ? from.device : to.device;
  if (device.kind == Device::Kind::cpu) {
    std::memcpy(to.data, from.data, bytes);
  } else {
    cuda::copy(device.index, to.data, from.data, bytes, stream);
    cuda::synchronize(device.index, stream);
  }
}

}  // namespace fusemm
