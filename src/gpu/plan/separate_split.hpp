// Split-K in two kernels: one stores each part's accumulators, and the other adds them and runs the epilogue.
#pragma once

#include "gpu/plan/memory.hpp"
#include "gpu/plan/work.hpp"

namespace fusemm::gpu {

struct SeparateSplit {
  Work parts;  ///< Stores each part's accumulators.
  Work total;  ///< Adds them, and runs the program.
};

SeparateSplit split_separately(const Work& work, int parts, Memory& memory);

}  // namespace fusemm::gpu
