// Memory that is laid out when planning, and found once for each call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/integers.hpp"
#include "cpu/simd/routines.hpp"

namespace fusemm::cpu {

using simd::kCacheLine;

/// Hands out offsets into a block that does not exist yet. No two parts share a cache line.
class MemoryPlan {
 public:
  std::int64_t reserve(std::int64_t bytes) {
    const std::int64_t offset = bytes_;
    bytes_ += round_up(bytes, kCacheLine);
    return offset;
  }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  std::int64_t bytes_ = 0;
};

/// Aligned for a workspace. Throws std::bad_alloc.
std::shared_ptr<void> allocate(std::int64_t bytes);

/// For memory that is new, and about to be written whole: a fault for each small page can take longer than a
/// short K's arithmetic. It is only advice, and ignores small blocks.
void prefer_huge_pages(void* start, std::int64_t bytes);

/// A block that belongs to the calling thread and only ever grows. The next call may move it.
std::byte* thread_memory(std::int64_t bytes);

}  // namespace fusemm::cpu
