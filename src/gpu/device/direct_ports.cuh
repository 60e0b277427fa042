// Ports that reach global memory with plain loads and stores: any type, layout and main loop.
#pragma once

#include "gpu/device/port.cuh"

namespace fusemm::device {

template <class Spec, class Source, bool kByRow = (Source::kRef.rows.count > 0), bool kByColumn = true>
struct DirectLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  using T = typename Source::Element;
  static constexpr int kVector = Source::kRef.vector;
  static constexpr int kRows = kByRow ? Base::kSubtileRows : 1;
  static constexpr int kVectors = kByColumn ? Base::kSubtileColumns / kVector : 1;
  using Packed = Words<Vector<T, kVector>>;

  Packed fetched[kRows][kVectors];
  Packed current[kRows][kVectors];

  FUSEMM_INLINE void fetch(typename Base::Here here, Subtile subtile) {
    fetch_moved(here, subtile, [](int, auto, bool) { return 0; });
  }

  /// moved(row of the subtile, column, whether that is inside) is added to each offset.
  template <class Moved>
  FUSEMM_INLINE void fetch_moved(typename Base::Here here, Subtile subtile, Moved moved) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto row = here.row(subtile.row_block, i);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const auto column = here.column(subtile.column_block, v * kVector);
        const T* address = Source::base(here.params) + Source::offset(here.params, here.batch, row, column);
        const bool inside = (!kByRow || here.has_row(row)) && here.has_column(column);
        address += moved(i, column, inside);
        fetched[i][v] = inside ? load_words<Vector<T, kVector>>(address) : Packed{};
      }
    }
  }

  FUSEMM_INLINE void warm(typename Base::Here here) const {
    const auto row = here.row(0, 0);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto column = here.column(0, v * kVector);
      if (here.has_row(row) && here.has_column(column))
        prefetch_line(Source::base(here.params) + Source::offset(here.params, here.batch, row, column));
    }
  }

  FUSEMM_INLINE void read(typename Base::Here, Subtile, u32) {
#pragma unroll
    for (int index = 0; index < kRows * kVectors; ++index) {
      current[index / kVectors][index % kVectors] = fetched[index / kVectors][index % kVectors];
    }
  }

  FUSEMM_INLINE Register<T> get(typename Base::Here, ElementCoord at) const {
    return element_of<T>(current[at.row % kRows][at.column / kVector % kVectors], at.column % kVector);
  }
};

/// Loads 16 bytes of a row from any address, as the two aligned chunks that hold them. Where those would
/// reach outside the row, it loads the elements one by one.
template <class Spec, class Source>
struct RealignedLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  using T = typename Source::Element;
  static constexpr int kVector = sizeof(Chunk) / sizeof(T);
  static constexpr int kVectors = Base::kSubtileColumns / kVector;
  static_assert(Base::kSubtileRows == 1 && sizeof(T) <= 2);

  /// Nothing is combined before read(), or a warp would wait for one kind of load before it issued the other.
  struct Fetched {
    bool has_chunks;
    u32 skipped_bytes;
    u32 words[kVector];  ///< Two chunks, or an element each.

    FUSEMM_INLINE Chunk chunk(int first) const {
      return {words[first], words[first + 1], words[first + 2], words[first + 3]};
    }
  };
  Fetched fetched[kVectors];
  Chunk current[kVectors];

  FUSEMM_INLINE void fetch(typename Base::Here here, Subtile subtile) {
    const auto row = here.row(subtile.row_block, 0);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto column = here.column(subtile.column_block, v * kVector);
      const T* address = Source::base(here.params) + Source::offset(here.params, here.batch, row, column);
      Fetched& own = fetched[v] = {};
      own.skipped_bytes = reinterpret_cast<u64>(address) % sizeof(Chunk);
      const int skipped = own.skipped_bytes / sizeof(T);
      own.has_chunks =
          here.has_row(row) && column >= skipped && here.has_column(column - skipped + 2 * kVector - 1);
      if (own.has_chunks) {
        const auto chunks = load_words<Vector<Chunk, 2>>(address - skipped);
#pragma unroll
        for (int word = 0; word < 8; ++word) own.words[word] = chunks.at[word];
      } else if (here.has_row(row)) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) own.words[j] = here.has_column(column + j) ? address[j] : 0;
      }
    }
  }

  FUSEMM_INLINE void read(typename Base::Here, Subtile, u32) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Fetched& own = fetched[v];
      Vector<T, kVector> elements;
