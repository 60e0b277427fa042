// What the planner and the code generator look for in a step's program: its cost, and its cheaper forms.
#pragma once

#include <optional>
#include <vector>

#include "lower/step.hpp"

namespace fusemm::gpu {

/// Whether the instruction is a division that op::div_by_constant can do, by a reciprocal and one correction.
bool divides_by_constant(const lower::Step& step, const lower::Instruction& instruction);

/// sum(where(column == label, value, 0)) along each row, as in cross entropy: it picks one column.
struct PickedColumn {
  int value = 0;   ///< The instruction that is masked.
  int column = 0;  ///< The instruction that gives the row's label.
};

/// Nothing, unless the reduction has that form. The kernel then skips each subtile that holds no label's
/// column.
std::optional<PickedColumn> picked_column(const lower::Step& step, const lower::Reduction& reduction);

/// About how many instructions the program takes for one element.
int program_weight(const lower::Step& step);

/// For each instruction: whether it depends only on row reductions, scalars and constants, and so is the same
/// all along a row.
std::vector<bool> row_values_of(const lower::Step& step);

}  // namespace fusemm::gpu
