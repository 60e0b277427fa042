// The chain rule, for each primitive and for a whole graph.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::grad {

/// A value for each node of a graph, or nothing.
using NodeValues = std::vector<std::optional<Value>>;

/// How the backward pass gets at the forward pass's nodes.
struct Primal {
  std::function<Value(ir::NodeId)> value;
  /// The node rounded to its type and read from memory, so that every reader sees the same bits.
  std::function<Value(ir::NodeId)> stored;
  bool may_round = false;  ///< As Options::rounds_intermediates.
};

/// A gradient that arrives at a node from outside the graph.
struct Seed {
  ir::NodeId node;
  Value gradient;
};

/// Whether the node's derivative with respect to one operand is 0 wherever it has one.
inline bool is_flat(const ir::Node& node, int side) {
  if (node.op == ir::Op::with_gradient) return side == 0;
  if (node.op == ir::Op::with_zero_gradient) return side == 1;
  return node.op == ir::Op::floor || node.op == ir::Op::round;
}

/// The gradient of each node that is `active` and that a seed reaches. With a `region`, only its nodes
/// pass theirs on.
NodeValues propagate(const ir::Graph& graph, const std::vector<bool>& active, const std::vector<Seed>& seeds,
                     const Primal& primal, const std::vector<bool>& region = {});

}  // namespace fusemm::grad
