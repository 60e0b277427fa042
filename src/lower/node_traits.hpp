// What the sweep knows of a node before it starts.
#pragma once

#include <vector>

#include "lower/lower.hpp"

namespace fusemm::lower {

/// A node made of at most this many is computed again however often it is needed.
inline constexpr int kCheapNodes = 8;

struct Traits {
  int stage = 0;             ///< Products and wide reductions on the longest path to it.
  bool in_epilogue = false;  ///< It belongs to the step of a product.
  int cost = 1;              ///< Nodes in its expression, counted up to just past kCheapNodes.
};

std::vector<Traits> traits_of(const ir::Graph& graph, const Capabilities& capabilities);

/// By node: whether it leads to a result that is not a float of 16 bits or fewer,
/// other than through a product.
std::vector<bool> nodes_behind_wide_results(const ir::Graph& graph);

/// By node: whether its last bits may decide a comparison, or which element is chosen.
std::vector<bool> nodes_behind_choices(const ir::Graph& graph);

/// By node: whether it leads to a comparison, a ranking or an exponential. A backward pass may compute
/// such a node again, and must then get what the forward pass had. It never computes a plain sum again.
std::vector<bool> nodes_that_need_their_bits(const ir::Graph& graph);

}  // namespace fusemm::lower
