#include "ir/moved_norms.hpp"

#include <algorithm>

#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

NodeId unconverted(const Graph& graph, NodeId id) {
  while (is_conversion(graph.nodes[id].op)) id = graph.nodes[id].operands[0];
  return id;
}

Dims column_shape(const Node& node) { return spliced(node.shape, node.shape.size() - 1, 1, {1}); }

class NormMover {
 public:
  NormMover(const Graph& graph, const MoveChoice& is_chosen) : graph_(graph), nodes_(graph.nodes) {
    for (const Node& node : nodes_) {
      const auto is_number = [&](NodeId id) { return is_number_[id]; };
      is_number_.push_back(node.op != Op::input && node.op != Op::arange &&
                           std::ranges::all_of(operands_of(node), is_number));
      magnitudes_.push_back(magnitude_of(node));
      scaled_.push_back(scaling_of(node));
    }
    keep_those_that_only_feed(is_chosen);
  }

  std::optional<Graph> run() {
    if (std::ranges::none_of(scaled_, &std::optional<Scaled>::has_value)) return std::nullopt;
    parts_.resize(nodes_.size());
    Graph moved = flattened(rewritten(
        graph_, [&](NodeId id, const std::vector<Value>& operands) { return rewrite(id, operands); }));
    moved.argument_names = graph_.argument_names;
    return moved;
  }

 private:
  /// A value that grows as the sum of the squares of each row of `source`, to this power.
  struct Magnitude {
    NodeId source;
    double power;
  };

  /// A value that has a norm's scale as a factor.
  struct Scaled {
    NodeId source;
    int side;         ///< The operand that leads to the scale.
    bool is_first;    ///< That operand is the scale itself.
    DType narrowest;  ///< Of the casts on the way.
  };

  struct Parts {
    Value unscaled;
    Value scale;  ///< With a last axis of 1.
  };

  [[nodiscard]] std::optional<Magnitude> magnitude_of(const Node& node) const {
    if (const auto source = summed_squares(graph_, node)) {
      if (row_length(nodes_[*source]) < kShortestMovedNorm) return std::nullopt;
      return Magnitude{*source, 1};
    }
    if (info(node.op).operands == 0) return std::nullopt;
    const bool is_binary = info(node.op).operands == 2;
    const int side = is_binary && is_number_[node.operands[0]] ? 1 : 0;
    const std::optional<Magnitude>& inner = magnitudes_[node.operands[side]];
    if (!inner || (is_binary && !is_number_[node.operands[1 - side]])) return std::nullopt;
    switch (node.op) {
      case Op::sqrt: return Magnitude{inner->source, inner->power / 2};
      case Op::rsqrt: return Magnitude{inner->source, inner->power / -2};
      case Op::div: return Magnitude{inner->source, side == 0 ? inner->power : -inner->power};
      case Op::reshape:
      case Op::expand:
        return row_length(nodes_[node.operands[0]]) == 1 || row_length(node) == 1 ? inner : std::nullopt;
      case Op::promote:
      case Op::cast:
      case Op::add:
      case Op::mul:
      case Op::maximum: return inner;
      default: return std::nullopt;
    }
  }

  [[nodiscard]] bool has_factor(NodeId id, NodeId factor) const {
    const auto is_it = [&](NodeId other) { return unconverted(graph_, other) == factor; };
    const Node& node = nodes_[unconverted(graph_, id)];
    return is_it(id) || (node.op == Op::mul && std::ranges::any_of(operands_of(node), is_it));
  }

  /// Whether the node is a column that is broadcast along the rows.
  [[nodiscard]] bool is_broadcast_column(NodeId id) const {
    const Node& node = nodes_[id];
    return node.op == Op::expand && row_length(nodes_[node.operands[0]]) == 1;
  }

  [[nodiscard]] std::optional<Scaled> scaling_of(const Node& node) const {
    if (!has_full_range(node.dtype)) return std::nullopt;
    const bool multiplies = node.op == Op::mul || node.op == Op::div;
    for (int side = 0; side < info(node.op).operands; ++side) {
      const NodeId operand = node.operands.at(side);
      const std::optional<Magnitude>& scale = magnitudes_[operand];
      if (multiplies && scale && is_broadcast_column(operand) &&
          scale->power == (node.op == Op::div && side == 1 ? 0.5 : -0.5) &&
          (node.op == Op::mul || side == 1) && has_factor(node.operands[1 - side], scale->source))
        return Scaled{scale->source, side, true, DType::f64};

      const std::optional<Scaled>& inner = scaled_[operand];
      const bool keeps_rows = node.op == Op::reshape && row_length(node) == row_length(nodes_[operand]);
      const bool passes = keeps_rows || node.op == Op::promote || node.op == Op::mul ||
                          (node.op == Op::div && side == 0) || (node.op == Op::cast && !is_as_stored(node));
      if (!inner || !passes) continue;
      const bool narrows = node.op == Op::cast && holds(inner->narrowest, node.dtype);
      return Scaled{inner->source, side, false, narrows ? node.dtype : inner->narrowest};
    }
    return std::nullopt;
  }