#pragma unroll
      for (int j = 0; j < kVector; ++j) elements.at[j] = static_cast<T>(own.words[j]);
      current[v] = own.has_chunks ? realigned(own.chunk(0), own.chunk(4), own.skipped_bytes)
                                  : bit_cast<Chunk>(elements);
    }
  }

  FUSEMM_INLINE Register<T> get(typename Base::Here, ElementCoord at) const {
    return element_of<T>(current[at.column / kVector], at.column % kVector);
  }
};

/// A side input that is the same all along a row. It is loaded once for the tile.
template <class Spec, class Source>
struct RowLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  using T = typename Source::Element;
  static constexpr int kRows = Source::kRef.rows.count > 0 ? Base::kSubtileRows* Base::kRowBlocks : 1;

  /// A register each: packing two into one would make the thread wait for their loads.
  Either<(sizeof(T) < 4), u32, Words<T>> values[kRows];

  FUSEMM_INLINE void warm(typename Base::Here here) const {
    each_row(here, [](int, const T* address) { prefetch_line(address); });
  }

  FUSEMM_INLINE void begin(typename Base::Here here) {
#pragma unroll
    for (auto& value : values) value = {};
    each_row(here, [&](int i, const T* address) { values[i] = load_words<T>(address); });
  }

  FUSEMM_INLINE Register<T> get(typename Base::Here, ElementCoord at) const {
    return widen(bit_cast<T>(
        static_cast<Words<T>>(values[(at.subtile.row_block * Base::kSubtileRows + at.row) % kRows])));
  }

 private:
  template <class Visit>
  static FUSEMM_INLINE void each_row(typename Base::Here here, Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto row = here.row(i / Base::kSubtileRows, i % Base::kSubtileRows);
      const i64 offset = Source::offset(here.params, here.batch, row, decltype(row){});
      if (Source::kRef.rows.count == 0 || here.has_row(row)) visit(i, Source::base(here.params) + offset);
    }
  }
};

/// The port of `arange`: its value is the offset that an index map gives. Its word holds the offset of
/// element 0.
template <class Spec, class Source>
struct Indices : PortBase<Spec> {
  FUSEMM_INLINE i64 get(typename PortBase<Spec>::Here here, ElementCoord at) const {
    return static_cast<i64>(here.params.words[Source::kRef.slot]) +
           Source::offset(here.params, here.batch, here.row(at.subtile.row_block, at.row),
                          here.column(at.subtile.column_block, at.column));
  }
};

template <class Spec, class Target, class Value>
struct DirectStore : SinkPort<Spec, Value> {
  using Base = PortBase<Spec>;
  using T = typename Target::Element;
  static constexpr int kVector = Target::kRef.vector;

  FUSEMM_INLINE void write(typename Base::Here here, Subtile subtile, u32) {
    write_moved(here, subtile, [](int, auto, bool&) { return 0; });
  }

