// Which axes of each node count the rows of a wide product, so that the node can be made a chunk at a time.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace fusemm::lower {

/// Neighbouring axes whose sizes multiply to the number of rows. Neither end has size 1.
struct RowRun {
  int first = 0;
  int last = 0;

  [[nodiscard]] bool has(std::int64_t axis) const { return axis >= first && axis <= last; }
  /// The shape of a chunk, which has all its rows on the last of the axes.
  [[nodiscard]] Dims of_chunk(Dims shape, std::int64_t rows) const;
  /// From one row to the next, if that is the same throughout.
  [[nodiscard]] std::optional<std::int64_t> stride_in(const Dims& shape, const Dims& strides) const;

  friend auto operator<=>(const RowRun&, const RowRun&) = default;
};

/// The axes along which a node is cut into chunks. Nothing, if every chunk needs all of it.
using ChunkedAs = std::optional<RowRun>;
using OperandRuns = std::array<ChunkedAs, 3>;

/// What a chunk of the node needs of each operand. Nothing, if it needs other rows than its own. A product's
/// right operand counts as whole if it is a broadcast along those of the run's axes that are batches.
std::optional<OperandRuns> operand_runs(const ir::Graph& graph, const ir::Node& node, RowRun run);

/// A matrix that is much wider than what it is made from, or than what is made from it.
struct WideMatrix {
  std::int64_t rows = 1;
  std::int64_t elements = 1;
  std::int64_t weight_bytes = 0;  ///< Of the operand that every row meets.
};

/// The nodes that one loop over chunks computes.
struct RowLoop {
  WideMatrix matrix;
  /// The rest is by node.
  std::vector<ChunkedAs> runs;
  /// Of a sum or an extreme over all rows, which each chunk adds to: the runs of its operands.
  std::vector<std::optional<OperandRuns>> folds;
  std::vector<bool> is_inside;
  /// It needs a reduction over all rows, which an earlier loop may compute.
  bool follows_another = false;

  [[nodiscard]] bool is_wide(const ir::Node& node) const {
    return element_count(node.shape) >= matrix.elements / 2;
  }
};

/// The last of the loops over the graph's widest matrix, if it has a wide one.
std::optional<RowLoop> find_row_loop(const ir::Graph& graph);

}  // namespace fusemm::lower
