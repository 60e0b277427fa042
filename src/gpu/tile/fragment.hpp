// Which rows and columns of a tile each thread owns.
#pragma once

#include "gpu/tile/base.hpp"

namespace fusemm::tile {

/// A thread's place along one axis.
struct AxisCoord {
  int warp = 0;
  int lane = 0;
};

/// A thread-value layout of one axis of a tile. A position is a mixed-radix number with these five digits,
/// least significant first. `lanes` and `warps` pick the thread; the other three number its values. A "block"
/// here is the axis's part of an epilogue subtile, not a thread block.
struct AxisMap {
  int vector = 1;
  int lanes = 1;
  int repeats = 1;
  int warps = 1;
  int blocks = 1;

  /// What a thread owns of one block, and of the tile.
  [[nodiscard]] constexpr int per_block() const { return vector * repeats; }
  [[nodiscard]] constexpr int per_thread() const { return per_block() * blocks; }
  /// The run of the tile that a warp covers in one block.
  [[nodiscard]] constexpr int span() const { return per_block() * lanes; }
  [[nodiscard]] constexpr int extent() const { return span() * warps * blocks; }

  [[nodiscard]] constexpr int span_start(int warp, int block) const {
    return span() * (warp + warps * block);
  }
  [[nodiscard]] constexpr int within_span(int lane, int index) const {
    return index % vector + vector * (lane + lanes * (index / vector));
  }
  /// Whether four lanes can shuffle their pairs of 16-bit elements so that each stores 16 contiguous bytes.
  [[nodiscard]] constexpr bool can_trade(int run, int element_bytes) const {
    return vector == 2 && lanes == 4 && repeats % 4 == 0 && run == 8 && element_bytes == 2;
  }

  /// Indices past per_thread() go on into a second panel.
  [[nodiscard]] constexpr int position(AxisCoord coord, int index) const {
    return span_start(coord.warp, index / per_block()) + within_span(coord.lane, index % per_block());
  }
};

struct ThreadCoord {
  AxisCoord row;
  AxisCoord column;
};

/// A thread owns every crossing of its rows with its columns. The epilogue works through them by subtiles:
/// one block of rows by one block of columns, which is a solid rectangle for a warp.
struct FragmentMap {
  AxisMap rows;
  AxisMap columns;

  [[nodiscard]] constexpr int warps() const { return rows.warps * columns.warps; }
  [[nodiscard]] constexpr int subtiles() const { return rows.blocks * columns.blocks; }
  [[nodiscard]] constexpr ThreadCoord coord(int warp, int lane) const {
    return {{warp % rows.warps, lane / columns.lanes}, {warp / rows.warps, lane % columns.lanes}};
  }
};

}  // namespace fusemm::tile
