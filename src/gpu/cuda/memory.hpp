// Memory on a GPU.
#pragma once

#include <cstddef>
#include <memory>

namespace fusemm::cuda {

/// Aligned to 256 bytes. Freeing it waits for the device.
std::shared_ptr<void> allocate(int device, std::size_t bytes);

/// These are ordered on `stream`. Either side of a copy may be on the host.
void copy(int device, void* to, const void* from, std::size_t bytes, void* stream);
void fill(int device, void* to, unsigned char byte, std::size_t bytes, void* stream);
void synchronize(int device, void* stream);

}  // namespace fusemm::cuda
