#include "api/unfused.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"

namespace fusemm::api {
namespace {

double stored_bytes(const ir::Node& node) {
  return static_cast<double>(element_count(node.shape) * bytes_of(node.dtype));
}

ir::NodeId viewed(const ir::Graph& graph, ir::NodeId id) {
  while (ir::is_strided_view(graph.nodes[id])) id = graph.nodes[id].operands[0];
  return id;
}

/// What is in memory for a node. A compiler stores the narrower side of a conversion.
ir::NodeId stored_for(const ir::Graph& graph, ir::NodeId id) {
  for (;;) {
    const ir::Node& node = graph.nodes[id];
    const bool widens = (node.op == ir::Op::promote || node.op == ir::Op::cast) &&
                        bytes_of(node.dtype) >= bytes_of(graph.nodes[node.operands[0]].dtype);
    if (!widens && !ir::is_strided_view(node) && ir::info(node.op).kind != ir::OpKind::annotation) return id;
    id = node.operands[0];
  }
}

/// The product alone, on row-major tensors under its operands' views.
lower::Problem bare_problem(const ir::Graph& graph, const ir::Node& product) {
  ir::Builder builder;
  lower::Problem problem;
  std::vector<Value> operands;
  for (const ir::NodeId operand : operands_of(product)) {
    const ir::NodeId base = viewed(graph, operand);
    const ir::Node& tensor = graph.nodes[base];
    const Value input = builder.tensor(text("operand{}", operands.size()), tensor.dtype, tensor.shape);
    operands.push_back(ir::laid_out(graph, operand, input, base));
    problem.arguments.push_back({contiguous_strides(tensor.shape)});
  }
  problem.graph = builder.finish({ir::make(product, operands)});
  problem.results.push_back({contiguous_strides(product.shape)});
  return problem;
}

double library_ns(const lower::Problem& bare, double own_ns, const target::Rates& rates) {
  const ir::Node& product = bare.graph.nodes[bare.graph.results.front()];
  double bytes = stored_bytes(product);
  for (const ir::Node& node : bare.graph.nodes) bytes += node.op == ir::Op::input ? stored_bytes(node) : 0;
  const double lead = rates.library_lead(bare.graph.nodes[product.operands[0]].dtype);
  return std::min(own_ns, rates.launch_ns + std::max(own_ns / lead, bytes / rates.bytes_per_ns));
}

/// By node: how many products follow it, at most. Those with the same count are one pass.
std::vector<int> pass_numbers(const ir::Graph& graph) {
  std::vector<int> passes(graph.nodes.size());
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    for (const ir::NodeId operand : operands_of(node))
      passes[operand] = std::max(passes[operand], passes[id] + (is_product(node) ? 1 : 0));
  }
  return passes;
}

double passes_ns(const ir::Graph& graph, const target::Rates& rates) {
  const std::vector<int> passes = pass_numbers(graph);
  const auto is_computed = [&](ir::NodeId id) {
    const ir::Node& node = graph.nodes[id];
    return stored_for(graph, id) == id && !is_product(node) && ir::info(node.op).kind != ir::OpKind::source;
  };
  std::set<int> launches;
  std::set<ir::NodeId> written;
  std::map<std::pair<int, ir::NodeId>, double> read;  // Bytes, by pass and tensor.
  double operations = 0;
  for (const ir::NodeId result : graph.results) written.insert(stored_for(graph, result));
  for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const ir::Node& node = graph.nodes[id];
    if (!is_computed(id) && !is_product(node)) continue;
    for (const ir::NodeId operand : operands_of(node)) {
      const ir::NodeId source = stored_for(graph, operand);
      if (is_computed(source) && passes[source] == passes[id]) continue;
      written.insert(source);
      const double bytes = stored_bytes(graph.nodes[source]);
      if (is_computed(id))
        read[{passes[id], source}] =
            node.op == ir::Op::gather_along ? std::min(bytes, stored_bytes(node)) : bytes;
    }
    if (is_product(node)) continue;
    launches.insert(passes[id]);
    operations += static_cast<double>(
        std::max(element_count(node.shape), element_count(graph.nodes[node.operands[0]].shape)));
  }
  double bytes = 0;
  for (const ir::NodeId id : written) bytes += is_computed(id) ? stored_bytes(graph.nodes[id]) : 0;
  for (const auto& entry : read) bytes += entry.second;
  return static_cast<double>(launches.size()) * rates.launch_ns + bytes / rates.bytes_per_ns +
         operations / rates.operations_per_ns;
}

}  // namespace

double unfused_ns(const ir::Graph& graph, const target::Rates& rates,
                  const std::function<double(const lower::Problem&)>& product_ns) {
  double total = passes_ns(graph, rates);
  for (const ir::Node& node : graph.nodes) {
    if (!is_product(node)) continue;
    const lower::Problem bare = bare_problem(graph, node);
    total += library_ns(bare, product_ns(bare), rates);
  }
  return total;
}

}  // namespace fusemm::api
