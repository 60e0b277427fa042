// Layouts of shared memory, and how tiles are copied into them.
#pragma once

#include "gpu/tile/shape.hpp"

namespace fusemm::tile {

/// The banks of shared memory repeat after this many bytes.
inline constexpr int kLineBytes = 128;

/// The offset of `byte` of `line`, with `unit`-byte chunks exchanged so that a walk down the lines meets
/// every bank. With a unit of 16 and lines of 32, 64 or 128 bytes, this is what TMA and wgmma do.
constexpr u32 swizzled(u32 line, u32 byte, u32 line_bytes, u32 unit = 16) {
  const u32 period = smaller<u32>(line_bytes, kLineBytes);
  const u32 turn = line / (kLineBytes / period) % (period / unit);
  return line * line_bytes + (byte ^ (turn * unit));
}

/// A position in an operand's tile.
struct OperandPoint {
  int row = 0;
  int k = 0;
};

/// One panel of an operand's tile as lines along its contiguous axis.
struct OperandTile {
  int rows = 1;
  int depth = 1;
  bool transposed = false;  ///< Lines run down the rows, not along K.

  [[nodiscard]] constexpr int line_length() const { return transposed ? rows : depth; }
  [[nodiscard]] constexpr int lines() const { return transposed ? depth : rows; }
};

/// Shares out an operand tile among threads, a vector each in every pass. All sizes are powers of two.
struct TileCopy {
  OperandTile tile;
  int vector = 1;
  int threads = 1;

  [[nodiscard]] constexpr int vectors() const { return tile.rows * tile.depth / vector; }
  [[nodiscard]] constexpr int passes() const { return larger(vectors() / threads, 1); }
  [[nodiscard]] constexpr bool takes_part(int thread) const {
    return vectors() >= threads || thread < vectors();
  }
  [[nodiscard]] constexpr OperandPoint point(u32 thread, int pass) const {
    const u32 per_line = tile.line_length() / vector;
    const u32 before = pass * threads;
    const auto line = static_cast<int>(before / per_line + thread / per_line);
    const auto along = static_cast<int>((before % per_line + thread % per_line) * vector);
    return tile.transposed ? OperandPoint{along, line} : OperandPoint{line, along};
  }
};

/// Cuts one panel of a wgmma operand into TMA boxes of whole lines. A transposed tile is a row of
/// slabs, each 64 rows wide and `depth` lines long. The blocks that share the tile take the boxes in turn.
struct BoxCut {
  OperandTile tile;
  int box_lines = 8;
  int sharers = 1;
  int line_bytes = kLineBytes;  ///< Half of that for 4-bit codes.

  static constexpr int kSlabRows = 64;

  [[nodiscard]] constexpr int boxes() const { return tile.rows / box_lines; }
  [[nodiscard]] constexpr int box_bytes() const { return box_lines * line_bytes; }
  /// TMA takes ten times as long to fill a row with zeros as to load one. So of a tile that has only `rows`
  /// rows, boxes past them are left out, and a short one uses a second tensor map with a shorter box. What
  /// stays behind in the stage reaches only sums that lie outside the problem.
  [[nodiscard]] constexpr int loaded_bytes(int rows) const {
    const int present = larger(smaller(rows, tile.rows), 0);
    return (tile.transposed ? (present + kSlabRows - 1) / kSlabRows * kSlabRows : present) * line_bytes;
  }
  [[nodiscard]] constexpr bool is_loaded(int box, int rows) const { return point(box).row < rows; }
  [[nodiscard]] constexpr bool is_short(int box, int rows) const {
    return !tile.transposed && point(box).row + box_lines > rows;
  }

  [[nodiscard]] constexpr OperandPoint point(int box) const {
    const int line = box * box_lines;
    if (!tile.transposed) return {line, 0};
    return {line / tile.depth * kSlabRows, line % tile.depth};
  }
};

/// A warp's piece of a tensor on its way to or from TMA.
struct PieceBuffer {
  int rows = 16;
  int columns = 16;
  int element_bytes = 2;
  bool transposed = false;

  [[nodiscard]] constexpr int bytes() const { return rows * columns * element_bytes; }
  [[nodiscard]] constexpr int line_bytes() const { return (transposed ? rows : columns) * element_bytes; }
  [[nodiscard]] constexpr u32 offset(int row, int column) const {
    return swizzled(transposed ? column : row, (transposed ? row : column) * element_bytes, line_bytes());
  }
};

/// The wgmma kernel's shared memory: operand stages, their scales, the epilogue's buffers, barriers.
struct WgmmaMemory {
  Shape shape;
  int epilogue_bytes = 0;

  static constexpr int kBarrierBytes = 8;
  /// Swizzles repeat after this many bytes, so buffers start at multiples of it.
  static constexpr int kAlignment = 1024;

  [[nodiscard]] constexpr bool decodes() const { return shape.decoding.code != Code::none; }
  [[nodiscard]] constexpr int left_bytes() const {
    return shape.tile_rows() * (decodes() ? shape.code_bytes() : kLineBytes);
  }
  /// A step of codes is two lines of the right operand deep, which lie as two tiles.
  [[nodiscard]] constexpr int right_slices() const { return decodes() ? 2 : 1; }
  [[nodiscard]] constexpr int right_slice_bytes() const { return shape.tile_columns() * kLineBytes; }
  [[nodiscard]] constexpr int stage_bytes() const {
    return left_bytes() + right_slices() * right_slice_bytes();
  }
  [[nodiscard]] constexpr int tables(int stage) const {
    return shape.stages * stage_bytes() + stage * shape.table_bytes();
  }
  [[nodiscard]] constexpr int epilogue() const {
    return (tables(shape.stages) + kAlignment - 1) / kAlignment * kAlignment;
  }

  [[nodiscard]] constexpr int full_barrier(int stage) const {
    return epilogue() + epilogue_bytes + stage * kBarrierBytes;
  }
  [[nodiscard]] constexpr int empty_barrier(int stage) const { return full_barrier(shape.stages + stage); }
  [[nodiscard]] constexpr int turn_barrier(int team) const { return empty_barrier(shape.stages + team); }
  [[nodiscard]] constexpr int load_barriers(int warp) const {
    return turn_barrier(shape.teams + warp * shape.load_depth);
  }
  [[nodiscard]] constexpr int bytes() const { return load_barriers(shape.warps()); }
};

/// The mma kernel's: operand stages, which the warps along K then reuse to add up their sums.
constexpr int mma_shared_bytes(const Shape& shape, int element_bytes, int accumulator_bytes) {
  const int left_line = shape.decoding.code != Code::none ? shape.code_bytes() : shape.tile_k * element_bytes;
  const int stage = shape.tile_rows() * left_line + shape.table_bytes() +
                    shape.tile_columns() * shape.tile_k * element_bytes;
  return larger(shape.stages * stage,
                (shape.warps_k - 1) * shape.tile_rows() * shape.tile_columns() * accumulator_bytes);
}

/// The simt kernel keeps both operands as [k][row], padded so that the transposing stores spread over the
/// banks.
inline constexpr int kSimtPadding = 4;

constexpr int simt_shared_bytes(const Shape& shape, int accumulator_bytes) {
  const int line = shape.tile_rows() + shape.tile_columns() + 2 * kSimtPadding;
  return shape.stages * shape.tile_k * line * accumulator_bytes;
}

/// The gemv kernel's warps each leave a tile of sums.
constexpr int gemv_shared_bytes(const Shape& shape, int accumulator_bytes) {
  return shape.warps_k * shape.tile_rows() * shape.tile_columns() * accumulator_bytes;
}

}  // namespace fusemm::tile
