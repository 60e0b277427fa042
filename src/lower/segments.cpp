// Sums of products as one product, whose K is in segments.
#include <algorithm>
#include <cmath>
#include <map>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "lower/passes.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

using ir::NodeId;
using ir::Op;

/// The attributes of a joined product. Its literal is the constant of the first segment's scale.
enum JoinedAttribute : std::uint8_t { kSegmentCount, kScalarPosition };

/// One of the products that a sum adds.
struct Addend {
  NodeId id = 0;  ///< Of the product, or of its transpose.
  Scale scale;
};

/// The product of two scales. Nothing, if one number could not hold it without a loss of range.
std::optional<Scale> times(const Scale& a, const Scale& b) {
  const Scale both{a.constant * b.constant, a.scalar ? a.scalar : b.scalar};
  if ((a.scalar && b.scalar) || !std::isnormal(static_cast<float>(both.constant))) return std::nullopt;
  return both;
}

/// A scale stays on the accumulators, where it rounds as it would in the epilogue. Moved to an operand, it
/// could overflow f16. So one addend may have a scale, and goes first.
class SumJoiner {
 public:
  SumJoiner(const Problem& problem, int most)
      : problem_(problem),
        nodes_(problem.graph.nodes),
        most_(most),
        uses_(count_uses(problem.graph)),
        is_taken_(nodes_.size()) {}

  std::optional<ir::Graph> run() {
    for (auto id = static_cast<NodeId>(nodes_.size()) - 1; id >= 0; --id) {
      if (nodes_[id].op != Op::add) continue;
      std::vector<Addend> addends;
      for (const NodeId operand : operands_of(nodes_[id])) collect(operand, {}, addends);
      choose_sums(id, addends);
    }
    if (sums_.empty()) return std::nullopt;
    return ir::flattened(ir::rewritten(problem_.graph, [&](NodeId id, const std::vector<Value>& operands) {
      return values_.emplace_back(rewrite(id, operands));
    }));
  }

 private:
  /// Whether the node only hands on its operand's values, in their order.
  [[nodiscard]] bool passes_on(const ir::Node& node) const {
    if (!is_conversion(node.op)) return node.op == Op::reshape;
    return converted_type(node) == register_type(nodes_[node.operands[0]].dtype);
  }

  /// The node as a number that the host can work out, at least as exactly as `type` holds it.
  [[nodiscard]] std::optional<Scale> scale_of(NodeId id, DType type, int levels = 8) const {
    const ir::Node& node = nodes_[id];
    const DType held = register_type(node.dtype);
    if (levels == 0 || !is_floating(type) || (held != type && held != DType::f64)) return std::nullopt;
    if (node.op == Op::constant) return Scale{node.literal.real};
    if (node.op == Op::scalar) return Scale{1, argument_position(node)};
    const auto operand = [&](int side) { return scale_of(node.operands[side], type, levels - 1); };
    if (node.op == Op::promote || node.op == Op::reshape || node.op == Op::expand) return operand(0);
    const auto first = node.op == Op::mul || node.op == Op::div ? operand(0) : std::nullopt;
    const auto second = first ? factor_of(node, 1, type, levels - 1) : std::nullopt;
    return second ? times(*first, *second) : std::nullopt;
  }

  /// What one side of a `mul` or a `div` multiplies the other by.
  [[nodiscard]] std::optional<Scale> factor_of(const ir::Node& node, int side, DType type,
                                               int levels = 8) const {
    const std::optional<Scale> scale = scale_of(node.operands[side], type, levels);
    if (node.op == Op::mul) return scale;
    if (side == 0 || !scale || scale->scalar) return std::nullopt;
    const bool inverts_exactly = std::abs(scale->constant) == std::ldexp(1.0, std::ilogb(scale->constant));
    return inverts_exactly ? std::optional(Scale{1 / scale->constant}) : std::nullopt;
  }

  [[nodiscard]] bool is_negated(NodeId id) const {
    const ir::Node& node = nodes_[id];
    if (passes_on(node)) return is_negated(node.operands[0]);
    const auto negates = [&](NodeId factor) {
      return scale_of(factor, register_type(node.dtype)).value_or(Scale{}).constant < 0;
    };
    if (node.op != Op::mul && node.op != Op::div) return node.op == Op::neg;
    return std::ranges::any_of(operands_of(node), negates);
  }

  /// Finds the products that the sum adds. It leaves differences and scaled sums closed, so that terms which
  /// may cancel are still added as they were written.
  void collect(NodeId id, const Scale& scale, std::vector<Addend>& addends) const {
    const ir::Node& node = nodes_[id];
    if (uses_[id] > 1 || is_taken_[id]) return;
    if (is_plain_product(node)) return addends.push_back({id, scale});
    const bool opens = node.op == Op::add && scale == Scale{} && !is_negated(node.operands[0]) &&
                       !is_negated(node.operands[1]);
    if (opens || passes_on(node)) collect(node.operands[0], scale, addends);
    if (opens) collect(node.operands[1], scale, addends);
    for (int side = 0; side < 2 && (node.op == Op::mul || node.op == Op::div); ++side) {
      const std::optional<Scale> factor = factor_of(node, side, register_type(node.dtype));
      const std::optional<Scale> both = factor ? times(scale, *factor) : std::nullopt;
      // Only constants are known to stay in range when they are multiplied first.
      if (both && *both != Scale{-1} && (!both->scalar || scale == Scale{} || factor == Scale{}))
        return collect(node.operands[1 - side], *both, addends);
    }
  }

