#include "lower/row_runs.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "ir/quantizing.hpp"
#include "ir/shapes.hpp"

namespace fusemm::lower {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Op;
using ir::OpKind;

std::int64_t size_of(const Dims& shape, int first, int end) {
  std::int64_t count = 1;
  for (int axis = first; axis < end; ++axis) count *= shape[axis];
  return count;
}

/// The run of `rows` that has `outer` elements in the axes before it.
ChunkedAs run_in(const Dims& shape, std::int64_t outer, std::int64_t rows) {
  for (int first = 0; first < shape.size(); ++first) {
    if (shape[first] == 1 || size_of(shape, 0, first) != outer) continue;
    for (int last = first; last < shape.size(); ++last) {
      if (size_of(shape, first, last + 1) == rows) return RowRun{first, last};
    }
  }
  return std::nullopt;
}

bool is_broadcast_along(const ir::Graph& graph, NodeId id, std::int64_t axis) {
  for (;; id = graph.nodes[id].operands[0]) {
    const Node& node = graph.nodes[id];
    if (node.shape[axis] == 1) return true;
    if (node.op == Op::permute) axis = node.attributes[axis];
    if (node.op != Op::permute && node.op != Op::expand && node.op != Op::promote) return false;
  }
}

std::optional<OperandRuns> runs_of_product(const ir::Graph& graph, const Node& product, RowRun run) {
  const int rows = product.shape.size() - 2;
  if (run.last < rows) return OperandRuns{run, run};
  if (run.first > rows) return OperandRuns{std::nullopt, run};
  bool is_shared = run.last == rows;
  for (int axis = run.first; axis < rows; ++axis)
    is_shared &= is_broadcast_along(graph, product.operands[1], axis);
  return is_shared ? std::optional(OperandRuns{run}) : std::nullopt;
}

std::optional<OperandRuns> runs_of_permutation(const Node& node, const Dims& operand, RowRun run) {
  const RowRun moved{static_cast<int>(node.attributes[run.first]),
                     static_cast<int>(node.attributes[run.last])};
  std::int64_t previous = -1;
  for (int axis = run.first; axis <= run.last; ++axis) {
    if (node.shape[axis] > 1 && std::exchange(previous, node.attributes[axis]) > node.attributes[axis])
      return std::nullopt;
  }
  const bool is_solid =
      size_of(operand, moved.first, moved.last + 1) == size_of(node.shape, run.first, run.last + 1);
  return is_solid ? std::optional(OperandRuns{moved}) : std::nullopt;
}

/// The axes along which the node takes elements from other places than their own.
Dims mixed_axes(const Node& node) {
  const OpKind kind = ir::info(node.op).kind;
  if (kind == OpKind::reduction) return node.attributes;
  if (kind == OpKind::selection) return {node.shape.size() - 1};
  if (node.op == Op::quantize) {
    const QuantizedForm form = ir::form_of(node, node.shape);
    const int last = node.shape.size() - 1;
    if (form.block.kind == BlockShape::Kind::tensor || form.scale_type == ScaleType::ue4m3)
      return ir::all_axes(last + 1);
    return form.block.rows > 1 && last > 0 ? Dims{last - 1, last} : Dims{last};
  }
  const bool has_axis = kind == OpKind::indexing || node.op == Op::slice || node.op == Op::concat;
  return has_axis ? Dims{node.attributes[0]} : Dims{};
}

NodeId unconverted_and_unshaped(const ir::Graph& graph, NodeId id) {
  while (graph.nodes[id].op == Op::reshape || graph.nodes[id].op == Op::promote)
    id = graph.nodes[id].operands[0];
  return id;
}

/// By node: the wide products, and the wide left operands that do not come from one.
std::vector<std::optional<WideMatrix>> wide_matrices(const ir::Graph& graph) {
  std::vector<std::optional<WideMatrix>> found(graph.nodes.size());
  const auto note = [&](NodeId id, const Node& product, std::int64_t columns, std::int64_t other) {
    const Dims& shape = graph.nodes[id].shape;
    const std::int64_t elements = element_count(shape);
    if (!ir::is_much_wider(columns, other) || shape[shape.size() - 1] != columns || elements <= columns)
      return;
    found[id] = {elements / columns, elements,
                 columns * other * bytes_of(graph.nodes[product.operands[1]].dtype)};
  };
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    if (node.op != Op::matmul) continue;
    const std::int64_t k = k_of(graph, node);
    note(id, node, row_length(node), k);
    const NodeId left = unconverted_and_unshaped(graph, node.operands[0]);
    const OpKind kind = ir::info(graph.nodes[left].op).kind;
    if (kind == OpKind::pointwise || kind == OpKind::indexing) note(left, node, k, row_length(node));
  }
  // A weight's gradient may be wide too, but has no rows of the matrix.
  std::vector<bool> follows(graph.nodes.size());
  for (std::size_t id = 0; id < follows.size(); ++id) {
    const Node& node = graph.nodes[id];
    const bool takes_one = any_operand(node, follows);
    if (takes_one) found[id].reset();
    follows[id] = found[id] || (takes_one && !is_product(node));
  }
  return found;
}

class LoopFinder {
 public:
  LoopFinder(const ir::Graph& graph, const WideMatrix& matrix)
      : graph_(graph), loop_{.matrix = matrix}, levels_(graph.nodes.size()) {}

