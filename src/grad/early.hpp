// Early gradients: the forward pass makes them, while it has each chunk of a wide product at hand. Only one
// number has a gradient, so the backward pass need only scale them.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace fusemm::grad {

/// The graph with more results. First come the gradients of its result `loss`, each in the type in which it
/// is saved. Then, in the same order, come the nodes that they belong to.
struct EarlyGradients {
  ir::Graph graph;
  std::size_t loss = 0;
  std::size_t count = 0;
};

/// Nothing, unless one number is all that has a gradient,
/// and it reduces a wide product that nothing else needs.
std::optional<EarlyGradients> with_early_gradients(const ir::Graph& graph, const std::vector<bool>& active);

}  // namespace fusemm::grad
