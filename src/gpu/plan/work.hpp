// Steps as kernels see them, and the further work that a candidate may add before or after one.
#pragma once

#include <cstdint>

#include "gpu/plan/launch.hpp"
#include "gpu/plan/memory.hpp"

namespace fusemm::gpu {

/// Throws a Rejection if the step's two panels are not laid out alike.
Work work_of(lower::Step step);

/// Whether the kernel does so with a reciprocal and one correction.
bool divides_by_constant(const lower::Step& step, const lower::Instruction& instruction);

/// A sum of each row in which all but one column are masked out.
struct PickedColumn {
  int value = 0;   ///< The instruction that is masked.
  int column = 0;  ///< The one that gives the column, the same all along the row.
};

/// Such a sum needs no mask: a subtile can tell at once that it has none of the columns.
std::optional<PickedColumn> picked_column(const lower::Step& step, const lower::Reduction& reduction);

/// About how many instructions the program takes for one element.
int program_weight(const lower::Step& step);

/// Whether a step without a product loads along its rows, and stores bytes down its columns.
bool transposes_bytes(const Work& work);

/// The copy of `operand`, which has `rows` rows, into aligned scratch. Points the operand at the copy.
Work pack(std::vector<lower::Access>& operand, std::int64_t rows, std::int64_t k, RaggedAxis ragged,
          Memory& memory);

/// A K split whose parts a second kernel adds.
struct SeparateSplit {
  Work parts;  ///< Stores each part's accumulators.
  Work total;  ///< Adds them, and runs the program.
};

SeparateSplit split_separately(const Work& work, int parts, Memory& memory);

}  // namespace fusemm::gpu