  /// As DirectLoad::fetch_moved, but moved() may also leave the element out.
  template <class Moved>
  FUSEMM_INLINE void write_moved(typename Base::Here here, Subtile subtile, Moved moved) {
#pragma unroll
    for (int i = 0; i < Base::kSubtileRows; ++i) {
      const auto row = here.row(subtile.row_block, i);
#pragma unroll
      for (int j = 0; j < Base::kSubtileColumns; j += kVector) {
        const auto column =
            kTrades ? here.subtile_column(subtile.column_block) + 4 * j + kVector * here.coord.column.lane
                    : here.column(subtile.column_block, j);
        const auto packed = narrow_vector<T, kVector>(&this->values[i][j]);
        bool inside = here.has_row(row) && here.has_column(column);
        T* const address = Target::base(here.params) + Target::offset(here.params, here.batch, row, column) +
                           moved(i, column, inside);
        if constexpr (kTrades) {
          store_if(inside, reinterpret_cast<u64>(address), traded(bit_cast<Chunk>(packed)));
        } else if constexpr (kAvoidsBranches) {
          store_if(inside, reinterpret_cast<u64>(address), bit_cast<Words<decltype(packed)>>(packed));
        } else if (inside) {
          store_words(address, packed);
        }
      }
    }
  }

 private:
  /// A lane holds two neighbours in every eight columns, so a row's store would fill only half a sector. The
  /// lanes therefore trade elements first.
  static constexpr bool kTrades = kVector > Spec::kShape.map.columns.vector;
  /// Predicated stores share their address arithmetic, which stores in branches each repeat. That costs
  /// registers, which a small kernel can spare, and shortens its tail.
  static constexpr bool kAvoidsBranches = Spec::kShape.prefetches && sizeof(T) * kVector <= 4;

  /// The four lanes of a row transpose their pairs, so that each has eight neighbours.
  static FUSEMM_INLINE Chunk traded(Chunk pairs) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int mask = index / 2 + 1;
      u32& low = pairs.at[index % 2 * (3 - mask)];
      u32& high = pairs.at[index % 2 * (3 - mask) + mask];
      const bool is_upper = (lane_index() & mask) != 0;
      const u32 received = exchange(is_upper ? low : high, mask);
      low = is_upper ? received : low;
      high = is_upper ? high : received;
    }
    return pairs;
  }
};

/// A value that is the same all along its row, which the tile spans.
template <class Spec, class Target, class Value>
struct RowStore : SinkPort<Spec, Value> {
  using Base = PortBase<Spec>;
  using T = typename Target::Element;

  FUSEMM_INLINE void write(typename Base::Here here, Subtile subtile, u32) {
    if (subtile.column_block > 0 || here.column(0, 0) > 0) return;
#pragma unroll
    for (int i = 0; i < Base::kSubtileRows; ++i) {
      const auto row = here.row(subtile.row_block, i);
      T* const address =
          Target::base(here.params) + Target::offset(here.params, here.batch, row, decltype(row){});
      if (here.has_row(row)) store_words(address, narrow<T>(this->values[i][0]));
    }
  }
};

/// For an output whose memory runs down the columns, where a thread has neighbouring rows.
template <class Spec, class Target, class Value>
struct TransposedStore : SinkPort<Spec, Value> {
  using Base = PortBase<Spec>;
  using T = typename Target::Element;
  static constexpr int kVector = Target::kRef.vector;

  FUSEMM_INLINE void write(typename Base::Here here, Subtile subtile, u32) {
#pragma unroll
    for (int i = 0; i < Base::kSubtileRows; i += kVector) {
      const auto row = here.row(subtile.row_block, i);
#pragma unroll
      for (int j = 0; j < Base::kSubtileColumns; ++j) {
        Value run[kVector];
#pragma unroll
        for (int v = 0; v < kVector; ++v) run[v] = this->values[i + v][j];
        const auto packed = narrow_vector<T, kVector>(run);
        const auto column = here.column(subtile.column_block, j);
        T* const address = Target::base(here.params) + Target::offset(here.params, here.batch, row, column);
        if (here.has_column(column) && here.has_row(row + kVector - 1)) store_words(address, packed);
        if constexpr (Spec::kShape.ragged_rows) {
          if (!here.has_column(column) || here.has_row(row + kVector - 1)) continue;
#pragma unroll
          for (int v = 0; v + 1 < kVector; ++v) {
            if (here.has_row(row + v)) store_words(address + v, packed.at[v]);
          }
        }
      }
    }
  }
};

}  // namespace fusemm::device
