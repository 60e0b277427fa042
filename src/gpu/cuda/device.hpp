// The GPUs of this machine, and their contexts.
#pragma once

#include "gpu/cuda/driver.hpp"
#include "gpu/plan/gpu.hpp"

namespace fusemm::cuda {

int device_count();

/// The part of a GPU that a green context has. The default is the whole.
struct Partition {
  int sms = 0;
  int largest_cluster = 0;

  [[nodiscard]] bool is_whole() const { return sms == 0; }
};

/// Where work on the stream runs. Starts no context.
Partition partition_of(int device, Handle stream);

/// Starts no context. Throws InvalidArgument if there is no such device.
gpu::Gpu gpu_of(int device, Partition partition = {});

/// Starts it at first use.
Handle primary_context(int device);

/// Makes a device current in this thread, for its lifetime.
class DeviceScope {
 public:
  /// The default streams are those of the current context. So, as the CUDA runtime does, work stays in the
  /// caller's if that is on the device, and else takes the primary one. Only that one is never destroyed.
  enum class Context : std::uint8_t { callers, primary };

  explicit DeviceScope(int device, Context context = Context::callers);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

/// Lets this thread load modules and allocate while a stream is being captured into a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  static constexpr int kRelaxed = 2;
  int mode_ = kRelaxed;
};

bool is_capturing(int device, Handle stream);

}  // namespace fusemm::cuda
