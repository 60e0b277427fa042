#include "lower/lineage.hpp"

#include "lower/node_traits.hpp"
#include "lower/piece.hpp"

namespace fusemm::lower {

std::vector<Lineage> lineages_of(const Problem& problem, const Capabilities& capabilities) {
  const ir::Graph& graph = problem.graph;
  const std::vector<Traits> traits = traits_of(graph, capabilities);
  std::vector<Lineage> all;
  for (const ir::Node& node : graph.nodes) {
    Lineage own;
    for (const ir::NodeId operand : operands_of(node)) {
      own.follows_product |= all[operand].follows_product;
      own.follows_groups |= all[operand].follows_groups;
      own.reads_codes |= all[operand].reads_codes;
      own.reads_values |= all[operand].reads_values;
    }
    if (node.op == ir::Op::input)
      (problem.arguments[argument_position(node)].quantized ? own.reads_codes : own.reads_values) = true;
    if (node.op == ir::Op::quantize) {
      own.reads_codes = true;
      own.reads_values = false;
    }
    if (is_product(node))
      own = {.follows_product = true, .follows_groups = node.op == ir::Op::grouped_mm, .reads_values = true};
    own.in_epilogue = traits[all.size()].in_epilogue;
    all.push_back(own);
  }
  for (std::size_t id = all.size(); id-- > 0;) {
    const ir::Node& node = graph.nodes[id];
    const bool raises = node.op == ir::Op::exp || node.op == ir::Op::logsumexp || node.op == ir::Op::sumexp;
    if (is_product(node) || !(raises || all[id].is_exponent)) continue;
    for (const ir::NodeId operand : operands_of(node)) all[operand].is_exponent = true;
  }
  return all;
}

bool epilogue_spans(const Lineage& lineage, std::int64_t run, std::int64_t k,
                    const Capabilities& capabilities) {
  return lineage.in_epilogue && !lineage.follows_groups && run <= capabilities.row_span &&
         (run == k || (capabilities.column_blocks && run >= kNarrowestAxis));
}

}  // namespace fusemm::lower
