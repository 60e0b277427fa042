// Which values pass from one kernel to another, where they may be rounded on the way.
//
// Later levels need some of what a level computes. They can load those values, or load others and compute
// them again. The set with the fewest bytes is a minimum cut.
#include <algorithm>
#include <map>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/levels.hpp"
#include "lower/min_cut.hpp"
#include "lower/node_traits.hpp"
#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

class IntermediateChooser {
 public:
  IntermediateChooser(const ir::Graph& graph, const Capabilities& capabilities)
      : graph_(graph),
        levels_(levels_of(graph, capabilities)),
        needs_its_bits_(nodes_that_need_their_bits(graph)),
        is_needed_later_(graph.nodes.size()),
        is_kept_(graph.nodes.size()) {
    for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
      read_bytes_.push_back(bytes_to_read(id));
      for (const ir::NodeId operand : operands_of(graph.nodes[id]))
        is_needed_later_[operand] = is_needed_later_[operand] || comes_later(id, operand);
    }
  }

  ir::Graph run() {
    std::map<Level, std::vector<ir::NodeId>> members;
    for (ir::NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (levels_.of[id] != Level{}) members[levels_.of[id]].push_back(id);
    }
    for (const auto& [level, nodes] : members) choose_among(nodes);
    std::vector<Value> later;  // By node: its value for later levels.
    return ir::flattened(ir::rewritten(graph_, [&](ir::NodeId id, std::vector<Value> operands) {
      const ir::Node& node = graph_.nodes[id];
      std::vector<Value> loaded;
      for (const ir::NodeId operand : operands_of(node)) {
        if (comes_later(id, operand)) operands[loaded.size()] = later[operand];
        loaded.push_back(later[operand]);
      }
      Value value = ir::make(node, operands);
      if (!is_kept_[id]) {
        later.push_back(can_repeat(id) ? ir::make(node, loaded) : value);
        return value;
      }
      // It is rounded for its own level too, so that what is computed again comes out the same.
      const DType dtype = stored_type(id);
      if (dtype == node.dtype) value = cast(value, dtype);
      later.push_back(ir::promote(ir::kept(ir::promote(value, dtype)), node.dtype));
      return value;
    }));
  }

 private:
  [[nodiscard]] bool comes_later(ir::NodeId user, ir::NodeId operand) const {
    return !levels_.reads_memory[user] && levels_.of[user] > levels_.of[operand];
  }

  [[nodiscard]] bool can_repeat(ir::NodeId id) const {
    const ir::OpKind kind = ir::info(graph_.nodes[id].op).kind;
    return (kind == ir::OpKind::pointwise || kind == ir::OpKind::layout) && !levels_.reads_memory[id];
  }

  /// The sweep stores these by itself.
  [[nodiscard]] bool is_always_in_memory(const ir::Node& node) const {
    return node.op == ir::Op::scatter_along || node.op == ir::Op::topk_positions ||
           ir::is_topk_values(graph_, node);
  }

  /// A part of a formula may overflow f16, where eager code holds it in f32.
  [[nodiscard]] DType stored_type(ir::NodeId id) const {
    const ir::Node& node = graph_.nodes[id];
    const bool is_rounded_anyway = levels_.is_stored[id] || is_product(node);
    const bool may_round = !needs_its_bits_[id] && ir::info(node.op).kind != ir::OpKind::reduction &&
                           (node.dtype == DType::bf16 || (node.dtype == DType::f16 && is_rounded_anyway));
    return may_round ? node.dtype : converted_type(node);
  }

  [[nodiscard]] bool is_stored_anyway(ir::NodeId id) const {
    const ir::Node& node = graph_.nodes[id];
    return (levels_.is_stored[id] && stored_type(id) == node.dtype &&
            ir::info(node.op).kind != ir::OpKind::layout) ||
           is_always_in_memory(node);
  }

  [[nodiscard]] double stored_bytes(ir::NodeId id) const {
    return static_cast<double>(element_count(graph_.nodes[id].shape) * bytes_of(stored_type(id)));
  }

  /// Roughly what a later level reads to get the node: its own bytes, or those of its operands.
  [[nodiscard]] double bytes_to_read(ir::NodeId id) const {
    const ir::Node& node = graph_.nodes[id];
    if (ir::info(node.op).operands == 0 && node.op != ir::Op::input) return 0;
    if (!can_repeat(id)) return stored_bytes(id);
    double of_operands = 0;
    for (const ir::NodeId operand : operands_of(node)) of_operands += read_bytes_[operand];
    return levels_.of[id] == Level{} ? of_operands : std::min(of_operands, stored_bytes(id));
  }

  /// The bytes to write the node, unless it is stored anyway, and to read it. A node with fewer elements than
  /// its level's kernel also costs a launch of its own, unless it is a reduction.
  [[nodiscard]] double cost_of_keeping(ir::NodeId id, std::int64_t kernel_elements) const {
    constexpr double kLaunchBytes = 8e6;
    const ir::Node& node = graph_.nodes[id];
    const ir::OpKind kind = ir::info(node.op).kind;
    if (kind == ir::OpKind::layout) return FlowNetwork::kUnbounded;
    const bool is_free = is_stored_anyway(id);
    if (is_free || kind == ir::OpKind::reduction) return stored_bytes(id) * (is_free ? 1 : 2);
    return 2 * stored_bytes(id) + (element_count(node.shape) < kernel_elements ? kLaunchBytes : 0);
  }

  /// Each node is two vertices, and the edge between them is the one that a cut may take.
  void choose_among(const std::vector<ir::NodeId>& members) {
    constexpr int kSource = 0;
    constexpr int kSink = 1;
    const Level level = levels_.of[members.front()];
    std::map<ir::NodeId, int> vertices;
    std::int64_t kernel_elements = 0;
    for (const ir::NodeId id : members) {
      for (const ir::NodeId operand : operands_of(graph_.nodes[id])) vertices[operand];
      vertices[id];
      if (!can_repeat(id) || is_stored_anyway(id))
        kernel_elements = std::max(kernel_elements, element_count(graph_.nodes[id].shape));
    }
    if (kernel_elements == 0) kernel_elements = std::numeric_limits<std::int64_t>::max();
    FlowNetwork network(2 * vertices.size() + 2);
    int next = kSink + 1;
    for (auto& [id, vertex] : vertices) {
      vertex = std::exchange(next, next + 2);
      const bool is_member = levels_.of[id] == level;
      network.add_edge(vertex, vertex + 1,
                       is_member ? cost_of_keeping(id, kernel_elements) : read_bytes_[id]);
      if (is_member && is_needed_later_[id]) network.add_edge(vertex + 1, kSink);
      if (!is_member || !can_repeat(id)) {
        network.add_edge(kSource, vertex);
        continue;
      }
      for (const ir::NodeId operand : operands_of(graph_.nodes[id]))
        network.add_edge(vertices[operand] + 1, vertex);
    }
    const std::vector<bool> is_later = std::move(network).cut(kSource, kSink);
    for (const ir::NodeId id : members) {
      // The cut counts one load for all later levels, though each makes its own. So a node that is stored
      // anyway is loaded, even where the cut would compute it again.
      const bool is_cut = is_later[vertices[id] + 1] && (!is_later[vertices[id]] || is_stored_anyway(id));
      is_kept_[id] = is_cut && !is_always_in_memory(graph_.nodes[id]);
    }
  }

  const ir::Graph& graph_;
  Levels levels_;
  /// These four are by node.
  std::vector<bool> needs_its_bits_;
  std::vector<bool> is_needed_later_;
  std::vector<bool> is_kept_;
  std::vector<double> read_bytes_;
};

}  // namespace

void keep_intermediates(Problem& problem, const Capabilities& capabilities) {
  problem.graph = IntermediateChooser(problem.graph, capabilities).run();
}

}  // namespace fusemm::lower
