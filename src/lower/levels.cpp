#include "lower/levels.hpp"

#include <algorithm>
#include <map>

#include "lower/passes.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

Level pass_after(Level level) { return {level.product, level.pass + 1}; }

class LevelFinder {
 public:
  LevelFinder(const ir::Graph& graph, const Capabilities& capabilities)
      : graph_(graph),
        capabilities_(capabilities),
        found_{{}, std::vector<bool>(graph.nodes.size()), std::vector<bool>(graph.nodes.size())},
        is_in_pass_(graph.nodes.size()) {}

  Levels run() && {
    mark_memory();
    assign();
    if (move_reductions_to_their_passes()) assign();
    return std::move(found_);
  }

 private:
  void mark_memory() {
    for (const ir::NodeId result : graph_.results) found_.is_stored[result] = true;
    // By node: how many segments' operands it joins along K.
    std::vector<std::int64_t> joined(graph_.nodes.size());
    for (std::size_t id = graph_.nodes.size(); id-- > 0;) {
      const ir::Node& node = graph_.nodes[id];
      const ir::OpKind kind = ir::info(node.op).kind;
      // The step that makes scores ranks them too, and stores the best.
      const bool ranks = kind == ir::OpKind::selection || ir::is_topk_values(graph_, node);
      const bool reads =
          !ranks && (kind == ir::OpKind::product || kind == ir::OpKind::indexing || joined[id] > 1);
      found_.reads_memory[id] = reads || ranks;
      for (const ir::NodeId operand : operands_of(node)) {
        const bool is_the_same =
            is_strided_view(node) || (is_conversion(node.op) && graph_.nodes[operand].dtype == node.dtype);
        if (reads || (found_.is_stored[id] && is_the_same)) found_.is_stored[operand] = true;
        if (node.op == ir::Op::matmul) joined[operand] = std::ssize(segments_of(graph_, node));
      }
      if (joined[id] > 1) joined[node.operands[0]] = joined[id] - 1;
    }
  }

  [[nodiscard]] bool is_wide_reduction(const ir::Node& node) const {
    return ir::info(node.op).kind == ir::OpKind::reduction &&
           (reduction_views(graph_, node).count > capabilities_.row_span || !reduces_last_axis(node));
  }

  [[nodiscard]] bool reduces_long_rows(const ir::Node& node) const {
    return is_wide_reduction(node) && node.attributes == Dims{node.shape.size() - 1} &&
           !is_arg_reduction(node.op) && reduction_views(graph_, node).count <= capabilities_.long_row_span;
  }

  void assign() {
    std::vector<Level>& levels = found_.of = {};
    std::vector<Level> usable;               // By node: the first level that can have its value.
    std::map<ir::NodeId, Level> by_operand;  // Of the products, by their left operand.
    int products = 0;
    for (const ir::Node& node : graph_.nodes) {
      Level level;
      for (const ir::NodeId operand : operands_of(node)) level = std::max(level, usable[operand]);
      const ir::OpKind kind = ir::info(node.op).kind;
      if (kind == ir::OpKind::product) {
        Level& shared = by_operand[node.operands[0]];
        level = shared = shared > level ? shared : Level{++products};
      } else if (kind == ir::OpKind::indexing || kind == ir::OpKind::selection) {
        level = level == Level{} ? level : pass_after(level);
      }
      if (node.op == ir::Op::reshape || node.op == ir::Op::permute || is_conversion(node.op)) {
        // A reduction's own step can store it in this shape or type, so this node keeps its operand's level.
        usable.push_back(level);
        levels.push_back(levels[node.operands[0]]);
        continue;
      }
      const bool is_row_wise = reduces_long_rows(node);
      // A pass holds its long rows, and so it cannot reduce anything else.
      if (is_row_wise ? level.pass == 0 && (level.product == 0 || is_in_pass_[levels.size()])
                      : level.pass > 0 && is_wide_reduction(node))
        level = pass_after(level);
      const bool is_partial = is_wide_reduction(node) && !(is_row_wise && level.pass > 0);
      usable.push_back(is_partial ? pass_after(level) : level);
      levels.push_back(level);
    }
  }

  /// An epilogue need not reduce rows that the next pass reads anyway. True if there are any.
  bool move_reductions_to_their_passes() {
    // By node: the most elements of what its own level stores or reduces from it, and of what the next does.
    std::vector<std::int64_t> extent(graph_.nodes.size());
    std::vector<std::int64_t> applied(graph_.nodes.size());
    for (std::size_t id = graph_.nodes.size(); id-- > 0;) {
      const ir::Node& node = graph_.nodes[id];
      is_in_pass_[id] =
          reduces_long_rows(node) && applied[id] >= element_count(graph_.nodes[node.operands[0]].shape);
      if (found_.is_stored[id]) extent[id] = std::max(extent[id], element_count(node.shape));
      for (const ir::NodeId operand : operands_of(node)) {
        const ir::Node& source = graph_.nodes[operand];
        if (found_.reads_memory[id]) continue;
        if (found_.of[id] == pass_after(found_.of[operand]))
          applied[operand] = std::max(applied[operand], extent[id]);
        if (found_.of[id] != found_.of[operand]) continue;
        extent[operand] = std::max(
            {extent[operand], extent[id], is_wide_reduction(node) ? element_count(source.shape) : 0});
        if (ir::info(node.op).kind != ir::OpKind::reduction)
          applied[operand] = std::max(applied[operand], applied[id]);
      }
    }
    return std::ranges::count(is_in_pass_, true) > 0;
  }

  const ir::Graph& graph_;
  const Capabilities& capabilities_;
  Levels found_;
  std::vector<bool> is_in_pass_;  ///< By node: a reduction that an epilogue leaves to the pass after it.
};

}  // namespace

Levels levels_of(const ir::Graph& graph, const Capabilities& capabilities) {
  return LevelFinder(graph, capabilities).run();
}

}  // namespace fusemm::lower
