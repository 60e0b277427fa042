// Ports whose tensor has a lookup. They reach global memory as the direct ports do.
#pragma once

#include "gpu/device/direct_ports.cuh"
#include "gpu/device/lookup.cuh"
#include "gpu/device/math.cuh"

namespace fusemm::device {

/// A thread's entries of an index. One that is the same all along a row is loaded once for the tile.
template <class Spec, tile::LookupRef kLookup>
struct IndexEntries {
  using Base = PortBase<Spec>;
  using Index = typename Spec::Index;
  using Own = IndexReader<Spec, kLookup>;
  static constexpr int kRows = kLookup.by_column() ? 1 : Base::kSubtileRows * Base::kRowBlocks;

  Either<sizeof(Index) == 8, i64, typename Own::Entry> by_row[kRows];

  FUSEMM_INLINE void warm(typename Base::Here here) const {
    if (here.has_row(here.row(0, 0)) && here.has_column(here.column(0, 0)))
      prefetch_line(Own::entry(here.params, here.batch, here.row(0, 0), here.column(0, 0)));
  }

  FUSEMM_INLINE void load(typename Base::Here here) {
    if constexpr (!kLookup.by_column()) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Index row = here.row(i / Base::kSubtileRows, i % Base::kSubtileRows);
        by_row[i] = here.has_row(row) ? *Own::entry(here.params, here.batch, row, 0) : 0;
      }
    }
  }

  /// Wraps the entries and checks their range. It runs once, after the main loop, since each check is a
  /// branch.
  FUSEMM_INLINE void check(typename Base::Here here) {
    if constexpr (!kLookup.by_column()) {
#pragma unroll
      for (auto& entry : by_row) entry = Own::place(here.params, entry);
    }
  }

  /// The checked index for row `i` of a subtile. 0 for an element that is out of bounds.
  FUSEMM_INLINE Index place(typename Base::Here here, Subtile subtile, int i, Index column,
                            bool is_inside) const {
    if constexpr (!kLookup.by_column()) return by_row[subtile.row_block * Base::kSubtileRows + i];
    return Own::place(
        here.params,
        is_inside ? *Own::entry(here.params, here.batch, here.row(subtile.row_block, i), column) : 0);
  }
};

template <class Spec, class Source, tile::LookupRef kLookup>
struct GatheredLoad
    : DirectLoad<Spec, Source, true, (Source::kRef.columns.count > 0 || kLookup.by_column())> {
  using Here = typename PortBase<Spec>::Here;

  IndexEntries<Spec, kLookup> entries;

  FUSEMM_INLINE void warm(Here here) const { entries.warm(here); }
  FUSEMM_INLINE void begin(Here here) { entries.load(here); }
  FUSEMM_INLINE void start(Here here) { entries.check(here); }

  FUSEMM_INLINE void fetch(Here here, Subtile subtile) {
    this->fetch_moved(here, subtile, [&](int i, auto column, bool is_inside) {
      return IndexReader<Spec, kLookup>::offset(here.params,
                                                entries.place(here, subtile, i, column, is_inside));
    });
  }
};

/// A scatter-add as a gather: each element adds, in order, the sources that its list names. loops/invert
/// makes the lists.
template <class Spec, class Source, tile::LookupRef kLookup>
struct SummedLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  using T = typename Source::Element;
  using List = IndexReader<Spec, kLookup>;
  static constexpr int kVector = Source::kRef.vector;

  Register<T> sums[Base::kSubtileRows][Base::kSubtileColumns];

  FUSEMM_INLINE void read(typename Base::Here here, Subtile subtile, u32) {
#pragma unroll
    for (int i = 0; i < Base::kSubtileRows; ++i) {
      const auto row = here.row(subtile.row_block, i);
#pragma unroll
      for (int j = 0; j < Base::kSubtileColumns; ++j) sums[i][j] = static_cast<Register<T>>(-0.0);
#pragma unroll
      for (int j = 0; j < Base::kSubtileColumns; j += kTogether * kVector)
        add_members(here, subtile, row, j, sums[i]);
    }
  }

  FUSEMM_INLINE Register<T> get(typename Base::Here, ElementCoord at) const {
    return sums[at.row][at.column];
  }

 private:
  /// The vectors that share a list.
  static constexpr int kTogether = kLookup.by_column() ? 1 : Base::kSubtileColumns / kVector;
  /// The members whose loads are in flight together.
  static constexpr int kGroup = tile::larger(4 / kTogether, 1);

  static FUSEMM_INLINE void add_members(typename Base::Here here, Subtile subtile, typename Spec::Index row,
                                        int first, Register<T>* totals) {
    const auto column = [&](int v) { return here.column(subtile.column_block, first + v * kVector); };
    if (!here.has_row(row) || !here.has_column(column(0))) return;
    const i32* const bounds = List::entry(here.params, here.batch, row, column(0));
    const i32* const members = global_at<i32>(here.params, List::ref().members_slot());
#pragma unroll 1
    for (int at = bounds[0], end = bounds[1]; at < end; at += kGroup) {
      Words<Vector<T, kVector>> terms[kGroup][kTogether];
#pragma unroll
      for (int index = 0; index < kGroup * kTogether; ++index) {
        const int member = members[tile::smaller(at + index / kTogether, end - 1)];
        const T* const address = Source::base(here.params) + List::offset(here.params, member) +
                                 Source::offset(here.params, here.batch, row, column(index % kTogether));
        terms[index / kTogether][index % kTogether] = here.has_column(column(index % kTogether))
                                                          ? load_words<Vector<T, kVector>>(address)
                                                          : Words<Vector<T, kVector>>{};
      }
#pragma unroll
      for (int index = 0; index < kGroup * kTogether * kVector; ++index) {
        const int term = index / (kTogether * kVector);
        const int j = index % (kTogether * kVector);
        if (at + term < end)
          totals[first + j] =
              op::add(totals[first + j], element_of<T>(terms[term][j / kVector], j % kVector));
      }
    }
  }
};

template <class Spec, class Target, class Value, tile::LookupRef kLookup>
struct ScatteredStore : DirectStore<Spec, Target, Value> {
  using Here = typename PortBase<Spec>::Here;

  IndexEntries<Spec, kLookup> entries;

  FUSEMM_INLINE void warm(Here here) const { entries.warm(here); }
  FUSEMM_INLINE void begin(Here here) { entries.load(here); }
  FUSEMM_INLINE void start(Here here) { entries.check(here); }

  FUSEMM_INLINE void write(Here here, Subtile subtile, u32) {
    this->write_moved(here, subtile, [&](int i, auto column, bool& is_inside) {
      const auto place = entries.place(here, subtile, i, column, is_inside);
      is_inside &= place >= 0;
      return IndexReader<Spec, kLookup>::offset(here.params, place);
    });
  }
};

}  // namespace fusemm::device
