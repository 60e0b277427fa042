// Compiled code on a device.
#pragma once

#include <string>

#include "gpu/cuda/driver.hpp"

namespace fusemm::cuda {

/// From the disk cache, or else compiled and put there.
std::string binary_of(const std::string& source, const std::string& name, int capability);

/// The kernel `name` of `source`, allowed `shared_bytes`. A source is compiled once on a machine and loaded
/// once on a device. It is never unloaded, since a captured graph may still use it. It belongs to no context,
/// and runs in that of the stream.
Handle load_kernel(int device, const std::string& source, const std::string& name, int shared_bytes);

}  // namespace fusemm::cuda
