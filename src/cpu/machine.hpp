// What the planner knows about the processor.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "cpu/simd/routines.hpp"

namespace fusemm::cpu {

struct SimdLevel {
  std::string_view name;
  const simd::Routines* routines = nullptr;
  /// The base level whose vectors it uses. Levels with the same base share tuning records.
  std::string_view vectors = name;
};

struct Machine {
  SimdLevel simd;
  int threads = 1;
  std::int64_t l1_bytes = 32 << 10;  ///< One core's data cache.
  std::int64_t l2_bytes = 512 << 10;
};

/// Those that this processor can run, the fastest last.
std::span<const SimdLevel> simd_levels();

/// Throws InvalidArgument for an unknown name, and Unsupported for a level that this processor lacks.
SimdLevel find_simd_level(std::string_view name);

/// With the level that FUSEMM_SIMD names, or else the fastest, and the threads that the caller may use now.
Machine this_machine();

}  // namespace fusemm::cpu
