// Turns a problem that quantizes into one that the sweep can take.
#include <algorithm>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/quantizing.hpp"
#include "lower/encoding.hpp"
#include "lower/narrow_products.hpp"
#include "lower/passes.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

/// Gives the codes, and adds the other parts to `results`.
Value add_parts(int result, const Encoding& encoding, Problem& problem, std::vector<Value>& results,
                Quantizing& quantizing) {
  const Layout whole = problem.results[result];
  if (whole.strides != Dims{1} || whole.alignment < kMaxAlignment) {
    throw InvalidArgument(
        text("output {} is the memory of a Quantized, so it must be contiguous and aligned to {} bytes",
             result, kMaxAlignment));
  }
  const std::vector<BufferPart> parts = encoding.parts();
  for (const auto& [value, byte, strides] : std::span(parts).subspan(1)) {
    quantizing.places[static_cast<int>(results.size())] = {result, byte / bytes_of(value.dtype())};
    results.push_back(value);
    problem.results.push_back({strides, static_cast<int>(bytes_of(value.dtype()))});
  }
  problem.results[result].strides = parts.front().strides;
  return parts.front().value;
}

}  // namespace

void spell_out_dequantize(Problem& problem) {
  const ir::Graph& graph = problem.graph;
  if (std::ranges::count(graph.nodes, ir::Op::dequantize, &ir::Node::op) == 0) return;
  problem.graph = ir::flattened(ir::rewritten(graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = graph.nodes[id];
    if (node.op != ir::Op::dequantize) return ir::make(node, operands);
    if (!is_coded(problem, node.operands[0])) return cast(operands[0], DType::f32);
    ir::Node argument = graph.nodes[node.operands[0]];
    argument.dtype = DType::f32;
    return ir::make(argument);
  }));
}

Quantizing spell_out_quantizing(Problem& problem, const Capabilities& capabilities) {
  const bool has_nodes = std::ranges::count(problem.graph.nodes, ir::Op::quantize, &ir::Node::op) > 0;
  Quantizing quantizing{.has_fp8_operands = (has_nodes || capabilities.quantizes_operands) &&
                                            narrow_products(problem, capabilities)};
  if (!has_nodes) return quantizing;

  const ir::Graph& graph = problem.graph;
  const std::vector<Lineage> lineages = lineages_of(problem, capabilities);
  std::map<ir::NodeId, Encoding> returned;
  std::vector<Value> results = ir::rewritten(graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = graph.nodes[id];
    if (node.op != ir::Op::quantize) return ir::make(node, operands);
    if (element_count(operands[0].shape()) == 0) return ir::filled(operands[0].shape(), node.dtype);
    const Encoding encoding(node, operands[0], lineages[node.operands[0]], capabilities);
    if (ir::role_of(node) != ir::QuantizedAs::memory) return cast(encoding.decoded(), node.dtype);
    returned.emplace(id, encoding);
    return operands[0];
  });
  for (int result = 0; result < std::ssize(graph.results); ++result) {
    const auto found = returned.find(graph.results[result]);
    if (found == returned.end()) continue;
    const Value codes = add_parts(result, found->second, problem, results, quantizing);
    results[result] = codes;
  }
  problem.graph = ir::flattened(results);
  return quantizing;
}

void place_quantized_parts(const Quantizing& quantizing, std::vector<Step>& steps) {
  for (Step& step : steps) {
    for_each_buffer(step, [&](Buffer& buffer, std::int64_t& offset) {
      const auto found = quantizing.places.find(buffer.index);
      if (buffer.kind != Buffer::Kind::result || found == quantizing.places.end()) return;
      buffer.index = found->second.result;
      offset += found->second.offset;
    });
  }
}

}  // namespace fusemm::lower
