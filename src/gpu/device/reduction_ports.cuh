// Ports that reduce. Each warp folds what it owns of a tile and writes partial results, which a second kernel
// folds in a fixed order. Along a reduced axis there is one partial result for each warp of each tile.
#pragma once

#include "gpu/device/port.cuh"
#include "gpu/device/reducers.cuh"

namespace fusemm::device {

/// Combines the states of the lanes whose indices differ in the bits from `first` up to `end`.
template <class Reducer>
FUSEMM_INLINE typename Reducer::State across_lanes(typename Reducer::State state, int first, int end) {
#pragma unroll
  for (int mask = first; mask < end; mask *= 2) state = Reducer::combine(state, exchange(state, mask));
  return state;
}

/// Leaves in `states`, in every lane, the fold of each of its rows over the warp's columns.
template <class Spec, class Reducer>
struct RowFold : SinkPort<Spec, typename Reducer::Input> {
  using Base = PortBase<Spec>;
  static constexpr int kRows = Base::kSubtileRows * Base::kRowBlocks;

  typename Reducer::State states[kRows];

  FUSEMM_INLINE void start(typename Base::Here) {
#pragma unroll
    for (auto& state : states) state = Reducer::identity();
  }

  FUSEMM_INLINE void write(typename Base::Here here, Subtile subtile, u32) {
#pragma unroll
    for (int i = 0; i < Base::kSubtileRows; ++i) {
      if (Spec::kShape.ragged_columns && here.may_be_ragged) {
#pragma unroll
        for (int j = 0; j < Base::kSubtileColumns; ++j) {
          if (!here.has_column(here.column(subtile.column_block, j))) this->values[i][j] = Reducer::padding();
        }
      }
      auto& state = states[subtile.row_block * Base::kSubtileRows + i];
      state = Reducer::fold(state, this->values[i]);
    }
  }

  FUSEMM_INLINE void finish(typename Base::Here) {
#pragma unroll
    for (auto& state : states) state = across_lanes<Reducer>(state, 1, Spec::kShape.map.columns.lanes);
  }
};

/// A reduction of whole rows that later passes of the program read. The warps across a tile span the row.
template <class Spec, class Reducer, class Value>
struct RowTotal : RowFold<Spec, Reducer> {
  using Fold = RowFold<Spec, Reducer>;

  Value totals[Fold::kRows];

  FUSEMM_INLINE void finish(typename PortBase<Spec>::Here here) {
    Fold::finish(here);
    if constexpr (kMap.columns.warps > 1) across_warps(here);
#pragma unroll
    for (int i = 0; i < Fold::kRows; ++i) totals[i] = Reducer::finish(this->states[i], here.columns.end);
  }

  FUSEMM_INLINE Value get(typename PortBase<Spec>::Here, ElementCoord at) const {
    return totals[at.subtile.row_block * PortBase<Spec>::kSubtileRows + at.row];
  }

 private:
  using State = typename Reducer::State;
  static constexpr tile::FragmentMap kMap = Spec::kShape.map;

  FUSEMM_INLINE void across_warps(typename PortBase<Spec>::Here here) {
    static_assert(kMap.rows.per_thread() * kMap.rows.lanes == 1);
    State* const row = &shared_at<State>(Spec::kTotalsOffset) + here.coord.row.warp * kMap.columns.warps;
    __syncthreads();  // The last total has been read.
    if (lane_index() == 0) row[here.coord.column.warp] = this->states[0];
    __syncthreads();
    this->states[0] = across_lanes<Reducer>(row[lane_index() % kMap.columns.warps], 1, kMap.columns.warps);
  }
};

template <class Spec, class Partials>
struct PartialWriter {
  using Index = typename Spec::Index;
  using Here = const ThreadContext<Spec>&;

