// What the forward pass saves, and what the backward pass computes again.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace fusemm::grad {

/// A tensor that the forward pass writes: a node, in its own type or in that of its registers.
struct Output {
  ir::NodeId node = 0;
  DType dtype = DType::f32;

  friend bool operator==(const Output&, const Output&) = default;
};

/// How the backward pass comes by one form of a node.
struct ValueSource {
  bool is_needed = false;
  int output = -1;  ///< The output that holds it. With none, it is computed from its operands.
  /// Of a stored form: the unrounded value serves, since a product will round it.
  bool is_value = false;
};

/// By node, for Primal::value and Primal::stored.
struct ValueSources {
  std::vector<ValueSource> values;
  std::vector<ValueSource> stored;
};

/// Whether the backward pass computes the node again from the stored form of its operands.
inline bool reads_stored_operands(const ir::Node& node) {
  return is_product(node) || node.op == ir::Op::gather_along || node.op == ir::Op::quantize;
}

/// Given what the chain rule needs, marks all that this needs in turn. `outputs` starts as the graph's
/// results, and gains what must be saved.
void choose_saved(const ir::Graph& graph, ValueSources& sources, std::vector<Output>& outputs,
                  bool may_round);

}  // namespace fusemm::grad
