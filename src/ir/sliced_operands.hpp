// Where a slice is all that is used of a product, an operand is sliced instead.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/graph.hpp"

namespace fusemm::ir {

enum class SliceGoal : std::uint8_t {
  /// To spare products before the last, as when only the last token of a model is wanted.
  rows_of_chains,
  /// Also to pad a gradient after the backward products, and not at its widest. Logits are often shifted, or
  /// cut to the true vocabulary, before their loss.
  narrow_gradients,
};

/// Nothing, if no slice serves the goal.
std::optional<Graph> with_operands_sliced(const Graph& graph, SliceGoal goal);

}  // namespace fusemm::ir
