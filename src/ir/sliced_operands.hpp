// Where a slice is all that is used of a product, an operand is sliced instead. Both functions give nothing
// if no slice serves their purpose.
#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace fusemm::ir {

/// Moves a slice back through a chain of products, as when only the last token of a model is wanted.
std::optional<Graph> with_chains_sliced(const Graph& graph);

/// Slices the operands of wide products, so that a gradient is padded after the backward products, and not at
/// its widest. Logits are often shifted, or cut to the true vocabulary, before their loss.
std::optional<Graph> with_wide_products_sliced(const Graph& graph);

}  // namespace fusemm::ir
