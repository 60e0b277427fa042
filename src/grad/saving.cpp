#include "grad/saving.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "ir/moved_norms.hpp"

namespace fusemm::grad {
namespace {

using ir::NodeId;
using ir::Op;
using ir::OpKind;

/// By node, whether one of these kinds leads to it.
std::vector<bool> nodes_after(const ir::Graph& graph, std::initializer_list<OpKind> kinds) {
  std::vector<bool> after;
  for (const ir::Node& node : graph.nodes)
    after.push_back(std::ranges::count(kinds, ir::info(node.op).kind) > 0 || any_operand(node, after));
  return after;
}

/// Visits each node after all its users.
class Chooser {
 public:
  Chooser(const ir::Graph& graph, ValueSources& sources, std::vector<Output>& outputs, bool may_round)
      : graph_(graph),
        may_round_(may_round),
        sources_(sources),
        outputs_(outputs),
        after_reduction_(nodes_after(graph, {OpKind::reduction})),
        after_sum_(nodes_after(graph, {OpKind::reduction, OpKind::product})),
        must_be_exact_(graph.nodes.size()),
        must_be_stored_(graph.nodes.size()),
        is_normalised_(graph.nodes.size()) {
    for (const ir::Node& node : graph.nodes) {
      const auto rows = ir::summed_squares(graph, node);
      // The step before a layer norm stores its rows as they are before they are centred.
      if (rows)
        is_normalised_[may_round && graph.nodes[*rows].op == Op::sub ? graph.nodes[*rows].operands[0]
                                                                     : *rows] = true;
    }
    for (std::size_t id = 0; id < graph.nodes.size(); ++id)
      is_at_hand_.push_back(sources.values[id].is_needed || follows_from_needed(graph.nodes[id]));
  }

  void visit(NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    const OpKind kind = ir::info(node.op).kind;
    if (sources_.stored[id].is_needed) {
      if (is_strided_view(node) || node.op == Op::with_zero_gradient) {
        sources_.stored[node.operands[0]].is_needed = true;
      } else if (is_worth_gathering_again(node)) {
        for (const NodeId operand : ir::operands_of(node)) sources_.stored[operand].is_needed = true;
      } else if (kind == OpKind::quantization || is_cheap_operand(id)) {
        sources_.stored[id].is_value = sources_.values[id].is_needed = true;
      } else if (kind != OpKind::source) {
        sources_.stored[id].output = save({id, node.dtype});
      }
    }
    if (sources_.values[id].is_needed && kind != OpKind::source) sources_.values[id].output = choose(id);

    note_readers(id);

    // A saved reduction was made of unrounded values, and exp(x - logsumexp(x)) must meet the same ones.
    // Nothing cancels against a sum of squares.
    const bool is_saved_reduction = is_reduced(node) && is_floating(node.dtype) &&
                                    sources_.values[id].is_needed && !ir::summed_squares(graph_, node) &&
                                    !(may_round_ && node.op == Op::mean);
    const bool is_saved_cast = may_round_ && node.op == Op::cast && sources_.values[id].output >= 0;
    if (kind == OpKind::product || is_saved_cast || !(is_saved_reduction || must_be_exact_[id])) return;
    for (int side = 0; side < ir::info(node.op).operands; ++side)
      must_be_exact_[node.operands.at(side)] = true;
  }

 private:
  /// Whether the node is only arithmetic on what the chain rule needs anyway. Its operands have been visited.
  [[nodiscard]] bool follows_from_needed(const ir::Node& node) const {
    const OpKind kind = ir::info(node.op).kind;
    return (kind == OpKind::source || kind == OpKind::layout || kind == OpKind::pointwise) &&
           all_operands(node, is_at_hand_);
  }

  /// Whether each of two terms would need a tensor saved for it, as a product and its adapter would.
  [[nodiscard]] bool joins_products(const ir::Node& node) const {
    return node.op == Op::add && std::ranges::all_of(ir::operands_of(node), [&](NodeId term) {
             return !is_at_hand_[term] && graph_.nodes[term].op != Op::expand;
           });
  }

  /// Whether an operand is cheaper to compute again than to save. An activation is: the epilogue that applies
  /// its slope loads all that it needs. A conversion of arguments alone is not, since it would cost a pass.
  [[nodiscard]] bool is_cheap_operand(NodeId id) const {
    const ir::Node& node = graph_.nodes[id];
    return ir::info(node.op).kind == OpKind::pointwise && after_sum_[id] && !must_be_stored_[id] &&
           !sources_.values[id].is_needed && follows_from_needed(node) &&
           std::ranges::count(outputs_, id, &Output::node) == 0;
  }

