#include "lower/views.hpp"

#include <algorithm>
#include <utility>

namespace fusemm::lower {
namespace {

using ir::Op;

Dims zeros_like(Dims dims) {
  std::fill(dims.begin(), dims.end(), 0);
  return dims;
}

}  // namespace

Dims broadcast_strides(const Dims& shape, Dims strides) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

View layout_view(const ir::Graph& graph, const ir::Node& node) {
  if (node.op == Op::reshape) return view_of(node.shape, contiguous_strides(node.shape));
  const Dims& operand_shape = graph.nodes[node.operands[0]].shape;
  const Dims operand_strides = contiguous_strides(operand_shape);
  if (node.op == Op::expand) return view_of(node.shape, broadcast_strides(operand_shape, operand_strides));
  Dims strides = operand_strides;
  if (node.op == Op::permute) {
    for (int axis = 0; axis < strides.size(); ++axis) strides[axis] = operand_strides[node.attributes[axis]];
    return view_of(node.shape, strides);
  }
  const std::int64_t axis = node.attributes[0];
  // The step of a slice of one element may be too large to multiply.
  if (node.shape[axis] > 1) strides[axis] *= node.attributes[2];
  return view_of(node.shape, strides, node.attributes[1] * operand_strides[axis]);
}

View source_view(const Problem& problem, const ir::Node& node) {
  if (node.op == Op::arange) return view_of(node.shape, {node.attributes[1]}, node.attributes[0]);
  return view_of(node.shape, is_buffer(node) ? Dims{1} : problem.arguments[argument_position(node)].strides);
}

View coordinate_view(const Dims& shape, int axis) {
  Dims strides = zeros_like(shape);
  strides[axis] = 1;
  return view_of(shape, strides);
}

View concat_view(const ir::Graph& graph, const ir::Node& node, int side) {
  const std::int64_t axis = node.attributes[0];
  const Dims strides = contiguous_strides(graph.nodes[node.operands[side]].shape);
  const std::int64_t start = side == 0 ? 0 : graph.nodes[node.operands[0]].shape[axis];
  return view_of(node.shape, strides, -start * strides[axis]);
}

ReductionViews reduction_views(const ir::Graph& graph, const ir::Node& node) {
  const Dims& shape = graph.nodes[node.operands[0]].shape;
  const Dims strides = contiguous_strides(shape);
  Dims folded_shape;
  Dims folded_strides;
  for (const std::int64_t axis : node.attributes) {
    folded_shape.push_back(shape[axis]);
    folded_strides.push_back(strides[axis]);
  }
  return {view_of(node.shape, strides), view_of(folded_shape, folded_strides), element_count(folded_shape)};
}

bool is_coded(const Problem& problem, ir::NodeId id) {
  const ir::Node* node = &problem.graph.nodes[id];
  while (is_strided_view(*node)) node = &problem.graph.nodes[node->operands[0]];
  if (node->op == Op::scaled_codes) return true;
  return node->op == Op::input && !is_buffer(*node) && problem.arguments[argument_position(*node)].quantized;
}

}  // namespace fusemm::lower