  /// A level ends wherever a node needs all rows of another.
  RowLoop find(const std::vector<std::optional<WideMatrix>>& wide) && {
    int top = 0;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      const Node& node = graph_.nodes[id];
      ChunkedAs run = run_from_operands(node);
      loop_.folds.push_back(run ? std::nullopt : fold_of(node));
      for (const NodeId operand : operands_of(node)) {
        const bool ends_level = loop_.folds[operand] || (loop_.runs[operand] && !run && !loop_.folds[id]);
        levels_[id] = std::max(levels_[id], levels_[operand] + (ends_level ? 1 : 0));
      }
      if (!run && !loop_.folds[id] && wide[id] && wide[id]->rows == loop_.matrix.rows &&
          loop_.is_wide(node)) {
        run = run_in(node.shape, 1, loop_.matrix.rows);
        if (!operand_runs(graph_, node, run.value())) run.reset();
      }
      loop_.runs.push_back(run);
      if (run && loop_.is_wide(node)) top = std::max(top, levels_[id]);
    }
    for (std::size_t id = 0; id < levels_.size(); ++id)
      loop_.is_inside.push_back(levels_[id] == top && (loop_.runs[id] || loop_.folds[id]));
    loop_.follows_another = top > 0;
    return std::move(loop_);
  }

 private:
  [[nodiscard]] bool has_wide_operand(const Node& node) const {
    return std::ranges::any_of(operands_of(node), [&](NodeId operand) {
      return loop_.runs[operand] && loop_.is_wide(graph_.nodes[operand]);
    });
  }

  [[nodiscard]] bool agrees(const Node& node, const OperandRuns& wanted) const {
    bool has_rows = false;
    for (int side = 0; side < ir::info(node.op).operands; ++side) {
      const ChunkedAs& own = loop_.runs[node.operands.at(side)];
      if (own && own != wanted.at(side)) return false;
      has_rows |= own.has_value();
    }
    return has_rows;
  }

  [[nodiscard]] ChunkedAs run_from_operands(const Node& node) const {
    // Other products are faster whole.
    if (is_product(node) && !loop_.is_wide(node) && !has_wide_operand(node)) return std::nullopt;
    for (int axis = 0; axis < node.shape.size(); ++axis) {
      const ChunkedAs run = run_in(node.shape, size_of(node.shape, 0, axis), loop_.matrix.rows);
      const auto wanted = run ? operand_runs(graph_, node, *run) : std::nullopt;
      if (wanted && agrees(node, *wanted)) return run;
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<OperandRuns> fold_of(const Node& node) const {
    if (!has_wide_operand(node)) return std::nullopt;
    if (node.op == Op::matmul) {
      const int last = node.shape.size() - 1;
      const OperandRuns along_k{RowRun{last, last}, RowRun{last - 1, last - 1}};
      return agrees(node, along_k) ? std::optional(along_k) : std::nullopt;
    }
    if (node.op != Op::sum && node.op != Op::mean && node.op != Op::amax && node.op != Op::amin)
      return std::nullopt;
    const RowRun run = loop_.runs[node.operands[0]].value();
    if (size_of(node.shape, run.first, run.last + 1) > 1) return std::nullopt;
    return OperandRuns{run};
  }

  const ir::Graph& graph_;
  RowLoop loop_;
  std::vector<int> levels_;  ///< By node.
};

}  // namespace

Dims RowRun::of_chunk(Dims shape, std::int64_t rows) const {
  std::fill(shape.begin() + first, shape.begin() + last, 1);
  shape[last] = rows;
  return shape;
}

std::optional<std::int64_t> RowRun::stride_in(const Dims& shape, const Dims& strides) const {
  for (int axis = first; axis < last; ++axis) {
    if (shape[axis] > 1 && strides[axis] != strides[last] * size_of(shape, axis + 1, last + 1))
      return std::nullopt;
  }
  return strides[last];
}

std::optional<OperandRuns> operand_runs(const ir::Graph& graph, const Node& node, RowRun run) {
  if (ir::info(node.op).operands == 0 || node.op == Op::grouped_mm) return std::nullopt;
  if (node.op == Op::matmul) return runs_of_product(graph, node, run);
  const Dims& first = graph.nodes[node.operands[0]].shape;
  if (node.op == Op::permute) return runs_of_permutation(node, first, run);
  const std::int64_t rows = size_of(node.shape, run.first, run.last + 1);
  if (node.op == Op::reshape) {
    const ChunkedAs reshaped = run_in(first, size_of(node.shape, 0, run.first), rows);
    return reshaped ? std::optional(OperandRuns{reshaped}) : std::nullopt;
  }
  for (const std::int64_t axis : mixed_axes(node)) {
    if (run.has(axis)) return std::nullopt;
  }
  OperandRuns runs;
  for (int side = 0; side < ir::info(node.op).operands; ++side) {
    const std::int64_t own = size_of(graph.nodes[node.operands.at(side)].shape, run.first, run.last + 1);
    if (own != rows && own != 1) return std::nullopt;
    if (own == rows) runs.at(side) = run;
  }
  return runs;
}

std::optional<RowLoop> find_row_loop(const ir::Graph& graph) {
  const std::vector<std::optional<WideMatrix>> wide = wide_matrices(graph);
  const std::optional<WideMatrix>& widest = *std::ranges::max_element(
      wide, {}, [](const std::optional<WideMatrix>& each) { return each ? each->elements : 0; });
  return widest ? std::optional(LoopFinder(graph, *widest).find(wide)) : std::nullopt;
}

}  // namespace fusemm::lower
