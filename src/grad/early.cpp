#include "grad/early.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "grad/adjoints.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"

namespace fusemm::grad {
namespace {

/// By node: the wide products after which no other product comes, and all that follows from them.
///
/// An f16 gradient needs the caller's loss scale before it is rounded, so such a product does not count.
std::vector<bool> nodes_from_scores(const ir::Graph& graph, const std::vector<bool>& active) {
  std::vector<bool> feeds_product(graph.nodes.size());
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    if (!feeds_product[id] && !is_product(graph.nodes[id])) continue;
    for (const ir::NodeId operand : operands_of(graph.nodes[id])) feeds_product[operand] = true;
  }
  std::vector<bool> found;
  for (const ir::Node& node : graph.nodes) {
    const std::size_t id = found.size();
    const bool is_scores = ir::is_wide_product(graph, node) && active[id] && !feeds_product[id] &&
                           ir::has_full_range(node.dtype);
    found.push_back(is_scores || any_operand(node, found));
  }
  return found;
}

bool only_moves_elements(const ir::Node& node) {
  return node.op == ir::Op::promote || node.op == ir::Op::reshape || node.op == ir::Op::permute ||
         node.op == ir::Op::expand;
}

/// Adds the views that lead into the region, so that gradients are saved before any broadcast, and as they
/// will be stored.
void add_views(const ir::Graph& graph, std::vector<bool>& region) {
  for (std::size_t id = region.size(); id-- > 0;) {
    if (!region[id]) continue;
    for (const ir::NodeId operand : operands_of(graph.nodes[id])) {
      if (only_moves_elements(graph.nodes[operand])) region[operand] = true;
    }
  }
}

/// By node: whether a product of the region takes it as its rows. Its gradient grows with them, and is no sum
/// over chunks.
std::vector<bool> left_operands(const ir::Graph& graph, const std::vector<bool>& region) {
  std::vector<bool> found(region.size());
  for (std::size_t id = region.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    if (region[id] && (is_product(node) || (found[id] && only_moves_elements(node))))
      found[node.operands[0]] = true;
  }
  return found;
}

}  // namespace

std::optional<EarlyGradients> with_early_gradients(const ir::Graph& graph, const std::vector<bool>& active) {
  const auto is_active = [&](ir::NodeId id) { return active[id]; };
  if (std::ranges::count_if(graph.results, is_active) != 1) return std::nullopt;
  const auto loss = std::ranges::find_if(graph.results, is_active);
  std::vector<bool> region = nodes_from_scores(graph, active);
  if (element_count(graph.nodes[*loss].shape) != 1 || !region[*loss]) return std::nullopt;
  for (std::size_t id = 0; id < region.size(); ++id) {
    if (region[id] && active[id] && graph.nodes[id].dtype == DType::f16) return std::nullopt;
  }
  add_views(graph, region);

  const std::vector<Value> values = ir::values_of(graph);
  std::vector<Value> results;
  for (const ir::NodeId id : graph.results) results.push_back(values[id]);
  const auto value = [&](ir::NodeId id) { return values[id]; };
  const Value one = full(values[*loss].shape(), 1, values[*loss].dtype());
  const NodeValues gradients = propagate(graph, active, {{*loss, one}}, {value, value}, region);

  const std::vector<bool> is_left = left_operands(graph, region);
  std::vector<Value> owners;
  for (std::size_t id = 0; id < region.size(); ++id) {
    const std::optional<Value>& gradient = gradients[id];
    if (region[id] || !gradient) continue;
    const DType dtype = graph.nodes[id].dtype;
    results.push_back(
        ir::promote(*gradient, is_left[id] && ir::has_full_range(dtype) ? dtype : register_type(dtype)));
    owners.push_back(values[id]);
  }
  std::ranges::copy(owners, std::back_inserter(results));
  EarlyGradients early{ir::flattened(results), static_cast<std::size_t>(loss - graph.results.begin()),
                       owners.size()};
  early.graph.argument_names = graph.argument_names;
  return early;
}

}  // namespace fusemm::grad
