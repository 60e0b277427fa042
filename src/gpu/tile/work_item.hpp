// A block's unit of work. Loaders and the epilogue take all their bounds from it.
#pragma once

#include "gpu/tile/base.hpp"

namespace fusemm::tile {

/// A tile's rows or columns.
template <class Index>
struct Span {
  int tile = 0;  ///< Among the tiles of the axis.
  Index first = 0;
  Index end = 0;  ///< The end of the tensor or group, not of the tile. It may lie before `first`.
};

/// The K of one step.
template <class Index>
struct KStep {
  Index first = 0;
  int count = 0;
};

/// One of a product's segments. Steps are numbered through all of them.
struct KSegment {
  i64 k = 1;
  int first_step = 0;
  int steps = 1;
};

/// An item's steps in one segment, counted from the segment's start. There may be none.
template <class Index>
struct KRange {
  int begin = 0;
  int end = 0;
  int steps = 1;  ///< Of the whole segment.
  Index k = 1;
  Index first = 0;  ///< Where that K starts in the operands.

  /// Whether the segment's scale applies. It does not if the item starts after the segment: an infinite scale
  /// would turn its zero accumulators into NaN.
  [[nodiscard]] constexpr bool takes_scale() const { return begin < steps; }

  [[nodiscard]] constexpr KStep<Index> in_order(int step, int tile_k) const {
    const Index done = static_cast<Index>(step) * tile_k;
    return {first + done, static_cast<int>(smaller<Index>(k - done, tile_k))};
  }

  /// With the remainder first, no later step needs a mask.
  [[nodiscard]] constexpr KStep<Index> remainder_first(int step, int tile_k) const {
    const Index done = static_cast<Index>(step == 0 ? steps - 1 : step - 1) * tile_k;
    return {first + done, step == 0 ? static_cast<int>(k - done) : tile_k};
  }

  /// The same, for a step that is known not to be the first.
  [[nodiscard]] constexpr KStep<Index> after_remainder(int step, int tile_k) const {
    return {first + static_cast<Index>(step - 1) * tile_k, tile_k};
  }
};

template <class Index>
struct WorkItem {
  int batch = 0;
  Span<Index> rows;
  Span<Index> columns;
  int first_step = 0;
  int end_step = 0;
  Index first_k = 0;
  Index k = -1;  ///< The K of its group, if groups split K.

  int tile = 0;  ///< Among those of all batches. The blocks of a cluster have the same.
  int part = 0;  ///< Among the items that share the tile, in the order of K.
  int parts = 1;
  int first_slot = 0;  ///< Part p's partial sums are in slot first_slot + p.

  [[nodiscard]] constexpr KRange<Index> range_in(const KSegment& segment, bool is_only) const {
    if (k >= 0) return {0, end_step, end_step, k, first_k};
    const auto own = [&](int step) {
      return is_only ? step : smaller(larger(step - segment.first_step, 0), segment.steps);
    };
    return {own(first_step), own(end_step), segment.steps, static_cast<Index>(segment.k)};
  }
};

}  // namespace fusemm::tile