  /// Marks the operands whose stored bits matter. Only a product's gradient can do with one that differs in
  /// its last bits.
  void note_readers(NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    const OpKind kind = ir::info(node.op).kind;
    const bool is_made_again = sources_.values[id].is_needed && sources_.values[id].output < 0;
    const bool needs_bits = kind == OpKind::product ? is_made_again
                            : kind == OpKind::layout || kind == OpKind::annotation
                                ? must_be_stored_[id]
                                : kind != OpKind::pointwise;
    for (const NodeId operand : ir::operands_of(node))
      must_be_stored_[operand] = must_be_stored_[operand] || needs_bits;
  }

  /// An annotated reduction is saved with its annotation, which a second derivative needs.
  [[nodiscard]] bool is_reduced(const ir::Node& node) const {
    const Op op = node.op == Op::with_gradient ? graph_.nodes[node.operands[0]].op : node.op;
    return ir::info(op).kind == OpKind::reduction;
  }

  /// A gathered copy is kept only if it is smaller than a source that would have to be kept for it.
  [[nodiscard]] bool is_worth_gathering_again(const ir::Node& node) const {
    if (node.op != Op::gather_along) return false;
    return is_view_of_input(node.operands[0]) ||
           element_count(graph_.nodes[node.operands[0]].shape) < element_count(node.shape);
  }

  [[nodiscard]] bool is_view_of_input(NodeId id) const {
    while (is_strided_view(graph_.nodes[id])) id = graph_.nodes[id].operands[0];
    return graph_.nodes[id].op == Op::input;
  }

  /// The output that holds the node's value, or -1 to compute it again.
  int choose(NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    // Codes are made again from what they were made from, since as a result they would be a Quantized.
    if (node.op == Op::quantize) {
      sources_.stored[node.operands[0]].is_needed = true;
      return -1;
    }
    const Output exact{id, may_round_ && node.op == Op::cast ? node.dtype : register_type(node.dtype)};
    const Output enough = must_be_exact_[id] ? exact : Output{id, node.dtype};
    // A comparison with a reduced value may come out differently a second time, unless it is of integers.
    const bool is_fragile = node.dtype == DType::boolean && after_reduction_[id] &&
                            !is_integer(graph_.nodes[node.operands[0]].dtype);
    if (is_reduced(node) || node.op == Op::topk_positions) return save(exact);
    // Saving a norm's input costs no more than saving the product that it is made from, and is one load.
    if (is_normalised_[id] && after_sum_[id] && !follows_from_needed(node) && !is_product(node))
      return save(enough);
    if (may_round_ && joins_products(node)) return save(enough);
    if (is_fragile || std::find(outputs_.begin(), outputs_.end(), enough) != outputs_.end())
      return save(enough);

    std::vector<ValueSource>* operand_form = &sources_.values;
    if (ir::info(node.op).kind == OpKind::indexing) {
      const bool is_exact_enough = !must_be_exact_[id] || is_view_of_input(node.operands[0]);
      if (!is_worth_gathering_again(node) || !is_exact_enough) return save(enough);
      operand_form = &sources_.stored;
    } else if (is_product(node)) {
      // Logits are fused with their reduction so as never to be stored.
      const bool is_wider_than_k = row_length(node) > k_of(graph_, node);
      if (!must_be_exact_[id] || !is_wider_than_k) return save(enough);
      operand_form = &sources_.stored;
    }
    const int count = node.op == Op::with_zero_gradient ? 1 : ir::info(node.op).operands;
    for (const NodeId operand : ir::operands_of(node).first(count)) (*operand_form)[operand].is_needed = true;
    return -1;
  }

  int save(const Output& output) {
    const auto index = std::find(outputs_.begin(), outputs_.end(), output) - outputs_.begin();
    if (index == std::ssize(outputs_)) outputs_.push_back(output);
    return static_cast<int>(index);
  }

  const ir::Graph& graph_;
  bool may_round_;
  ValueSources& sources_;
  std::vector<Output>& outputs_;
  std::vector<bool> after_reduction_;
  std::vector<bool> after_sum_;
  std::vector<bool> must_be_exact_;
  std::vector<bool> must_be_stored_;
  std::vector<bool> is_normalised_;
  std::vector<bool> is_at_hand_;
};

}  // namespace

void choose_saved(const ir::Graph& graph, ValueSources& sources, std::vector<Output>& outputs,
                  bool may_round) {
  Chooser chooser(graph, sources, outputs, may_round);
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) chooser.visit(id);
}

}  // namespace fusemm::grad
