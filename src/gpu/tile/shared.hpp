// Layouts of shared memory.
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

/// A warp's subtile of a tensor on its way to or from TMA.
struct SubtileBuffer {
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

/// The shared memory of a kernel that loads by TMA: operand stages, their scales, the epilogue's buffers,
/// barriers.
struct TmaMemory {
  Shape shape;
  int epilogue_bytes = 0;

  static constexpr int kBarrierBytes = 8;
  /// Swizzles repeat after this many bytes, so buffers start at multiples of it.
  static constexpr int kAlignment = 1024;

  [[nodiscard]] constexpr bool decodes() const { return shape.code != Code::none; }
  [[nodiscard]] constexpr int left_bytes() const {
    return shape.tile_rows() * (decodes() ? shape.code_bytes() : kLineBytes);
  }
  /// A step of codes spans two lines of the right operand, which lie as two tiles.
  [[nodiscard]] constexpr int right_slices() const { return decodes() ? 2 : 1; }
  [[nodiscard]] constexpr int right_slice_bytes() const { return shape.tile_columns() * kLineBytes; }
  [[nodiscard]] constexpr int stage_bytes() const {
    return left_bytes() + right_slices() * right_slice_bytes();
  }
  [[nodiscard]] constexpr int tables(int stage) const {
    return shape.stages * stage_bytes() + stage * shape.table_bytes;
  }
  [[nodiscard]] constexpr int epilogue() const {
    return (tables(shape.stages) + kAlignment - 1) / kAlignment * kAlignment;
  }

  [[nodiscard]] constexpr int full_barrier(int stage) const {
    return epilogue() + epilogue_bytes + stage * kBarrierBytes;
  }
  [[nodiscard]] constexpr int empty_barrier(int stage) const { return full_barrier(shape.stages + stage); }
  [[nodiscard]] constexpr int turn_barrier(int consumer) const {
    return empty_barrier(shape.stages + consumer);
  }
  [[nodiscard]] constexpr int load_barriers(int warp) const {
    return turn_barrier(shape.consumers + warp * shape.load_stages);
  }
  [[nodiscard]] constexpr int sum_barrier(int warp) const {
    return load_barriers(shape.warps()) + warp * kBarrierBytes;
  }
  [[nodiscard]] constexpr int bytes() const {
    return sum_barrier(shape.split == Split::cluster ? shape.warps() : 0);
  }
};

/// The shared memory of Split::cluster, past the TmaMemory. Block `warp % parts` owns that warp's rows, and
/// has a slot for the partial sums of each other block.
struct ClusterSlots {
  int start = 0;
  int warps = 1;
  int slot_bytes = 0;
  int parts = 1;

  static constexpr int kMostParts = 8;

  constexpr ClusterSlots(const TmaMemory& memory, int part_count)
      : start((memory.bytes() + 15) / 16 * 16),
        warps(memory.shape.warps()),
        slot_bytes(4 * memory.shape.accumulators() * kWarpSize),
        parts(part_count) {}

  [[nodiscard]] constexpr int owner(int warp) const { return warp % parts; }
  [[nodiscard]] constexpr int slot(int warp, int part) const {
    return start + (warp / parts * (parts - 1) + part - (part > owner(warp) ? 1 : 0)) * slot_bytes;
  }
  [[nodiscard]] constexpr int end() const {
    return start + (warps + parts - 1) / parts * (parts - 1) * slot_bytes;
  }
};

/// Added to the lines of an operand that lies as [k][row], so that the transposing stores spread over the
/// banks.
inline constexpr int kTransposePadding = 4;

}  // namespace fusemm::tile
