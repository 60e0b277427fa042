// How a kernel finds the elements of a tensor. Batch, row and column are each a mixed-radix number whose
// "digits" have an extent and a stride, like the modes of a nested CuTe layout.
#pragma once

#include "gpu/tile/divisor.hpp"

namespace fusemm::tile {

struct FastDigit {
  Divisor extent;
  i64 stride = 0;
};

/// The partial sums of one output lie side by side, in whole vectors of this many, when an epilogue adds
/// them.
inline constexpr int kPartialSumVector = 4;

inline constexpr int kMaxTmaRank = 5;
inline constexpr int kMaxTmaDigits = 8;

/// A run of the kernel's digit table that spells one axis, least significant digit first.
struct AxisRef {
  int first = 0;
  int count = 0;            ///< 0 for a broadcast.
  bool contiguous = false;  ///< The least significant digit has stride 1.

  /// Takes the digit at `position` off `rest`. The last digit does not wrap, so an index past the end stays
  /// past the end.
  template <class Index>
  constexpr Index take_digit(const FastDigit* table, int position, Index& rest) const {
    const Index whole = rest;
    if (position + 1 == count) return whole;
    const Divisor& extent = table[first + position].extent;
    rest = extent.quotient(whole);
    return whole - rest * static_cast<Index>(extent.value);
  }

  template <class Index>
  [[nodiscard]] constexpr i64 offset(const FastDigit* table, Index index) const {
    i64 sum = 0;
    for (int position = 0; position < count; ++position) {
      const i64 stride = position == 0 && contiguous ? 1 : table[first + position].stride;
      sum += take_digit(table, position, index) * stride;
    }
    return sum;
  }
};

inline constexpr int kTmaWindow = 1 << 30;  ///< See TensorRef::tma_stops.

struct TmaCoordinates {
  int at[kMaxTmaRank] = {};
};

/// What is fixed about a tensor when its kernel is compiled. Sizes, strides and the address are parameters.
struct TensorRef {
  /// The index of its address among the words, or of its tensor map. A second panel's comes next.
  int slot = 0;
  AxisRef batch;
  AxisRef rows;
  AxisRef columns;
  int vector = 1;  ///< Elements in one access, along the contiguous axis.

  bool used_once = false;  ///< No other block touches the same elements, so the cache need not keep them.
  int tma_rank = 0;        ///< 0 unless it moves by TMA.
  /// Four bits for each digit, from batch.first on: its dimension of the tensor map, or kMaxTmaRank for a
  /// broadcast. An array would put the whole struct on the kernel's stack.
  u32 tma_dimensions = 0;
  /// A bit for each dimension that counts down as its digit counts up, since TMA has no negative strides.
  u32 tma_reversed = 0;
  /// Boxes are clipped at a group's end, which only the device knows, with no change to the tensor map.
  /// Dimension 1 is a window of kTmaWindow lines, and TMA clips at the window's end. Two more dimensions move
  /// the window so that it ends with the group: one goes forward to the group's end, and the other back by
  /// the window's length. That step back is a stride that wraps at 2^64. It cannot be part of the map's
  /// address, since loads fault if that lies before the tensor's memory.
  bool tma_stops = false;

  /// Whether memory runs down the rows. If it runs along neither axis, columns are walked first.
  [[nodiscard]] constexpr bool transposed() const { return rows.contiguous && !columns.contiguous; }

  template <class Index>
  [[nodiscard]] constexpr i64 offset(const FastDigit* table, int batch_index, Index row, Index column) const {
    return batch.offset(table, batch_index) + rows.offset(table, row) + columns.offset(table, column);
  }

  [[nodiscard]] constexpr TmaCoordinates coordinates(const FastDigit* table, int batch_index, int row,
                                                     int column, int end_line = 0) const {
    TmaCoordinates result;
    place(result, batch, table, batch_index);
    place(result, rows, table, row);
    place(result, columns, table, column);
    if (!tma_stops) return result;
    const int lines = smaller(end_line - result.at[1], kTmaWindow);
    result.at[tma_rank - 2] = result.at[1] + lines;
    result.at[tma_rank - 1] = kTmaWindow;
    result.at[1] = kTmaWindow - lines;
    return result;
  }

 private:
  constexpr void place(TmaCoordinates& result, const AxisRef& axis, const FastDigit* table, int index) const {
    for (int position = 0; position < axis.count; ++position) {
      const u32 dimension = tma_dimensions >> 4 * (axis.first - batch.first + position) & 15;
      const int digit = axis.take_digit(table, position, index);
      if (dimension >= kMaxTmaRank) continue;
      const int last = static_cast<int>(table[axis.first + position].extent.value) - 1;
      result.at[dimension] = (tma_reversed >> dimension & 1) != 0 ? last - digit : digit;
    }
  }
};

}  // namespace fusemm::tile
