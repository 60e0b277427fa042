// Ports of the kernels with TMA that pass through shared memory. Each warp has buffers of its own, so no warp
// waits for another. `kOffset` is where the port's buffers start.
#pragma once

#include "gpu/device/hopper.cuh"
#include "gpu/device/port.cuh"

namespace fusemm::device {

/// A side input that is the same all down a column. The warp loads it during the main loop, and lays it out
/// so that a thread's values of a subtile are neighbours.
template <class Spec, class Source, int kOffset>
struct ColumnLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  using T = typename Source::Element;
  using Value = Register<T>;
  using Values = Vector<Value, Base::kSubtileColumns>;
  static constexpr tile::AxisMap kColumns = Spec::kShape.map.columns;
  static constexpr int kRounds = (kColumns.extent() + tile::kWarpSize - 1) / tile::kWarpSize;

  T loaded[kRounds];
  Values values;

  FUSEMM_INLINE void begin(typename Base::Here here) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32 index = round * tile::kWarpSize + lane_index();
      const u32 owner = index / Base::kSubtileColumns;
      const int column = here.columns.first + kColumns.span_start(0, owner / kColumns.lanes) +
                         kColumns.within_span(owner % kColumns.lanes, index % Base::kSubtileColumns);
      const i64 offset = Source::offset(here.params, here.batch, 0, column);
      loaded[round] = here.has_column(column) ? Source::base(here.params)[offset] : T{};
    }
  }

  FUSEMM_INLINE void start(typename Base::Here here) {
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      shared_at<Value>(buffer(here) + (round * tile::kWarpSize + lane_index()) * sizeof(Value)) =
          widen(loaded[round]);
    }
    __syncwarp();
  }

  FUSEMM_INLINE void read(typename Base::Here here, Subtile subtile, u32) {
    if (subtile.row_block > 0) return;
    const int owner = subtile.column_block * kColumns.lanes + here.coord.column.lane;
    values = shared_at<Values>(buffer(here) + owner * sizeof(Values));
  }

  FUSEMM_INLINE Value get(typename Base::Here, ElementCoord at) const { return values.at[at.column]; }

 private:
  static FUSEMM_INLINE u32 buffer(typename Base::Here here) {
    return kOffset + here.warp * kRounds * tile::kWarpSize * sizeof(Value);
  }
};

/// A ring of kStages subtile buffers for each warp.
template <class Spec, class Tensor, int kOffset, int kStages>
struct SubtileBuffers {
  using Here = const ThreadContext<Spec>&;
  using T = typename Tensor::Element;
  static constexpr tile::FragmentMap kMap = Spec::kShape.map;
  static constexpr tile::SubtileBuffer kBuffer{kMap.rows.span(), kMap.columns.span(), sizeof(T),
                                               Tensor::kRef.transposed()};
  /// Each instruction that moves matrices covers this many columns.
  static constexpr int kMatrixColumns = 16;

  static FUSEMM_INLINE u32 start(Here here, u32 slot) {
    return kOffset + (here.warp * kStages + slot) * kBuffer.bytes();
  }

  static FUSEMM_INLINE u32 element(Here here, u32 slot, int i, int j) {
    return start(here, slot) + kBuffer.offset(kMap.rows.within_span(here.coord.row.lane, i),
                                              kMap.columns.within_span(here.coord.column.lane, j));
  }

  static FUSEMM_INLINE u32 matrices(Here here, u32 slot, int group) {
    const MatrixRow at = matrix_row<kBuffer.transposed>();
    return shared_base() + start(here, slot) + kBuffer.offset(at.row, at.column + group * kMatrixColumns);
  }

  static FUSEMM_INLINE const tile::TensorMap& map(Here here) { return here.params.maps[Tensor::kRef.slot]; }

  static FUSEMM_INLINE tile::TmaCoordinates corner(Here here, Subtile subtile) {
    return Tensor::coordinates(here.params, here.batch, here.subtile_row(subtile.row_block),
                               here.subtile_column(subtile.column_block),
                               kBuffer.transposed ? here.columns.end : here.rows.end);
  }
};

template <class Spec, class Source, int kOffset>
struct StagedLoad : PortBase<Spec> {
  using Base = PortBase<Spec>;
  using T = typename Source::Element;
  using Buffers = SubtileBuffers<Spec, Source, kOffset, Spec::kShape.load_stages>;
  using Pair = Vector<T, 2>;
  static constexpr bool kIsStagedLoad = true;
  static constexpr int kRank = Source::kRef.tma_rank;
  static constexpr int kPairs = Base::kSubtileColumns / 2;

  Words<Pair> pairs[Base::kSubtileRows][kPairs];

