#include "lower/shared_operands.hpp"

#include "core/dtype.hpp"
#include "lower/passes.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

/// An argument with strides of its own may be padded already.
bool is_worth_padding(const Problem& problem, const ir::Node& node) {
  if (bytes_of(node.dtype) != 2) return false;
  if (node.op != Op::input) return ir::info(node.op).kind == ir::OpKind::pointwise;
  const Layout& layout = problem.arguments[argument_position(node)];
  return !layout.quantized && layout.strides == contiguous_strides(node.shape);
}

}  // namespace

Rearrangement rearranged_from(const ir::Graph& graph, ir::NodeId id) {
  bool permutes = false;
  for (int length = 0; length < kLongestLayoutChain; ++length) {
    const ir::Node& node = graph.nodes[id];
    if (node.op != Op::reshape && node.op != Op::permute) break;
    permutes |= node.op == Op::permute;
    id = node.operands[0];
  }
  return {id, permutes};
}

bool needs_padding(const ir::Node& node) {
  return row_length(node) % (kMaxAlignment / bytes_of(node.dtype)) != 0;
}

std::vector<bool> shared_operands(const Problem& problem, bool spares_transposes, bool pads) {
  const ir::Graph& graph = problem.graph;
  std::vector<bool> as_it_is(graph.nodes.size());
  std::vector<bool> shared(graph.nodes.size());
  for (const ir::Node& node : graph.nodes) {
    if (!is_product(node)) continue;
    for (const SegmentNodes& segment : segments_of(graph, node)) {
      for (const int side : {0, 1}) {
        const auto [base, permutes] = rearranged_from(graph, segment.operands.at(side));
        (permutes ? shared : as_it_is)[base] = true;
        const ir::Node& operand = graph.nodes[base];
        if (spares_transposes && node.op == Op::matmul && permutes == (side == 0) &&
            bytes_of(operand.dtype) == 2 && ir::info(operand.op).kind == ir::OpKind::pointwise)
          shared[base] = as_it_is[base] = true;
      }
    }
  }
  for (std::size_t id = 0; id < shared.size(); ++id) {
    const ir::Node& node = graph.nodes[id];
    shared[id] = shared[id] && as_it_is[id] && node.op != Op::expand && !node.shape.empty() &&
                 (!needs_padding(node) || (pads && is_worth_padding(problem, node)));
  }
  return shared;
}

}  // namespace fusemm::lower
