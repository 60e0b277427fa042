#include "gpu/cuda/memory.hpp"

#include "gpu/cuda/device.hpp"

namespace fusemm::cuda {

std::shared_ptr<void> allocate(int device, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  void* address = nullptr;
  check(driver().allocate(&address, bytes), text("allocate {} bytes on cuda:{}", bytes, device));
  return {address, [device](void* memory) {
            try {
              // In the primary context, freeing waits for the streams of green contexts too.
              const DeviceScope owner(device, DeviceScope::Context::primary);
              const RelaxedCapture allowed;
              driver().free(memory);
            } catch (const Error&) {
              // The driver has shut down, and taken the memory with it.
            }
          }};
}

void copy(int device, void* to, const void* from, std::size_t bytes, void* stream) {
  const DeviceScope scope(device);
  if (bytes > 0) check(driver().copy(to, from, bytes, stream), "copy memory");
}

void fill(int device, void* to, unsigned char byte, std::size_t bytes, void* stream) {
  const DeviceScope scope(device);
  if (bytes > 0) check(driver().fill(to, byte, bytes, stream), "fill memory");
}

void synchronize(int device, void* stream) {
  const DeviceScope scope(device);
  check(driver().synchronize(stream), "finish the work on a stream");
}

}  // namespace fusemm::cuda
