// A port connects the generated program to one tensor, as a load or store node of an epilogue visitor tree
// does. The program reads and writes ports element by element, and the epilogue calls their hooks to move
// whole subtiles.
//
// `Spec` is the struct that the code generator writes for a kernel: its types, its shape and its operands.
#pragma once

#include "gpu/device/ptx.cuh"
#include "gpu/tile/loaders.hpp"
#include "gpu/tile/params.hpp"

namespace fusemm::device {

template <class Spec>
using Accumulators = typename Spec::Accumulator[Spec::kShape.thread_rows()][Spec::kShape.thread_columns()];

template <class T, class Params>
FUSEMM_INLINE T* global_at(const Params& params, int slot) {
  T* const address = reinterpret_cast<T*>(params.words[slot]);
  __builtin_assume(__isGlobal(address));
  return address;
}

template <class Spec>
using Item = tile::WorkItem<typename Spec::Index>;

/// A tensor's type and layout, as a type.
template <class T, tile::TensorRef kTensorRef>
struct Tensor {
  using Element = T;
  static constexpr tile::TensorRef kRef = kTensorRef;

  template <class Params>
  static FUSEMM_INLINE T* base(const Params& params, int panel = 0) {
    return global_at<T>(params, kRef.slot + panel);
  }

  template <class Params, class Index>
  static FUSEMM_INLINE i64 offset(const Params& params, int batch, Index row, Index column) {
    constexpr tile::TensorRef kLocal = kRef;
    return kLocal.offset(params.digits, batch, row, column);
  }

  template <class Params>
  static FUSEMM_INLINE tile::TmaCoordinates coordinates(const Params& params, int batch, int row, int column,
                                                        int end_line) {
    constexpr tile::TensorRef kLocal = kRef;
    return kLocal.coordinates(params.digits, batch, row, column, end_line);
  }
};

/// A run-time scalar, which the host has converted and put at the start of a word.
template <class T, class Params>
FUSEMM_INLINE T scalar(const Params& params, int slot) {
  return bit_cast<Vector<T, sizeof(u64) / sizeof(T)>>(params.words[slot]).at[0];
}

/// Where a thread is: among the warps, and in its work item.
template <class Spec>
struct ThreadContext {
  using Index = typename Spec::Index;
  static constexpr tile::AxisMap kRows = Spec::kShape.map.rows;
  static constexpr tile::AxisMap kColumns = Spec::kShape.map.columns;

  const typename Spec::Params& params;
  int warp;  ///< Among all the warps of the block that run epilogues.
  tile::ThreadCoord coord;
  int batch;
  tile::Span<Index> rows;
  tile::Span<Index> columns;
  bool may_be_ragged = true;  ///< False where the compiler knows that all of the tile's columns exist.

  /// Where the warp's subtiles start.
  FUSEMM_INLINE Index subtile_row(int block) const {
    return rows.first + kRows.span_start(coord.row.warp, block);
  }
  FUSEMM_INLINE Index subtile_column(int block) const {
    return columns.first + kColumns.span_start(coord.column.warp, block);
  }

  /// The thread's own rows and columns.
  FUSEMM_INLINE Index row(int block, int index) const {
    return subtile_row(block) + kRows.within_span(coord.row.lane, index);
  }
  FUSEMM_INLINE Index column(int block, int index) const {
    return subtile_column(block) + kColumns.within_span(coord.column.lane, index);
  }

  /// Which of a row's partial results is this warp's.
  FUSEMM_INLINE Index column_slot() const {
    return Index{sweep_slot().index} * kColumns.warps + coord.column.warp;
  }
  FUSEMM_INLINE tile::SweepSlot sweep_slot() const {
    constexpr tile::Shape kShape = Spec::kShape;
    return {kShape, params.grid.schedule, columns.tile};
  }

  FUSEMM_INLINE bool has_row(Index row) const { return row < rows.end; }
  FUSEMM_INLINE bool has_column(Index column) const { return column < columns.end; }
};

struct Subtile {
  int row_block;
  int column_block;
};

/// One of a thread's elements of a subtile.
struct ElementCoord {
  Subtile subtile;
  int row;
  int column;
};

/// The hooks, in the order of their calls. A port redefines those that it needs.
template <class Spec>
struct PortBase {
  using Here = const ThreadContext<Spec>&;
  static constexpr int kSubtileRows = Spec::kShape.map.rows.per_block();
  static constexpr int kSubtileColumns = Spec::kShape.map.columns.per_block();
  static constexpr int kRowBlocks = Spec::kShape.map.rows.blocks;
  static constexpr bool kIsStagedLoad = false;

  /// While the kernel before still runs: asks the L2 cache for what is needed first.
  FUSEMM_INLINE void warm(Here) const {}
  /// Before the main loop, which hides the latency of what starts here.
  FUSEMM_INLINE void begin(Here) {}
  /// At each step of a main loop with TMA.
  FUSEMM_INLINE void step(Here) {}
  /// Before the first subtile of each pass that uses the port.
  FUSEMM_INLINE void start(Here) {}
  /// Issues a subtile's loads from global memory.
  FUSEMM_INLINE void fetch(Here, Subtile) {}
  /// Makes a subtile's values ready for the program. `slot` picks among the port's buffers.
  FUSEMM_INLINE void read(Here, Subtile, u32 /*slot*/) {}
  /// Takes what the program gave for a subtile.
  FUSEMM_INLINE void write(Here, Subtile, u32 /*slot*/) {}
  /// After the last subtile of a pass.
  FUSEMM_INLINE void finish(Here) {}

  // One lane calls these for its warp, to set TMA going.
  FUSEMM_INLINE void prefetch(Here, Subtile) {}
  FUSEMM_INLINE void request(Here, Subtile, u32 /*slot*/, u32 /*barrier*/) {}
  FUSEMM_INLINE void send(Here, Subtile, u32 /*slot*/) {}
};

/// A port that the program writes to.
template <class Spec, class Value>
struct SinkPort : PortBase<Spec> {
  Value values[PortBase<Spec>::kSubtileRows][PortBase<Spec>::kSubtileColumns];

  FUSEMM_INLINE void put(ElementCoord at, Value value) { values[at.row][at.column] = value; }
};

}  // namespace fusemm::device