  static FUSEMM_INLINE Index row_slot(Here here) {
    return Index{here.rows.tile} * Spec::kShape.map.rows.warps + here.coord.row.warp;
  }
  static FUSEMM_INLINE typename Partials::Element& at(Here here, Index row, Index column) {
    return Partials::base(here.params)[Partials::offset(here.params, here.batch, row, column)];
  }
  static FUSEMM_INLINE void write(Here here, Index row, Index column, typename Partials::Element state) {
    at(here, row, column) = state;
  }
};

/// Folds columns.
template <class Spec, class Reducer, class Partials>
struct RowReduction : RowFold<Spec, Reducer> {
  using Fold = RowFold<Spec, Reducer>;
  using Writer = PartialWriter<Spec, Partials>;

  /// In a sweep, the lane that stored a row's state after the last tile loads it again.
  FUSEMM_INLINE void begin(typename PortBase<Spec>::Here here) {
    if constexpr (Spec::kShape.sweeps) {
      Fold::start(here);
      if (here.coord.column.lane != 0 || !here.sweep_slot().goes_on) return;
#pragma unroll
      for (int i = 0; i < Fold::kRows; ++i) {
        const auto row = here.row(i / Fold::kSubtileRows, i % Fold::kSubtileRows);
        if (here.has_row(row)) this->states[i] = Writer::at(here, row, here.column_slot());
      }
    }
  }

  FUSEMM_INLINE void start(typename PortBase<Spec>::Here here) {
    if constexpr (!Spec::kShape.sweeps) Fold::start(here);
  }

  FUSEMM_INLINE void finish(typename PortBase<Spec>::Here here) {
    Fold::finish(here);
#pragma unroll
    for (int i = 0; i < Fold::kRows; ++i) {
      const auto row = here.row(i / Fold::kSubtileRows, i % Fold::kSubtileRows);
      if (here.coord.column.lane == 0 && here.has_row(row)) {
        Writer::write(here, row, here.column_slot(), this->states[i]);
      }
    }
  }
};

/// The sum of a row in which all but one column are masked out. Few subtiles hold that column, and the others
/// are skipped.
template <class Spec, class Sum, class Partials>
struct RowPick : RowReduction<Spec, Sum, Partials> {
  using Base = PortBase<Spec>;

  struct Pick {
    typename Sum::Input value;
    i64 column;
  };

  i64 picked[Base::kSubtileRows];

  FUSEMM_INLINE void put(ElementCoord at, Pick pick) {
    this->values[at.row][at.column] = pick.value;
    picked[at.row] = pick.column;
  }

  FUSEMM_INLINE void write(typename Base::Here here, Subtile subtile, u32) {
    // The low bits are enough to rule a subtile out.
    const auto first = static_cast<u32>(here.subtile_column(subtile.column_block));
    bool may_hold = false;
#pragma unroll
    for (const i64 column : picked)
      may_hold |= static_cast<u32>(column) - first < Spec::kShape.map.columns.span();
    if (__builtin_expect(!may_hold, true)) return;
#pragma unroll
    for (int index = 0; index < Base::kSubtileRows * Base::kSubtileColumns; ++index) {
      const int i = index / Base::kSubtileColumns;
      const int j = index % Base::kSubtileColumns;
      const auto column = opaque(here.column(subtile.column_block, j));
      auto& state = this->states[subtile.row_block * Base::kSubtileRows + i];
      state =
          column == picked[i] && here.has_column(column) ? Sum::combine(state, this->values[i][j]) : state;
    }
  }
};

/// Folds rows and columns.
template <class Spec, class Reducer, class Partials>
struct TileReduction : RowFold<Spec, Reducer> {
  using Fold = RowFold<Spec, Reducer>;
  using Writer = PartialWriter<Spec, Partials>;