  /// A norm that is needed for anything else has to be made anyway.
  void keep_those_that_only_feed(const MoveChoice& is_chosen) {
    std::vector<bool> is_needed(nodes_.size());
    for (const NodeId result : graph_.results) is_needed[result] = true;
    for (auto id = static_cast<NodeId>(nodes_.size()); id-- > 0;) {
      const Node& user = nodes_[id];
      for (int side = 0; side < info(user.op).operands; ++side) {
        const NodeId operand = user.operands.at(side);
        const std::optional<Scaled>& scaled = scaled_[operand];
        if (!scaled) continue;
        // A cast may be left to the operand's own rounding, unless it is to a narrower type.
        const bool is_taken = user.op == Op::matmul && side == 0 &&
                              holds(scaled->narrowest, nodes_[operand].dtype) &&
                              is_chosen(scaled->source, id);
        const std::optional<Scaled>& outer = scaled_[id];
        const bool passes_on = outer && !outer->is_first && outer->side == side && !is_needed[id];
        if (!is_taken && !passes_on) is_needed[operand] = true;
      }
    }
    for (std::size_t id = 0; id < nodes_.size(); ++id) {
      std::optional<Scaled>& scaled = scaled_[id];
      if (scaled && (scaled->is_first ? is_needed[id] : !scaled_[nodes_[id].operands.at(scaled->side)]))
        scaled.reset();
    }
  }

  [[nodiscard]] Parts parts_of(const Node& node, const Scaled& scaled, std::vector<Value> operands) const {
    if (scaled.is_first) {
      const Value column = expand(inside(operands[scaled.side]).operand(0), column_shape(node));
      return {operands[1 - scaled.side], node.op == Op::div ? reciprocal(column) : column};
    }
    const auto& [unscaled, scale] = parts_[node.operands.at(scaled.side)].value();
    if (node.op == Op::cast) return {promote(unscaled, node.dtype), scale};
    operands[scaled.side] = unscaled;
    return {make(node, operands), reshape(scale, column_shape(node))};
  }

  Value rewrite(NodeId id, const std::vector<Value>& operands) {
    const Node& node = nodes_[id];
    if (const std::optional<Scaled>& scaled = scaled_[id]) parts_[id] = parts_of(node, *scaled, operands);
    if (node.op != Op::matmul || !parts_[node.operands[0]]) return make(node, operands);
    const auto& [unscaled, scale] = parts_[node.operands[0]].value();
    return promote(make(node, {promote(unscaled, operands[0].dtype()), operands[1]}) * scale, node.dtype);
  }

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  /// These four are by node.
  std::vector<bool> is_number_;
  std::vector<std::optional<Magnitude>> magnitudes_;
  std::vector<std::optional<Scaled>> scaled_;
  std::vector<std::optional<Parts>> parts_;
};

}  // namespace

std::optional<NodeId> summed_squares(const Graph& graph, const Node& node) {
  if ((node.op != Op::sum && node.op != Op::mean) || node.attributes != Dims{node.shape.size() - 1})
    return std::nullopt;
  const Node& square = graph.nodes[unconverted(graph, node.operands[0])];
  if (square.op != Op::mul || square.operands[0] != square.operands[1]) return std::nullopt;
  return unconverted(graph, square.operands[0]);
}

bool starts_adapter(const Graph& graph, NodeId product) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    if (node.op != Op::matmul) return false;
    NodeId left = unconverted(graph, node.operands[0]);
    while (graph.nodes[left].op == Op::reshape) left = unconverted(graph, graph.nodes[left].operands[0]);
    return left == product;
  });
}

std::optional<Graph> with_moved_norms(const Graph& graph, const MoveChoice& is_chosen) {
  return NormMover(graph, is_chosen).run();
}

}  // namespace fusemm::ir
