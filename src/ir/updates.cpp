// Assignments to views, and results that overwrite arguments.
#include "ir/updates.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/indexing.hpp"
#include "ir/shapes.hpp"

namespace fusemm {
namespace {

using ir::Op;

/// `x`, with `part` at start, start + step and so on along the axis.
Value with_slice(const Value& x, int axis, std::int64_t start, std::int64_t step, const Value& part) {
  const std::int64_t count = part.size(axis);
  if (step < 0) return with_slice(x, axis, start + (count - 1) * step, -step, slice(part, axis, {}, {}, -1));
  if (step == 1) return cat({slice(x, axis, 0, start), part, slice(x, axis, start + count, {})}, axis);
  // Each element but the last opens a cell of `step` places.
  const std::int64_t last = start + (count - 1) * step;
  const std::int64_t inner = element_count(ir::spliced(x.shape(), 0, axis + 1));
  const Value between = slice(x, axis, start, last);
  const Value cells = cat({reshape(slice(part, axis, 0, -1), {-1, 1, inner}),
                           slice(reshape(between, {-1, step, inner}), 1, 1, {})},
                          1);
  return cat({slice(x, axis, 0, start), reshape(cells, between.shape()), slice(part, axis, -1, {}),
              slice(x, axis, last + 1, {})},
             axis);
}

/// `view` is made of layout ops and gathers on a placeholder. Gives the same of `x`.
Value viewed(const Value& view, const Value& x) {
  const ir::Expression& last = ir::inside(view);
  if (last.node.op == Op::input) return x;
  std::vector<Value> operands{viewed(last.operand(0), x)};
  if (last.node.op == Op::gather_along) operands.push_back(last.operand(1));
  return ir::make(last.node, operands);
}

}  // namespace

Value assign(const Value& x, const std::function<Value(const Value&)>& view, const Value& values) {
  // A view of x itself could merge with the layout ops that x is made of.
  Value part = view(ir::make({.op = Op::input, .dtype = x.dtype(), .shape = x.shape(), .attributes = {-1}}));
  Value result = ir::assignable(values, x.dtype(), part.shape());
  if (element_count(part.shape()) == 0) return x;
  for (Value link = part; ir::inside(link).node.op != Op::input || ir::inside(link).trace;
       link = ir::inside(link).operand(0)) {
    const ir::Node& node = ir::inside(link).node;
    const bool picks_one = node.op == Op::gather_along && node.shape[node.attributes[0]] == 1;
    const bool only_moves = node.op == Op::reshape || node.op == Op::permute || node.op == Op::slice;
    if (ir::is_detach(node) || !(picks_one || only_moves)) {
      throw Unsupported(text(
          "cannot assign through {}: only slices, permutations and reshapes have one place for each element",
          ir::is_detach(node) ? "detach" : ir::info(node.op).name));
    }
  }
  while (ir::inside(part).node.op != Op::input) {
    const Value link = std::exchange(part, ir::inside(part).operand(0));
    const ir::Node& node = ir::inside(link).node;
    const Dims& taken = node.attributes;
    if (node.op == Op::reshape) {
      result = reshape(result, part.shape());
    } else if (node.op == Op::permute) {
      result = movedim(result, ir::all_axes(part.rank()), taken);
    } else if (node.op == Op::slice) {
      result = with_slice(viewed(part, x), static_cast<int>(taken[0]), taken[1], taken[2], result);
    } else {
      result =
          ir::scatter_along(viewed(part, x), {taken[0], ir::inside(link).operand(1), taken[1] != 0}, result);
    }
  }
  return result;
}

Value update(const Value& argument, const Value& value) {
  if (ir::inside(argument).node.op != Op::input)
    throw InvalidArgument("update takes a plain tensor argument itself: use assign for a part of one");
  return ir::make({.op = Op::update, .dtype = argument.dtype(), .shape = argument.shape()},
                  {ir::assignable(value, argument.dtype(), argument.shape()), argument});
}

void ir::check_updates(const Graph& graph) {
  std::set<int> updated;
  for (std::size_t result = 0; result < graph.results.size(); ++result) {
    const Node& node = graph.nodes[graph.results[result]];
    if (node.op == Op::update && graph.nodes[node.operands[1]].op != Op::input)
      throw InvalidArgument("a packed matrix cannot be updated");
    const std::optional<int> position = updated_argument(graph, result);
    if (position && !updated.insert(*position).second)
      throw InvalidArgument(text("argument '{}' is updated twice", graph.argument_names[*position]));
  }
  if (std::ranges::count(graph.nodes, Op::update, &Node::op) != std::ssize(updated))
    throw InvalidArgument("an update takes effect only as a result: return it");
}

}  // namespace fusemm
