#include "grad/slices.hpp"

#include <algorithm>

#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"

namespace fusemm::grad {
namespace {

/// By node: whether it is a wide product, or arithmetic on one, with one user at each step.
std::vector<bool> unshared_epilogues(const ir::Graph& graph) {
  std::vector<int> uses(graph.nodes.size());
  for (const ir::NodeId result : graph.results) ++uses[result];
  for (const ir::Node& node : graph.nodes) {
    for (const ir::NodeId operand : operands_of(node)) ++uses[operand];
  }
  std::vector<bool> found;
  for (const ir::Node& node : graph.nodes) {
    const bool follows_one = ir::info(node.op).kind == ir::OpKind::pointwise && any_operand(node, found);
    found.push_back(uses[found.size()] == 1 && (follows_one || ir::is_wide_product(graph, node)));
  }
  return found;
}

/// What the node `part` takes of `x`, before any broadcast.
Value taken(const ir::Node& part, const Value& x) {
  const int axis = static_cast<int>(part.attributes[0]);
  const Dims shape = ir::spliced(x.shape(), axis, 1, {part.shape[axis]});
  if (ir::inside(x).node.op != ir::Op::expand)
    return ir::make({.op = ir::Op::slice, .dtype = x.dtype(), .shape = shape, .attributes = part.attributes},
                    {x});
  const Value source = ir::inside(x).operand(0);
  return expand(source.size(axis) == 1 ? source : taken(part, source), shape);
}

}  // namespace

std::optional<ir::Graph> with_operands_sliced(const ir::Graph& graph) {
  const std::vector<bool> is_unshared = unshared_epilogues(graph);
  // By node: the slice that moves past it.
  std::vector<const ir::Node*> parts(graph.nodes.size());
  for (std::size_t id = parts.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    const bool starts = node.op == ir::Op::slice && node.attributes[0] >= node.shape.size() - 2;
    for (const ir::NodeId operand : operands_of(node)) {
      if (is_unshared[operand] && !is_product(node)) parts[operand] = starts ? &node : parts[id];
    }
  }
  if (std::ranges::count(parts, nullptr) == std::ssize(parts)) return std::nullopt;

  ir::Graph sliced = ir::flattened(ir::rewritten(graph, [&](ir::NodeId id, std::vector<Value> operands) {
    ir::Node node = graph.nodes[id];
    if (node.op == ir::Op::slice && parts[node.operands[0]] != nullptr) return operands[0];
    if (parts[id] == nullptr) return ir::make(node, operands);
    const std::int64_t axis = parts[id]->attributes[0];
    node.shape[axis] = parts[id]->shape[axis];
    for (int side = 0; side < std::ssize(operands); ++side) {
      const bool has_axis = !is_product(node) || side == axis - (node.shape.size() - 2);
      if (has_axis && parts[node.operands.at(side)] == nullptr)
        operands[side] = taken(*parts[id], operands[side]);
    }
    return ir::make(node, operands);
  }));
  sliced.argument_names = graph.argument_names;
  return sliced;
}

}  // namespace fusemm::grad