  FUSEMM_INLINE void finish(typename PortBase<Spec>::Here here) {
    auto state = Reducer::identity();
#pragma unroll
    for (int i = 0; i < Fold::kRows; ++i) {
      const bool inside = here.has_row(here.row(i / Fold::kSubtileRows, i % Fold::kSubtileRows));
      state = Reducer::combine(state, inside ? this->states[i] : Reducer::identity());
    }
    state = across_lanes<Reducer>(state, 1, tile::kWarpSize);
    if (lane_index() == 0) Writer::write(here, Writer::row_slot(here), here.column_slot(), state);
  }
};

/// Folds rows.
template <class Spec, class Reducer, class Partials>
struct ColumnReduction : SinkPort<Spec, typename Reducer::Input> {
  using Base = PortBase<Spec>;
  using Writer = PartialWriter<Spec, Partials>;
  static constexpr tile::FragmentMap kMap = Spec::kShape.map;
  /// After fold_lanes(), this many of the lanes down a column hold different columns, kKept each.
  static constexpr int kSplitLanes =
      tile::smaller(kMap.rows.lanes, Base::kSubtileColumns & -Base::kSubtileColumns);
  static constexpr int kKept = Base::kSubtileColumns / kSplitLanes;
  /// The fence before each TMA request would wait for a store, so stores are put off where registers allow.
  static constexpr bool kDefers =
      Spec::kShape.unrolled && Spec::kShape.load_stages + Spec::kShape.store_stages > 0;

  typename Reducer::State states[Base::kSubtileColumns];
  typename Reducer::State folded[kDefers ? kMap.columns.blocks : 1][kKept];

  FUSEMM_INLINE void write(typename Base::Here here, Subtile subtile, u32) {
#pragma unroll
    for (int j = 0; j < Base::kSubtileColumns; ++j) {
      typename Reducer::Input column[Base::kSubtileRows];
#pragma unroll
      for (int i = 0; i < Base::kSubtileRows; ++i) {
        const bool inside = !Spec::kShape.ragged_rows || here.has_row(here.row(subtile.row_block, i));
        column[i] = inside ? this->values[i][j] : Reducer::padding();
      }
      states[j] = subtile.row_block == 0 ? Reducer::fold(column) : Reducer::fold(states[j], column);
    }
    if (subtile.row_block < Base::kRowBlocks - 1) return;
    fold_lanes<Base::kSubtileColumns, kMap.columns.lanes>();
#pragma unroll
    for (int j = 0; j < kKept; ++j) folded[kDefers ? subtile.column_block : 0][j] = states[j];
    if constexpr (!kDefers) store(here, subtile.column_block);
  }

  FUSEMM_INLINE void finish(typename Base::Here here) {
#pragma unroll
    for (int block = 0; block < (kDefers ? kMap.columns.blocks : 0); ++block) store(here, block);
  }

 private:
  /// Two lanes that hold the same kCount columns each keep half and trade the other half, so that every
  /// shuffle does the work of two.
  template <int kCount, int kMask>
  FUSEMM_INLINE void fold_lanes() {
    if constexpr (kMask < tile::kWarpSize) {
      constexpr int kRemaining = kCount > kKept ? kCount / 2 : kCount;
      const bool upper = (lane_index() & kMask) != 0;
#pragma unroll
      for (int j = 0; j < kRemaining; ++j) {
        const auto low = states[j];
        const auto high = states[kCount - kRemaining + j];
        states[j] = Reducer::combine(upper ? high : low, exchange(upper ? low : high, kMask));
      }
      fold_lanes<kRemaining, 2 * kMask>();
    }
  }

  FUSEMM_INLINE void store(typename Base::Here here, int block) const {
    int first = 0;
#pragma unroll
    for (int bit = 1; bit < kSplitLanes; bit *= 2)
      first += (here.coord.row.lane & bit) != 0 ? Base::kSubtileColumns / 2 / bit : 0;
#pragma unroll
    for (int j = 0; j < kKept; ++j) {
      const auto column = here.column(block, first + j);
      if (here.coord.row.lane < kSplitLanes && here.has_column(column)) {
        Writer::write(here, Writer::row_slot(here), column, folded[kDefers ? block : 0][j]);
      }
    }
  }
};

}  // namespace fusemm::device
