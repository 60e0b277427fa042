// Ports of the wgmma kernel that pass through shared memory. Each warp has buffers of its own, so no warp
// waits for another. `kOffset` is where the port's buffers start.
#pragma once

#include "device/hopper.cuh"
#include "device/port.cuh"

namespace fusemm::device {

/// A side input that is the same all down a column. The warp loads it during the main loop, and lays it out
/// so that a thread's values of a piece are neighbours.
template <class Spec, class Source, int kOffset>
struct ColumnLoad : Port<Spec> {
  using Base = Port<Spec>;
  using T = typename Source::Element;
  using Value = Register<T>;
  using Values = Vector<Value, Base::kPieceColumns>;
  static constexpr tile::AxisMap kColumns = Spec::kShape.map.columns;
  static constexpr int kRounds = (kColumns.extent() + tile::kWarpSize - 1) / tile::kWarpSize;

  T loaded[kRounds];
  Values values;

  FUSEMM_INLINE void begin(typename Base::Here here) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32 index = round * tile::kWarpSize + lane_index();
      const u32 owner = index / Base::kPieceColumns;
      const int column = here.first_column() + kColumns.span_start(0, owner / kColumns.lanes) +
                         kColumns.within_span(owner % kColumns.lanes, index % Base::kPieceColumns);
      const i64 offset = Source::offset(here.params, here.tile.batch, 0, column);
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

  FUSEMM_INLINE void read(typename Base::Here here, Piece piece, u32) {
    if (piece.row_block > 0) return;
    const int owner = piece.column_block * kColumns.lanes + here.seat.column.lane;
    values = shared_at<Values>(buffer(here) + owner * sizeof(Values));
  }

  FUSEMM_INLINE Value get(typename Base::Here, Element at) const { return values.at[at.column]; }

 private:
  static FUSEMM_INLINE u32 buffer(typename Base::Here here) {
    return kOffset + here.warp * kRounds * tile::kWarpSize * sizeof(Value);
  }
};

/// A ring of kDepth piece buffers for each warp.
template <class Spec, class Tensor, int kOffset, int kDepth>
struct PieceBuffers {
  using Here = const Place<Spec>&;
  using T = typename Tensor::Element;
  static constexpr tile::FragmentMap kMap = Spec::kShape.map;
  static constexpr tile::PieceBuffer kBuffer{kMap.rows.span(), kMap.columns.span(), sizeof(T),
                                             Tensor::kRef.transposed()};
  /// Each instruction that moves matrices covers this many columns.
  static constexpr int kMatrixColumns = 16;

  static FUSEMM_INLINE u32 start(Here here, u32 slot) {
    return kOffset + (here.warp * kDepth + slot) * kBuffer.bytes();
  }

  static FUSEMM_INLINE u32 element(Here here, u32 slot, int i, int j) {
    return start(here, slot) + kBuffer.offset(kMap.rows.within_span(here.seat.row.lane, i),
                                              kMap.columns.within_span(here.seat.column.lane, j));
  }

  static FUSEMM_INLINE u32 matrices(Here here, u32 slot, int group) {
    const MatrixRow at = matrix_row<kBuffer.transposed>();
    return shared_base() + start(here, slot) + kBuffer.offset(at.row, at.column + group * kMatrixColumns);
  }

  static FUSEMM_INLINE const tile::TensorMap& map(Here here) { return here.params.maps[Tensor::kRef.slot]; }

  static FUSEMM_INLINE tile::TmaCoordinates corner(Here here, Piece piece) {
    return Tensor::coordinates(here.params, here.tile.batch, here.piece_row(piece.row_block),
                               here.piece_column(piece.column_block));
  }

  static FUSEMM_INLINE u64 policy() { return tma::cache_policy(Tensor::kRef.used_once); }
};

template <class Spec, class Source, int kOffset>
struct StagedLoad : Port<Spec> {
  using Base = Port<Spec>;
  using T = typename Source::Element;
  using Buffers = PieceBuffers<Spec, Source, kOffset, Spec::kShape.load_depth>;
  using Pair = Vector<T, 2>;
  static constexpr int kRank = Source::kRef.tma_rank;
  static constexpr int kPairs = Base::kPieceColumns / 2;

