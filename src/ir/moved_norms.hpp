// An RMS norm's scale for each row commutes with a product.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph.hpp"

namespace fusemm::ir {

/// A shorter row fits in one tile, whose epilogue can normalise it.
inline constexpr std::int64_t kShortestMovedNorm = 257;

/// Whether to move the norm of the node `normalised` past `product`.
using MoveChoice = std::function<bool(NodeId normalised, NodeId product)>;

/// Turns (x * scale * gain) @ w into ((x * gain) @ w) * scale, where nothing but chosen products take the
/// norm. Nothing, if there is no such norm.
std::optional<Graph> with_moved_norms(const Graph& graph, const MoveChoice& is_chosen);

/// What the node sums the squares of, along the last axis, before any conversion.
std::optional<NodeId> summed_squares(const Graph& graph, const Node& node);

/// Whether the product is the left operand of another, as x @ a is in LoRA. Moving a norm past it would leave
/// a scale that keeps the adapter and the main product from sharing an accumulator.
bool starts_adapter(const Graph& graph, NodeId product);

}  // namespace fusemm::ir