  FUSEMM_INLINE void prefetch(typename Base::Here here, Subtile subtile) {
    tma::prefetch<kRank>(Buffers::map(here), Buffers::corner(here, subtile), tma::cache_policy(false));
  }

  FUSEMM_INLINE void request(typename Base::Here here, Subtile subtile, u32 slot, u32 barrier) {
    // Neighbouring subtiles share a cache line, so only the last of them may ask for evict-first.
    const bool ends_line = !Buffers::kBuffer.transposed &&
                           (subtile.column_block + 1) * Buffers::kBuffer.line_bytes() % tile::kLineBytes == 0;
    tma::load<kRank>(Buffers::map(here), Buffers::corner(here, subtile),
                     shared_base() + Buffers::start(here, slot), Barrier{barrier},
                     tma::cache_policy(Source::kRef.used_once && ends_line));
  }

  FUSEMM_INLINE void read(typename Base::Here here, Subtile, u32 slot) {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int group = 0; group < kPairs / 2; ++group) {
        u32 words[4];
        load_matrices<Source::kRef.transposed()>(words, Buffers::matrices(here, slot, group));
#pragma unroll
        for (int word = 0; word < 4; ++word) pairs[word % 2][2 * group + word / 2].at[0] = words[word];
      }
    } else {
#pragma unroll
      for (int index = 0; index < Base::kSubtileRows * kPairs; ++index) {
        const int i = index / kPairs;
        const int pair = index % kPairs;
        pairs[i][pair] = load_words<Pair>(shared_memory + Buffers::element(here, slot, i, 2 * pair));
      }
    }
  }

  FUSEMM_INLINE Register<T> get(typename Base::Here, ElementCoord at) const {
    return element_of<T>(pairs[at.row][at.column / 2], at.column % 2);
  }
};

/// Writes the program's values into a subtile buffer.
template <class Spec, class Target, class Value, int kOffset, int kStages>
struct BufferedSink : SinkPort<Spec, Value> {
  using Base = PortBase<Spec>;
  using T = typename Target::Element;
  using Buffers = SubtileBuffers<Spec, Target, kOffset, kStages>;

  FUSEMM_INLINE void write(typename Base::Here here, Subtile, u32 slot) {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int group = 0; group < Base::kSubtileColumns / 4; ++group) {
        u32 words[4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          words[word] = bit_cast<u32>(narrow_vector<T, 2>(&this->values[word % 2][4 * group + word / 2 * 2]));
        }
        store_matrices<Target::kRef.transposed()>(Buffers::matrices(here, slot, group), words);
      }
    } else {
      constexpr int kVector = Target::kRef.transposed() ? 1 : 2;
#pragma unroll
      for (int i = 0; i < Base::kSubtileRows; ++i) {
#pragma unroll
        for (int j = 0; j < Base::kSubtileColumns; j += kVector) {
          store_words(shared_memory + Buffers::element(here, slot, i, j),
                      narrow_vector<T, kVector>(&this->values[i][j]));
        }
      }
    }
  }
};

template <class Spec, class Target, class Value, int kOffset>
struct StagedStore : BufferedSink<Spec, Target, Value, kOffset, Spec::kShape.store_stages> {
  using Buffers = SubtileBuffers<Spec, Target, kOffset, Spec::kShape.store_stages>;

  FUSEMM_INLINE void send(typename PortBase<Spec>::Here here, Subtile subtile, u32 slot) {
    tma::store<Target::kRef.tma_rank>(Buffers::map(here), Buffers::corner(here, subtile),
                                      shared_base() + Buffers::start(here, slot),
                                      tma::cache_policy(Target::kRef.used_once));
  }
};

/// For an output whose rows are too poorly aligned for TMA. The L2 cache pays for each request, so the warp
/// keeps the last two subtiles of its rows in shared memory, and stores each row in aligned windows of a
/// subtile's width.
template <class Spec, class Target, class Value, int kOffset>
struct CoalescedStore : BufferedSink<Spec, Target, Value, kOffset, 2 * PortBase<Spec>::kRowBlocks> {
  using Base = BufferedSink<Spec, Target, Value, kOffset, 2 * PortBase<Spec>::kRowBlocks>;
  using Here = typename PortBase<Spec>::Here;

  FUSEMM_INLINE void write(Here here, Subtile subtile, u32) {
    if (subtile.column_block > last_block(here)) return;
    __syncwarp();
    // With a known slot, the compiler would keep each buffer's addresses between subtiles, and spill them.
    Base::write(here, subtile, opaque(2 * subtile.row_block + subtile.column_block % 2));
    __syncwarp();
    if (subtile.column_block == 0) {
      store_windows<Edge::left>(here, subtile);
    } else if (subtile.column_block < last_block(here)) {
      store_windows<Edge::none>(here, subtile);
    }
  }

