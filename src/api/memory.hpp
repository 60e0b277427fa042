#pragma once

#include <cstdint>
#include <memory>

#include "fusemm/memory.hpp"

namespace fusemm::api {

/// From the caller's allocator, if there is one. Aligned to 16 bytes.
std::shared_ptr<void> allocate(std::int64_t bytes, Device device, const MemoryOptions& memory);

}  // namespace fusemm::api
