// Norms of rows whose halves pair up, as where each head is normalised and then rotated by RoPE. A step that
// works on pairs has half the columns, so it can reduce the row only if it first adds each pair.
#include <algorithm>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/passes.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

/// The length of the rows that the node joins from two halves, or 0.
std::int64_t joined_length(const ir::Graph& graph, const ir::Node& node) {
  const int last = node.shape.size() - 1;
  const bool joins = node.op == ir::Op::concat && node.attributes[0] == last &&
                     2 * graph.nodes[node.operands[0]].shape[last] == node.shape[last];
  return joins ? node.shape[last] : 0;
}

/// The length of the rows that the node adds up, or 0.
std::int64_t summed_length(const ir::Graph& graph, const ir::Node& node) {
  const bool sums = (node.op == ir::Op::sum || node.op == ir::Op::mean) && is_floating(node.dtype) &&
                    node.attributes == Dims{node.shape.size() - 1};
  return sums ? reduction_views(graph, node).count : 0;
}

/// By node: whether it adds up rows that are joined from halves in the same step, before it or after.
std::vector<bool> sums_of_joined_rows(const ir::Graph& graph, const Capabilities& capabilities) {
  const auto stays_in_step = [&](const ir::Node& node, std::int64_t length) {
    const ir::OpKind kind = ir::info(node.op).kind;
    return !ir::is_kept(node) && (kind == ir::OpKind::pointwise || kind == ir::OpKind::layout ||
                                  summed_length(graph, node) == length);
  };
  std::vector<std::int64_t> before;
  for (const ir::Node& node : graph.nodes) {
    std::int64_t length = joined_length(graph, node);
    for (const ir::NodeId operand : operands_of(node)) length = std::max(length, before[operand]);
    before.push_back(stays_in_step(node, length) ? length : 0);
  }
  std::vector<std::int64_t> after(graph.nodes.size());
  std::vector<bool> sums(graph.nodes.size());
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    const std::int64_t summed = summed_length(graph, node);
    sums[id] = summed >= 2 * kNarrowestAxis && summed <= capabilities.row_span &&
               (summed == before[id] || summed == after[id]);
    const std::int64_t length = std::max(after[id], joined_length(graph, node));
    if (!stays_in_step(node, length)) continue;
    for (const ir::NodeId operand : operands_of(node)) after[operand] = std::max(after[operand], length);
  }
  return sums;
}

}  // namespace

bool halve_rows(Problem& problem, const Capabilities& capabilities) {
  const ir::Graph& graph = problem.graph;
  const std::vector<bool> is_halved = sums_of_joined_rows(graph, capabilities);
  if (std::ranges::count(is_halved, true) == 0) return false;
  problem.graph = ir::flattened(ir::rewritten(graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = graph.nodes[id];
    if (!is_halved[id]) return ir::make(node, operands);
    const Value rows = ir::promote(operands[0], register_type(node.dtype));
    const std::int64_t length = rows.size(-1);
    const Value pairs = slice(rows, -1, 0, length / 2) + slice(rows, -1, length / 2, length);
    return ir::promote(node.op == ir::Op::sum ? sum(pairs, {-1}, true) : mean(pairs * 0.5, {-1}, true),
                       node.dtype);
  }));
  return true;
}

}  // namespace fusemm::lower