  [[nodiscard]] const ir::Node& product_under(const ir::Node& node) const {
    const int last = node.shape.size() - 1;
    const bool transposes = node.op == Op::permute && uses_[node.operands[0]] == 1 &&
                            node.attributes[last] == last - 1 && node.attributes[last - 1] == last &&
                            std::is_sorted(node.attributes.begin(), node.attributes.end() - 2);
    return transposes ? nodes_[node.operands[0]] : node;
  }

  [[nodiscard]] bool is_plain_product(const ir::Node& node) const {
    const ir::Node& product = product_under(node);
    return product.op == Op::matmul && !is_coded(problem_, product.operands[0]) &&
           !is_coded(problem_, product.operands[1]);
  }

  /// The operand on that side, once a transposed product has exchanged them.
  [[nodiscard]] NodeId operand_of(const Addend& addend, int side) const {
    const ir::Node& node = nodes_[addend.id];
    return product_under(node).operands[node.op == Op::matmul ? side : 1 - side];
  }

  [[nodiscard]] bool can_join(const Addend& a, const Addend& b) const {
    const auto match = [&](int side) {
      return nodes_[operand_of(a, side)].dtype == nodes_[operand_of(b, side)].dtype;
    };
    return nodes_[a.id].shape == nodes_[b.id].shape && match(0) && match(1);
  }

  void choose_sums(NodeId root, std::vector<Addend> addends) {
    std::ranges::stable_sort(addends, {}, [](const Addend& addend) { return addend.scale == Scale{}; });
    for (const Addend& first : addends) {
      std::vector<Addend> sum;
      for (const Addend& addend : addends) {
        if (is_taken_[first.id] || std::ssize(sum) == most_) break;
        const bool fits = &addend == &first || (&addend > &first && addend.scale == Scale{});
        if (!is_taken_[addend.id] && fits && can_join(first, addend)) sum.push_back(addend);
      }
      if (sum.size() < 2) continue;
      for (const Addend& addend : sum) is_taken_[addend.id] = true;
      sums_[root].push_back(std::move(sum));
    }
  }

  [[nodiscard]] Value joined(const std::vector<Addend>& sum) const {
    const auto operand = [&](int side) {
      std::optional<Value> all;
      for (const Addend& addend : sum) {
        Value next = values_[operand_of(addend, side)];
        if (nodes_[addend.id].op != Op::matmul) next = transpose(next);
        const int axis = next.rank() - 1 - side;
        const Dims shape =
            ir::spliced(next.shape(), axis, 1, {next.size(axis) + (all ? all->size(axis) : 0)});
        all = all ? ir::make({.op = Op::concat, .dtype = next.dtype(), .shape = shape, .attributes = {axis}},
                             {*all, next})
                  : next;
      }
      return all.value();
    };
    const auto& [id, scale] = sum.front();
    return ir::make({.op = Op::matmul,
                     .dtype = nodes_[id].dtype,
                     .shape = nodes_[id].shape,
                     .attributes = {std::ssize(sum), scale.scalar.value_or(-1)},
                     .literal = {.real = scale.constant}},
                    {operand(0), operand(1)});
  }

  /// The node without the addends that were taken from it, and with the products that they became.
  Value rewrite(NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = nodes_[id];
    const auto taken =
        std::ranges::count_if(operands_of(node), [&](NodeId operand) { return is_taken_[operand]; });
    Value value = ir::make(node, operands);
    if (taken == 1 && node.op == Op::add) {
      value = ir::promote(operands[is_taken_[node.operands[0]] ? 1 : 0], node.dtype);
    } else if (taken > 0) {
      is_taken_[id] = true;
    }
    for (const std::vector<Addend>& sum : sums_[id]) {
      const Value product = ir::promote(reshape(joined(sum), node.shape), node.dtype);
      value = is_taken_[id] ? product : ir::make(node, {product, value});
      is_taken_[id] = false;
    }
    return value;
  }

  const Problem& problem_;
  const std::vector<ir::Node>& nodes_;
  int most_;
  std::vector<int> uses_;
  std::vector<bool> is_taken_;  ///< All of the node's value has gone into a sum further on.
  std::map<NodeId, std::vector<std::vector<Addend>>> sums_;  ///< By the `add` that they stand in for.
  std::vector<Value> values_;
};

}  // namespace

void share_accumulators(Problem& problem, int most) {
  if (most < 2 || std::ranges::count(problem.graph.nodes, Op::matmul, &ir::Node::op) < 2) return;
  if (std::optional<ir::Graph> graph = SumJoiner(problem, most).run()) problem.graph = std::move(*graph);
}

std::vector<SegmentNodes> segments_of(const ir::Graph& graph, const ir::Node& product) {
  std::vector<SegmentNodes> segments = {SegmentNodes{{product.operands[0], product.operands[1]}}};
  if (product.attributes.empty()) return segments;
  while (std::ssize(segments) < product.attributes[kSegmentCount]) {
    const auto& left = graph.nodes[segments.front().operands[0]].operands;
    const auto& right = graph.nodes[segments.front().operands[1]].operands;
    segments.front().operands = {left[1], right[1]};
    segments.insert(segments.begin(), SegmentNodes{{left[0], right[0]}});
  }
  Scale& scale = segments.front().scale = {product.literal.real};
  if (product.attributes[kScalarPosition] >= 0) scale.scalar = product.attributes[kScalarPosition];
  return segments;
}

}  // namespace fusemm::lower
