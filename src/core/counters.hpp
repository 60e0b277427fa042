#pragma once

#include <atomic>
#include <cstdint>

namespace fusemm {

/// What stats() reads.
struct Counters {
  std::atomic<std::int64_t> compiles{0};
  std::atomic<std::int64_t> cache_hits{0};
  std::atomic<std::int64_t> tunings{0};
};

inline constinit Counters counters;

}  // namespace fusemm
