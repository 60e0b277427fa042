#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "fusemm/options.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

/// What a call would do.
struct Plan {
  int launches = 0;  ///< Kernels; on the CPU, steps.
  std::size_t workspace_bytes = 0;
  Config config;       ///< Every choice made for the largest product.
  std::string source;  ///< The generated CUDA; empty on the CPU.
  std::string report;  ///< What was chosen, what was rejected, and why.
};

/// Counters for this process.
struct Stats {
  std::int64_t compiles = 0;    ///< Kernels compiled by NVRTC.
  std::int64_t cache_hits = 0;  ///< Plans and kernels that were found ready.
  std::int64_t tunings = 0;     ///< Problems that were autotuned.
};

Stats stats();

}  // namespace fusemm
#pragma GCC visibility pop