  Words<Pair> pairs[Base::kPieceRows][kPairs];

  FUSEMM_INLINE void prefetch(typename Base::Here here, Piece piece) {
    tma::prefetch<kRank>(Buffers::map(here), Buffers::corner(here, piece), tma::cache_policy(false));
  }

  FUSEMM_INLINE void request(typename Base::Here here, Piece piece, u32 slot, u32 barrier) {
    tma::load<kRank>(Buffers::map(here), Buffers::corner(here, piece),
                     shared_base() + Buffers::start(here, slot), Barrier{barrier}, Buffers::policy());
  }

  FUSEMM_INLINE void read(typename Base::Here here, Piece, u32 slot) {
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
      for (int index = 0; index < Base::kPieceRows * kPairs; ++index) {
        const int i = index / kPairs;
        const int pair = index % kPairs;
        pairs[i][pair] = load_words<Pair>(shared_memory + Buffers::element(here, slot, i, 2 * pair));
      }
    }
  }

  FUSEMM_INLINE Register<T> get(typename Base::Here, Element at) const {
    return element_of<T>(pairs[at.row][at.column / 2], at.column % 2);
  }
};

/// Writes the program's values into a piece buffer.
template <class Spec, class Target, class Value, int kOffset, int kDepth>
struct BufferedSink : Sink<Spec, Value> {
  using Base = Port<Spec>;
  using T = typename Target::Element;
  using Buffers = PieceBuffers<Spec, Target, kOffset, kDepth>;

  FUSEMM_INLINE void write(typename Base::Here here, Piece, u32 slot) {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int group = 0; group < Base::kPieceColumns / 4; ++group) {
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
      for (int i = 0; i < Base::kPieceRows; ++i) {
#pragma unroll
        for (int j = 0; j < Base::kPieceColumns; j += kVector) {
          store_words(shared_memory + Buffers::element(here, slot, i, j),
                      narrow_vector<T, kVector>(&this->values[i][j]));
        }
      }
    }
  }
};

template <class Spec, class Target, class Value, int kOffset>
struct StagedStore : BufferedSink<Spec, Target, Value, kOffset, Spec::kShape.store_depth> {
  using Buffers = PieceBuffers<Spec, Target, kOffset, Spec::kShape.store_depth>;

  FUSEMM_INLINE void send(typename Port<Spec>::Here here, Piece piece, u32 slot) {
    tma::store<Target::kRef.tma_rank>(Buffers::map(here), Buffers::corner(here, piece),
                                      shared_base() + Buffers::start(here, slot), Buffers::policy());
  }
};

/// For an output whose rows are too poorly aligned for TMA. The L2 cache pays for each request, so the warp
/// keeps the last two pieces of its rows in shared memory, and stores each row in aligned windows of a
/// piece's width.
template <class Spec, class Target, class Value, int kOffset>
struct CoalescedStore : BufferedSink<Spec, Target, Value, kOffset, 2 * Port<Spec>::kRowBlocks> {
  using Base = BufferedSink<Spec, Target, Value, kOffset, 2 * Port<Spec>::kRowBlocks>;
  using Here = typename Port<Spec>::Here;
  using T = typename Target::Element;
  static constexpr tile::FragmentMap kMap = Spec::kShape.map;
  static constexpr int kWidth = kMap.columns.span();
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kLanesInARow = kWidth / kVector;

  FUSEMM_INLINE void write(Here here, Piece piece, u32) {
    if (piece.column_block > last_block(here)) return;
    __syncwarp();
    Base::write(here, piece, 2 * piece.row_block + piece.column_block % 2);
    __syncwarp();
    if (piece.column_block == 0) {
      store_elements(here, piece);
    } else if (piece.column_block < last_block(here)) {
      store_chunks(here, piece);
    }
  }

