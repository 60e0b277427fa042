// What is fixed about a kernel when it is compiled.
#pragma once

#include "gpu/tile/fragment.hpp"
#include "gpu/tile/scheduler.hpp"

namespace fusemm::tile {

/// What becomes of the partial sums of a K split.
enum class Split : int {
  none,
  fix_up,    ///< The last warp to arrive adds them, and runs the epilogue.
  separate,  ///< Each part is stored as a batch of its own, for a second kernel to add.
};

/// A tile, among all tiles, as the epilogue sees it.
struct TileIndex {
  int batch = 0;
  int row = 0;
  int column = 0;
};

enum class Code : int { none, int4, e2m1, int8, e4m3, e5m2 };

/// What a main loop does for quantized operands.
struct Decoding {
  Code code = Code::none;  ///< Of a left operand that is decoded in registers. Its elements are then bytes.
  /// Scales and zero points are f32 tables with a column for each `part_depth` of K: 32, 64 or 128. 0: no
  /// table.
  int part_depth = 0;
  bool left_scales = false;
  bool zero_points = false;  ///< Of the left operand.
  bool right_scales = false;

  [[nodiscard]] constexpr int code_bits() const { return code <= Code::e2m1 ? 4 : 8; }
};

struct Shape {
  FragmentMap map;  ///< Of one panel.
  int left_panels = 1;
  int right_panels = 1;
  int tile_k = 1;
  int stages = 1;
  int warps_k = 1;  ///< Copies of the map's warps that share out K. The first copy runs the epilogue.
  int teams = 1;    ///< Copies of the map's warps that take tiles in turn.
  int cluster_rows = 1;
  int cluster_columns = 1;
  int chunk_steps = 0;  ///< Tensor cores add at most this many steps before an f32 sum takes over. 0: all.
  Split split = Split::none;
  bool persists = true;      ///< A block may take more than one item.
  bool interleaves = false;  ///< Schedule::interleaved is more than 1.

  bool prefetches = false;      ///< A block that starts early brings its first operands into the L2 cache.
  int load_depth = 0;           ///< Buffers for each side input that comes by TMA. 0: there is none.
  int store_depth = 0;          ///< The same for outputs.
  bool look_ahead = false;      ///< Direct loads run one piece ahead of their use.
  bool unrolled = true;         ///< False when the program is too long to repeat for each block of columns.
  bool ragged_rows = false;     ///< A reduction must leave out rows past the end.
  bool ragged_columns = false;  ///< The same for columns.
  Decoding decoding;

  /// Of the tile and of a thread's accumulators, over all panels.
  [[nodiscard]] constexpr int tile_rows() const { return map.rows.extent() * left_panels; }
  [[nodiscard]] constexpr int tile_columns() const { return map.columns.extent() * right_panels; }
  [[nodiscard]] constexpr int thread_rows() const { return map.rows.per_thread() * left_panels; }
  [[nodiscard]] constexpr int thread_columns() const { return map.columns.per_thread() * right_panels; }
  [[nodiscard]] constexpr int accumulators() const { return thread_rows() * thread_columns(); }

  /// Of one row of codes in one step.
  [[nodiscard]] constexpr int code_bytes() const { return tile_k * decoding.code_bits() / 8; }
  /// One step's tables lie in shared memory in this order, each as [part][row of the tile].
  [[nodiscard]] constexpr int scale_parts() const {
    return decoding.part_depth > 0 ? tile_k / decoding.part_depth : 0;
  }
  [[nodiscard]] constexpr int zero_points_offset() const {
    return decoding.left_scales ? 4 * scale_parts() * tile_rows() : 0;
  }
  [[nodiscard]] constexpr int right_scales_offset() const {
    return zero_points_offset() + (decoding.zero_points ? 4 * scale_parts() * tile_rows() : 0);
  }
  [[nodiscard]] constexpr int table_bytes() const {
    return right_scales_offset() + (decoding.right_scales ? 4 * scale_parts() * tile_columns() : 0);
  }

  [[nodiscard]] constexpr int cluster_size() const { return cluster_rows * cluster_columns; }
  /// Warps that multiply.
  [[nodiscard]] constexpr int warps() const { return map.warps() * warps_k * teams; }

  [[nodiscard]] constexpr Scheduler scheduler(const Schedule& schedule, int worker) const {
    return {schedule, worker, split != Split::none, persists, interleaves};
  }

  /// The tile of the block with `rank` in its cluster. It may lie wholly outside the problem.
  [[nodiscard]] constexpr TileIndex tile_of(const WorkItem& item, int rank) const {
    return {item.batch, item.tile_row * cluster_rows + rank % cluster_rows,
            item.tile_column * cluster_columns + rank / cluster_rows};
  }

  /// Numbers the warps that meet in a fix-up: by tile for their counter, by slot for their partial sums.
  [[nodiscard]] constexpr i64 fix_up_index(int tile_or_slot, int rank, int warp) const {
    return (i64{tile_or_slot} * cluster_size() + rank) * map.warps() + warp;
  }
};

/// The K offset of a step, for the loops that load the remainder first so that no later step needs a mask.
template <class Index>
constexpr Index remainder_first_offset(int step, int steps, int tile_k) {
  return static_cast<Index>(step == 0 ? steps - 1 : step - 1) * tile_k;
}

}  // namespace fusemm::tile
