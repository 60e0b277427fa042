// What is fixed about a kernel when it is compiled.
#pragma once

#include "gpu/tile/codes.hpp"
#include "gpu/tile/fragment.hpp"

namespace fusemm::tile {

/// What becomes of the partial sums of a K split.
enum class Split : int {
  none,
  fix_up,    ///< The last warp to arrive adds them, and runs the epilogue.
  separate,  ///< Each part is stored as a batch of its own, for a second kernel to add.
  cluster,   ///< The parts are the blocks of a cluster, and meet in shared memory.
};

/// What a product's groups split.
enum class GroupAxis : int { none, rows, columns, k };

/// One of a product's operands.
enum class OperandSide : int { none, left, right };

struct Shape {
  FragmentMap map;  ///< Of one panel.
  /// An operand has two panels where the program needs two products at once, as SwiGLU does.
  int left_panels = 1;
  int right_panels = 1;
  int tile_k = 1;
  int stages = 1;
  int warps_k = 1;    ///< Copies of the map's warps that share out K. The first copy runs the epilogue.
  int consumers = 1;  ///< 2 in ping-pong: copies of the map's warpgroups that take tiles in turn.
  int cluster_rows = 1;
  int cluster_columns = 1;
  int chunk_steps = 0;  ///< Tensor cores add at most this many steps before f32 adds take over. 0: all.
  /// A chunk of one step may be taken in two halves, one after the other, to spare registers.
  int chunk_pieces = 1;
  Split split = Split::none;
  bool persists = true;       ///< A block may take more than one item.
  bool interleaves = false;   ///< TileSchedule::interleaved is more than 1.
  bool empty_ranges = false;  ///< An item may have no step in a segment, or none at all.

  bool prefetches = false;  ///< A block that starts early brings its first operands into the L2 cache.
  /// Such a block also starts to load this operand, which the kernel before does not write.
  OperandSide early = OperandSide::none;
  int load_stages = 0;          ///< Buffers for each side input that comes by TMA. 0: there is none.
  int store_stages = 0;         ///< The same for outputs.
  bool look_ahead = false;      ///< Direct loads run one subtile ahead of their use.
  bool holds_loads = false;     ///< There is one subtile, whose loads stay in registers through all passes.
  bool unrolled = true;         ///< False when the program is too long to repeat for each block of columns.
  bool ragged_rows = false;     ///< A reduction must leave out rows past the end.
  bool ragged_columns = false;  ///< The same for columns.
  /// The type of the left operand's codes, if they are decoded in registers. Its loader then counts bytes.
  Code code = Code::none;
  int table_bytes = 0;  ///< Of the scales and zero points of one step.
  GroupAxis groups = GroupAxis::none;
  /// A block takes many tiles of the same rows, TileSchedule::tile_columns apart, and carries the rows'
  /// partial results from one to the next.
  bool sweeps = false;
  bool gathers = false;  ///< The whole producer warpgroup gathers an operand by cp.async.
  bool paces = false;    ///< The blocks wait for each other now and then: see device/pace.cuh.

  /// The extents of the tile and of a thread's accumulators, over all panels.
  [[nodiscard]] constexpr int tile_rows() const { return map.rows.extent() * left_panels; }
  [[nodiscard]] constexpr int tile_columns() const { return map.columns.extent() * right_panels; }
  [[nodiscard]] constexpr int thread_rows() const { return map.rows.per_thread() * left_panels; }
  [[nodiscard]] constexpr int thread_columns() const { return map.columns.per_thread() * right_panels; }
  [[nodiscard]] constexpr int accumulators() const { return thread_rows() * thread_columns(); }

  /// A thread's rows and columns in one piece of a chunk. Two pieces split the rows if they are an even
  /// number of 64-row blocks, and else the columns.
  [[nodiscard]] constexpr int piece_rows() const {
    return thread_rows() / (thread_rows() % 4 == 0 ? chunk_pieces : 1);
  }
  [[nodiscard]] constexpr int piece_columns() const { return accumulators() / chunk_pieces / piece_rows(); }

  /// Of one row of codes in one step.
  [[nodiscard]] constexpr int code_bytes() const { return tile_k * bits_of(code) / 8; }

  [[nodiscard]] constexpr int cluster_size() const { return cluster_rows * cluster_columns; }
  /// Warps that multiply.
  [[nodiscard]] constexpr int warps() const { return map.warps() * warps_k * consumers; }

  /// Numbers the warps that meet in a fix-up: by tile for their counter, by slot for their partial sums.
  [[nodiscard]] constexpr i64 fix_up_index(int tile_or_slot, int rank, int warp) const {
    return (i64{tile_or_slot} * cluster_size() + rank) * map.warps() + warp;
  }
};

}  // namespace fusemm::tile