  /// The windows at the tile's right end wait for this one loop, which keeps the kernel quick to compile.
  FUSEMM_INLINE void finish(Here here) {
    const int ends = columns_in_tile(here) > last_block(here) * kWidth ? 2 : 1;
#pragma unroll 1
    for (int index = 0; index < ends * kMap.rows.blocks; ++index) {
      store_elements(here, {index % kMap.rows.blocks, last_block(here) + index / kMap.rows.blocks});
    }
  }

 private:
  using Buffers = typename Base::Buffers;
  using Chunk = Vector<u32, 4>;

  /// Row `i` of a piece: where the tile's part of it starts in memory, and the first column to store now.
  struct Window {
    T* line;
    int first;
    bool exists;

    FUSEMM_INLINE Window(Here here, Piece piece, int i) {
      const int row = here.piece_row(piece.row_block) + i;
      line =
          Target::base(here.params) + Target::offset(here.params, here.tile.batch, row, here.first_column());
      first = piece.column_block * kWidth - reinterpret_cast<u64>(line) / sizeof(T) % kWidth;
      exists = i < kMap.rows.span() && here.has_row(row);
    }
  };

  static FUSEMM_INLINE u32 offset(Here here, int row_block, int i, u32 column) {
    return Buffers::start(here, 2 * row_block + column / kWidth % 2) +
           Buffers::kBuffer.offset(i % kMap.rows.span(), column % kWidth);
  }

  static FUSEMM_INLINE int columns_in_tile(Here here) {
    return tile::smaller<int>(here.params.grid.columns - here.first_column(), kMap.columns.extent());
  }

  /// The first block after block 0 whose window may reach past the tile's columns.
  static FUSEMM_INLINE int last_block(Here here) { return tile::larger(columns_in_tile(here) / kWidth, 1); }

  /// Neighbouring lanes store neighbouring bytes, 16 each.
  static FUSEMM_INLINE void store_chunks(Here here, Piece piece) {
#pragma unroll
    for (int round = 0; round < kMap.rows.span(); round += tile::kWarpSize / kLanesInARow) {
      const int i = round + lane_index() / kLanesInARow;
      const Window window(here, piece, i);
      const int column = window.first + lane_index() % kLanesInARow * kVector;
      const Chunk chunk = realigned(here, piece.row_block, i, column);
      if (window.exists) store_words(window.line + column, chunk);
    }
  }

  /// The same at the tile's ends, one element each.
  static FUSEMM_INLINE void store_elements(Here here, Piece piece) {
    const u32 columns = columns_in_tile(here);
#pragma unroll 4
    for (int round = 0; round < kMap.rows.span(); round += tile::kWarpSize / kWidth) {
      const int i = round + lane_index() / kWidth;
      const Window window(here, piece, i);
      const u32 column = window.first + lane_index() % kWidth;
      const T value = shared_at<T>(offset(here, piece.row_block, i, column));
      if (window.exists && column < columns) window.line[column] = value;
    }
  }

  /// 16 bytes of row `i` from any column on, out of the two aligned chunks that hold them.
  static FUSEMM_INLINE Chunk realigned(Here here, int row_block, int i, u32 column) {
    u32 words[8];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk chunk = shared_at<Chunk>(offset(here, row_block, i, (column / kVector + half) * kVector));
#pragma unroll
      for (int word = 0; word < 4; ++word) words[4 * half + word] = chunk.at[word];
    }
    const u32 bytes = column % kVector * sizeof(T);
#pragma unroll
    for (int word = 0; word < 6; ++word) words[word] = (bytes & 8) != 0 ? words[word + 2] : words[word];
#pragma unroll
    for (int word = 0; word < 5; ++word) words[word] = (bytes & 4) != 0 ? words[word + 1] : words[word];
    Chunk result;
#pragma unroll
    for (int word = 0; word < 4; ++word)
      result.at[word] = __funnelshift_r(words[word], words[word + 1], 8 * bytes);
    return result;
  }
};

}  // namespace fusemm::device
