#include "lower/node_traits.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

bool chooses(ir::Op op) {
  using enum ir::Op;
  return is_comparison(op) || op == amax || op == amin || op == argmax || op == argmin ||
         op == topk_positions;
}

/// An exponential turns its operand's rounding into an error of several percent, and its terms then no longer
/// add up to the sum that the forward pass saved. exp(-x * x), as in erf's slope, is tiny by then.
bool is_steep_exponential(const ir::Graph& graph, const ir::Node& node) {
  if (node.op != ir::Op::exp) return false;
  const ir::Node& exponent = graph.nodes[node.operands[0]];
  if (exponent.op != ir::Op::neg) return true;
  const ir::Node& negated = graph.nodes[exponent.operands[0]];
  return negated.op != ir::Op::mul || negated.operands[0] != negated.operands[1];
}

/// By node: whether it leads to one of these nodes, and through no product or operation that `hides` it.
template <class IsOne>
std::vector<bool> nodes_behind(const ir::Graph& graph, IsOne is_one, bool (*hides)(ir::Op)) {
  std::vector<bool> behind(graph.nodes.size());
  for (std::size_t id = behind.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    if (is_product(node) || hides(node.op) || !(is_one(node) || behind[id])) continue;
    for (const ir::NodeId operand : operands_of(node)) behind[operand] = true;
  }
  return behind;
}

}  // namespace

std::vector<Traits> traits_of(const ir::Graph& graph, const Capabilities& capabilities) {
  std::vector<Traits> all;
  for (const ir::Node& node : graph.nodes) {
    Traits traits;
    for (int i = 0; i < ir::info(node.op).operands; ++i) {
      const Traits& operand = all[node.operands[i]];
      if (operand.stage > traits.stage) traits.in_epilogue = false;
      if (operand.stage >= traits.stage) traits.in_epilogue |= operand.in_epilogue;
      traits.stage = std::max(traits.stage, operand.stage);
      traits.cost = std::min(traits.cost + operand.cost, kCheapNodes + 1);
    }
    const bool reduces = ir::info(node.op).kind == ir::OpKind::reduction;
    if (ir::info(node.op).kind == ir::OpKind::indexing || node.op == ir::Op::topk_positions ||
        ir::is_kept(node))
      traits = {traits.stage + (traits.in_epilogue ? 1 : 0)};
    if (is_product(node) || (reduces && reduction_views(graph, node).count > capabilities.row_span)) {
      traits = {traits.stage + 1, !reduces, kCheapNodes + 1};
    }
    all.push_back(traits);
  }
  return all;
}

std::vector<bool> nodes_behind_wide_results(const ir::Graph& graph) {
  std::vector<bool> behind(graph.nodes.size());
  for (const ir::NodeId id : graph.results)
    behind[id] = !is_floating(graph.nodes[id].dtype) || bits_of(graph.nodes[id].dtype) > 16;
  for (auto id = static_cast<ir::NodeId>(graph.nodes.size()); id-- > 0;) {
    if (!behind[id] || is_product(graph.nodes[id])) continue;
    for (const ir::NodeId operand : operands_of(graph.nodes[id])) behind[operand] = true;
  }
  return behind;
}

std::vector<bool> nodes_behind_choices(const ir::Graph& graph) {
  return nodes_behind(
      graph, [](const ir::Node& node) { return chooses(node.op) || node.op == ir::Op::gather_along; },
      [](ir::Op) { return false; });
}

std::vector<bool> nodes_that_need_their_bits(const ir::Graph& graph) {
  const auto is_sensitive = [&](const ir::Node& node) {
    return chooses(node.op) || node.op == ir::Op::sumexp || node.op == ir::Op::logsumexp ||
           is_steep_exponential(graph, node);
  };
  return nodes_behind(graph, is_sensitive, [](ir::Op op) { return op == ir::Op::sum || op == ir::Op::mean; });
}

}  // namespace fusemm::lower
