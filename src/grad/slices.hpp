// Logits are often shifted, or cut to the true vocabulary, before their loss.
#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace fusemm::grad {

/// Where a slice is all that is used of a wide product, slices an operand instead. The gradient is then
/// padded after the backward products, and not at its widest. Nothing, if there is no such slice.
std::optional<ir::Graph> with_operands_sliced(const ir::Graph& graph);

}  // namespace fusemm::grad
