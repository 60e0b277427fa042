// Sums over a few gathered rows, as where each token collects the results of its experts.
#include <algorithm>

#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

constexpr std::int64_t kMostAddends = 16;

bool is_short_sum_of_rows(const ir::Graph& graph, const ir::Node& node) {
  if (node.op != ir::Op::sum || node.attributes.size() != 1) return false;
  const Dims& shape = graph.nodes[node.operands[0]].shape;
  return node.attributes[0] + 1 < shape.size() && shape[node.attributes[0]] <= kMostAddends;
}

}  // namespace

void unroll_gathered_sums(Problem& problem) {
  const ir::Graph& graph = problem.graph;
  std::vector<bool> is_gathered;  // By node, through nothing but layout and pointwise ops.
  std::vector<bool> is_unrolled;
  for (const ir::Node& node : graph.nodes) {
    const ir::OpKind kind = ir::info(node.op).kind;
    const bool reads_gathered = any_operand(node, is_gathered);
    is_gathered.push_back(node.op == ir::Op::gather_along ||
                          (reads_gathered && (kind == ir::OpKind::layout || kind == ir::OpKind::pointwise)));
    is_unrolled.push_back(reads_gathered && is_short_sum_of_rows(graph, node));
  }
  if (std::ranges::count(is_unrolled, true) == 0) return;
  problem.graph = ir::flattened(ir::rewritten(graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = graph.nodes[id];
    if (!is_unrolled[id]) return ir::make(node, operands);
    const std::int64_t axis = node.attributes[0];
    Value total = slice(operands[0], axis, 0, 1);
    for (std::int64_t row = 1; row < operands[0].size(axis); ++row)
      total = total + slice(operands[0], axis, row, row + 1);
    return total;
  }));
}

}  // namespace fusemm::lower