  /// Stores the windows at the tile's right edge. One rolled loop for them all keeps the kernel quick to
  /// compile.
  FUSEMM_INLINE void finish(Here here) {
    const int ends = bytes_in_tile(here) > last_block(here) * kWindowBytes ? 2 : 1;
#pragma unroll 1
    for (int index = 0; index < ends * kMap.rows.blocks; ++index) {
      store_windows<Edge::right>(here,
                                 {index % kMap.rows.blocks, last_block(here) + index / kMap.rows.blocks});
    }
  }

 private:
  using T = typename Target::Element;
  using Buffers = typename Base::Buffers;
  static constexpr tile::FragmentMap kMap = Spec::kShape.map;
  static constexpr u32 kElementBytes = sizeof(T);
  static constexpr u32 kChunkBytes = sizeof(Chunk);
  static constexpr u32 kWindowBytes = Buffers::kBuffer.line_bytes();
  static constexpr u32 kLanesInARow = kWindowBytes / kChunkBytes;

  enum class Edge { none, left, right };

  /// The tile's part of row `i` of a subtile. Its bytes are counted from the tile's left edge.
  struct Line {
    u64 address;
    u32 buffers;
    u32 swizzled_start;
    bool exists;

    FUSEMM_INLINE Line(Here here, Subtile subtile, u32 i) {
      const int row = here.subtile_row(subtile.row_block) + i;
      address = reinterpret_cast<u64>(Target::base(here.params) +
                                      Target::offset(here.params, here.batch, row, here.columns.first));
      buffers = Buffers::start(here, 2 * subtile.row_block);
      swizzled_start = Buffers::kBuffer.offset(i % kMap.rows.span(), 0);
      exists = i < kMap.rows.span() && here.has_row(row);
    }

    template <class Unit>
    FUSEMM_INLINE Unit buffered(u32 byte) const {
      const u32 buffer = (byte & kWindowBytes) * kMap.rows.span();
      return shared_at<Unit>(buffers + (buffer | (swizzled_start ^ (byte & (kWindowBytes - sizeof(Unit))))));
    }
  };

  static FUSEMM_INLINE u32 bytes_in_tile(Here here) {
    return kElementBytes * tile::smaller<int>(here.columns.end - here.columns.first, kMap.columns.extent());
  }

  /// The first block after block 0 whose window may reach past the tile's columns.
  static FUSEMM_INLINE int last_block(Here here) {
    return tile::larger<u32>(bytes_in_tile(here) / kWindowBytes, 1);
  }

  /// Neighbouring lanes store neighbouring chunks.
  template <Edge kEdge>
  static FUSEMM_INLINE void store_windows(Here here, Subtile subtile) {
    const u32 lane = lane_index();
    const u32 aligned = subtile.column_block * kWindowBytes + lane % kLanesInARow * kChunkBytes;
#pragma unroll 2
    for (u32 round = 0; round < kMap.rows.span(); round += tile::kWarpSize / kLanesInARow) {
      const Line line(here, subtile, round + lane / kLanesInARow);
      const u32 lead = line.address % kWindowBytes;
      const u32 byte = aligned - lead;
      const Chunk chunk = realigned(line.template buffered<Chunk>(byte),
                                    line.template buffered<Chunk>(byte + kChunkBytes), byte % kChunkBytes);
      const bool is_inside =
          kEdge == Edge::none || (aligned >= lead && byte + kChunkBytes <= bytes_in_tile(here));
      store_if(line.exists && is_inside, line.address - lead + aligned, chunk);
      if constexpr (kEdge != Edge::none) store_cut_chunk<kEdge>(here, line);
    }
  }

  /// Stores the tile's elements of the chunk that its edge cuts.
  template <Edge kEdge>
  static FUSEMM_INLINE void store_cut_chunk(Here here, const Line& line) {
    const u32 bytes = bytes_in_tile(here);
    const u32 cut = (kEdge == Edge::left ? -line.address : line.address + bytes) % kChunkBytes;
    const u32 inside = line.exists ? tile::smaller(cut, bytes) : 0;
#pragma unroll 2
    for (u32 round = 0; round < kChunkBytes; round += kLanesInARow * kElementBytes) {
      const u32 own = round + lane_index() % kLanesInARow * kElementBytes;
      const u32 byte = kEdge == Edge::left ? own : bytes - inside + own;
      store_if(own < inside, line.address + byte, line.template buffered<Words<T>>(byte));
    }
  }
};

}  // namespace fusemm::device
