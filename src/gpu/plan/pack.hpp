// A pack is a kernel that first copies an operand into a layout that the main loop can load at full speed.
#pragma once

#include <cstdint>
#include <vector>

#include "gpu/plan/memory.hpp"
#include "gpu/plan/work.hpp"

namespace fusemm::gpu {

/// The work that copies the panels of `operand` into aligned scratch. Points the operand at the copy.
Work pack(std::vector<lower::Access>& operand, std::int64_t rows, std::int64_t k, RaggedAxis ragged,
          Memory& memory);

}  // namespace fusemm::gpu
