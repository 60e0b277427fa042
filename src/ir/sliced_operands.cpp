#include "ir/sliced_operands.hpp"

#include <algorithm>
#include <functional>

#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"

namespace fusemm::ir {
namespace {

/// Some elements of each run of `length`. An axis may hold other digits before and after those runs.
struct Subset {
  int axis = 0;
  std::int64_t runs = 1;  ///< Along the axis.
  std::int64_t length = 1;
  std::int64_t start = 0;
  std::int64_t step = 1;
  std::int64_t count = 1;

  /// Only a subset of at most half is worth the strides that it gives the tensors of earlier steps.
  [[nodiscard]] bool is_thin() const { return 2 * count <= length; }
  [[nodiscard]] std::int64_t all_runs(const Dims& shape) const {
    return element_count(spliced(shape, axis, shape.size() - axis)) * runs;
  }
  [[nodiscard]] Dims applied_to(const Dims& shape) const {
    return spliced(shape, axis, 1, {shape[axis] / length * count});
  }

  friend bool operator==(const Subset&, const Subset&) = default;
};

/// The same elements in another shape, if one axis has them.
std::optional<Subset> reshaped(Subset subset, const Dims& from, const Dims& to) {
  std::int64_t runs = subset.all_runs(from);
  for (int axis = 0; axis < to.size(); ++axis) {
    if (to[axis] % (runs * subset.length) == 0) {
      subset.axis = axis;
      subset.runs = runs;
      return subset;
    }
    if (runs % to[axis] != 0) break;
    runs /= to[axis];
  }
  return std::nullopt;
}

/// What a node that gives only the subset needs of an operand. Nothing, for all of it.
std::optional<Subset> needed_of(const Graph& graph, const Node& node, int side, Subset subset) {
  if (node.op == Op::reshape) return reshaped(subset, node.shape, graph.nodes[node.operands[0]].shape);
  if (node.op == Op::expand && graph.nodes[node.operands[0]].shape[subset.axis] == 1) return std::nullopt;
  if (node.op == Op::permute) subset.axis = static_cast<int>(node.attributes[subset.axis]);
  const bool is_other_side = node.op == Op::matmul && subset.axis == node.shape.size() - 1 - side;
  return is_other_side ? std::nullopt : std::optional(subset);
}

bool can_give(const Graph& graph, const Node& node, const Subset& subset) {
  if (node.op == Op::matmul || info(node.op).kind == OpKind::pointwise) return true;
  if (!subset.is_thin()) return false;
  if (node.op == Op::reshape) return needed_of(graph, node, 0, subset).has_value();
  // A reduced axis has one element, and so no subset.
  return node.op == Op::permute || node.op == Op::expand || node.op == Op::with_gradient ||
         info(node.op).kind == OpKind::reduction;
}

/// By node: the subset that it computes in place of the whole, if its users need no more.
using Subsets = std::vector<std::optional<Subset>>;

Subsets subsets_in(const Graph& graph, const std::function<bool(std::size_t, const Subset&)>& gives,
                   bool passes_products) {
  Subsets subsets(graph.nodes.size());
  std::vector<bool> is_whole(graph.nodes.size());
  for (const NodeId result : graph.results) is_whole[result] = true;
  for (std::size_t id = subsets.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    std::optional<Subset>& own = subsets[id];
    if (own && (is_whole[id] || !gives(id, *own))) own.reset();
    for (int side = 0; side < info(node.op).operands; ++side) {
      const NodeId operand = node.operands.at(side);
      std::optional<Subset> needed;
      if (node.op == Op::slice) {
        const auto axis = static_cast<int>(node.attributes[0]);
        needed = {axis,
                  1,
                  graph.nodes[operand].shape[axis],
                  node.attributes[1],
                  node.attributes[2],
                  node.shape[axis]};
        if (needed->count == needed->length) needed.reset();
      } else if (own && (node.op != Op::matmul || (passes_products && own->is_thin()))) {
        needed = needed_of(graph, node, side, *own);
      }
      if (!needed || subsets[operand].value_or(*needed) != *needed) is_whole[operand] = true;
      subsets[operand] = needed;
    }
  }
  return subsets;
}

/// The subset of `x`. Of a broadcast, it slices what is broadcast.
Value selected(const Value& x, const Subset& subset) {
  const Dims shape = subset.applied_to(x.shape());
  if (inside(x).node.op == Op::expand) {
    const Value source = inside(x).operand(0);
    return expand(source.size(subset.axis) == 1 ? source : selected(source, subset), shape);
  }
  const bool is_whole_axis = x.size(subset.axis) == subset.length;
  const Value runs = is_whole_axis ? x : reshape(x, {subset.all_runs(x.shape()), subset.length, -1});
  const int axis = is_whole_axis ? subset.axis : 1;
  return reshape(make({.op = Op::slice,
                       .dtype = x.dtype(),
                       .shape = spliced(runs.shape(), axis, 1, {subset.count}),
                       .attributes = {axis, subset.start, subset.step}},
                      {runs}),
                 shape);
}

bool spans_a_chain(const Graph& graph, const Subsets& subsets) {
  std::vector<bool> follows_product;  // By node, through subsets alone.
  for (const Node& node : graph.nodes) {
    const bool is_selected = subsets[follows_product.size()].has_value();
    const bool follows = any_operand(node, follows_product);
    if (is_selected && node.op == Op::matmul && follows) return true;
    follows_product.push_back(is_selected && (follows || node.op == Op::matmul));
  }
  return false;
}

/// By node: whether it is a wide product, or arithmetic on one, with one user at each step.
std::vector<bool> unshared_epilogues(const Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> found;
  for (const Node& node : graph.nodes) {
    const bool follows_one = info(node.op).kind == OpKind::pointwise && any_operand(node, found);
    found.push_back(uses[found.size()] == 1 && (follows_one || is_wide_product(graph, node)));
  }
  return found;
}

Graph narrowed_to(const Subsets& subsets, const Graph& graph) {
  Graph sliced = flattened(rewritten(graph, [&](NodeId id, std::vector<Value> operands) {
    Node node = graph.nodes[id];
    if (node.op == Op::slice && subsets[node.operands[0]]) return operands[0];
    const std::optional<Subset>& own = subsets[id];
    if (!own) return make(node, operands);
    for (int side = 0; side < std::ssize(operands); ++side) {
      const std::optional<Subset> needed = needed_of(graph, node, side, *own);
      if (needed && !subsets[node.operands.at(side)]) operands[side] = selected(operands[side], *needed);
    }
    node.shape = own->applied_to(node.shape);
    return make(node, operands);
  }));
  sliced.argument_names = graph.argument_names;
  return sliced;
}

}  // namespace

std::optional<Graph> with_chains_sliced(const Graph& graph) {
  const auto gives = [&](std::size_t id, const Subset& subset) {
    return can_give(graph, graph.nodes[id], subset);
  };
  const Subsets subsets = subsets_in(graph, gives, true);
  return spans_a_chain(graph, subsets) ? std::optional(narrowed_to(subsets, graph)) : std::nullopt;
}

std::optional<Graph> with_wide_products_sliced(const Graph& graph) {
  const std::vector<bool> is_unshared = unshared_epilogues(graph);
  const auto gives = [&](std::size_t id, const Subset& subset) {
    return is_unshared[id] && subset.axis >= graph.nodes[id].shape.size() - 2;
  };
  const Subsets subsets = subsets_in(graph, gives, false);
  if (std::ranges::none_of(subsets, &std::optional<Subset>::has_value)) return std::nullopt;
  return narrowed_to(subsets, graph);
}

}  // namespace fusemm::ir
