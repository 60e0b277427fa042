// All that follows a main loop, for one warp: the fix-up of a K split, then the generated program over each
// piece. Every main loop calls begin() before a work item and end() after it.
#pragma once

#include "gpu/device/direct_ports.cuh"
#include "gpu/device/fix_up.cuh"

namespace fusemm::device {

/// The policy of a kernel whose ports use no TMA.
struct NoStaging {
  FUSEMM_INLINE void open(int) {}
  template <class Program, class Here>
  FUSEMM_INLINE void catch_up(Program&, Here&) {}
  FUSEMM_INLINE u32 wait_for_loads() { return 0; }
  FUSEMM_INLINE u32 wait_for_store_buffer() { return 0; }
  template <int kPhase, class Program, class Here>
  FUSEMM_INLINE void close_piece(Program&, Here&, int) {}
};

/// Pieces go down each block of columns first, so that a column's state is short-lived.
template <class Spec>
FUSEMM_INLINE Piece piece_at(u32 position) {
  constexpr u32 kRowBlocks = Spec::kShape.map.rows.blocks;
  return {static_cast<int>(position % kRowBlocks), static_cast<int>(position / kRowBlocks)};
}

template <class Spec, class Program, class Staging = NoStaging>
class Epilogue {
 public:
  /// `warp` counts the block's warps that run epilogues, and `rank` is the block's in its cluster.
  FUSEMM_INLINE Epilogue(const typename Spec::Params& params, int warp, int rank = 0, Staging staging = {})
      : here_{params, warp, kMap.seat(warp % kMap.warps(), lane_index()), {}},
        rank_(rank),
        staging_(staging) {}

  FUSEMM_INLINE const tile::Seat& seat() const { return here_.seat; }

  FUSEMM_INLINE void begin(const tile::WorkItem& item) {
    here_.tile = kShape.tile_of(item, rank_);
    if constexpr (kShape.split == tile::Split::separate)
      here_.tile.batch = item.batch * item.parts + item.part;
    program_.each_port([&](auto& port) { port.begin(here_); });
    if (!inside()) return;
    if (needs_fix_up(item)) {
      if constexpr (kFixesUp) fix_up(item).open_counter();
    } else {
      staging_.open(item.k_end - item.k_begin);
    }
  }

  /// A main loop with staged side inputs calls this at each step.
  FUSEMM_INLINE void step() { staging_.step(program_, here_); }

  FUSEMM_INLINE void end(const tile::WorkItem& item, Accumulators<Spec>& sums) {
    if (!inside()) return;
    if constexpr (kFixesUp) {
      if (needs_fix_up(item)) {
        if (!fix_up(item).gather(sums)) return;
        staging_.open(0);
      }
    }
    staging_.catch_up(program_, here_);
    run_phases<0>(sums);
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::FragmentMap kMap = kShape.map;
  static constexpr bool kFixesUp = kShape.split == tile::Split::fix_up;
  static constexpr int kPanels = kShape.left_panels * kShape.right_panels;
  static constexpr int kPieceRows = kMap.rows.per_block();
  static constexpr int kPieceColumns = kMap.columns.per_block();
  using PieceSums = Accumulator[kPieceRows][kPieceColumns][kPanels];

  /// A cluster may reach past the last tile.
  FUSEMM_INLINE bool inside() const {
    return kShape.cluster_size() == 1 ||
           (here_.has_row(here_.first_row()) && here_.has_column(here_.first_column()));
  }

  static FUSEMM_INLINE bool needs_fix_up(const tile::WorkItem& item) { return kFixesUp && item.parts > 1; }

  FUSEMM_INLINE auto fix_up(const tile::WorkItem& item) const {
    return FixUp<Spec>(here_.params, item, rank_, here_.warp % kMap.warps());
  }

  /// A phase ends where a reduction of whole rows must be complete before the program can go on.
  template <int kPhase>
  FUSEMM_INLINE void run_phases(const Accumulators<Spec>& sums) {
    each<kPhase>([&](auto& port) { port.start(here_); });
    if constexpr (kShape.look_ahead) each<kPhase>([&](auto& port) { port.fetch(here_, Piece{0, 0}); });
    if constexpr (kShape.unrolled && kCompilerVersion < 1208) {
      run_pieces_from<kPhase, 0>(sums);
    } else {
#pragma unroll(kShape.unrolled ? kMap.columns.blocks : 1)
      for (int column_block = 0; column_block < kMap.columns.blocks; ++column_block) {
#pragma unroll
        for (int row_block = 0; row_block < kMap.rows.blocks; ++row_block) {
          run_piece<kPhase>({row_block, column_block}, sums);
        }
      }
    }
    each<kPhase>([&](auto& port) { port.finish(here_); });
    if constexpr (kPhase + 1 < Program::kPhases) run_phases<kPhase + 1>(sums);
  }

  /// With a large loop, even one that it is told to unroll, NVRTC before 12.8 leaves the sums on the stack.
  template <int kPhase, int kPosition>
  FUSEMM_INLINE void run_pieces_from(const Accumulators<Spec>& sums) {
    run_piece<kPhase>(piece_at<Spec>(kPosition), sums);
    if constexpr (kPosition + 1 < kMap.pieces()) run_pieces_from<kPhase, kPosition + 1>(sums);
  }

  template <int kPhase>
  FUSEMM_INLINE void run_piece(Piece piece, const Accumulators<Spec>& sums) {
    const int position = piece.column_block * kMap.rows.blocks + piece.row_block;
    if constexpr (!kShape.look_ahead) each<kPhase>([&](auto& port) { port.fetch(here_, piece); });
    const u32 load_slot = staging_.wait_for_loads();
    each<kPhase>([&](auto& port) { port.read(here_, piece, load_slot); });
    if constexpr (kShape.look_ahead) {
      if (position + 1 < kMap.pieces()) {
        each<kPhase>([&](auto& port) { port.fetch(here_, piece_at<Spec>(position + 1)); });
      }
    }

    PieceSums products;
    select(products, piece, sums);
#pragma unroll
    for (int index = 0; index < kPieceRows * kPieceColumns; ++index) {
      const Element at{piece, index / kPieceColumns, index % kPieceColumns};
      program_.template compute<kPhase>(here_, at, products[at.row][at.column]);
    }

    const u32 store_slot = kPhase + 1 == Program::kPhases ? staging_.wait_for_store_buffer() : 0;
    each<kPhase>([&](auto& port) { port.write(here_, piece, store_slot); });
    staging_.template close_piece<kPhase>(program_, here_, position);
  }

  /// Registers cannot be indexed at run time, so a rolled loop tests for each block of columns in turn. The
  /// compiler must not turn those tests back into an index.
  static FUSEMM_INLINE void select(PieceSums& products, Piece piece, const Accumulators<Spec>& sums) {
    constexpr int kCandidates = kShape.unrolled ? 1 : kMap.columns.blocks;
#pragma unroll
    for (int candidate = 0; candidate < kCandidates; ++candidate) {
      const int block = kShape.unrolled ? piece.column_block : candidate;
      if (candidate > 0 && block != piece.column_block) continue;
#pragma unroll
      for (int index = 0; index < kPieceRows * kPieceColumns * kPanels; ++index) {
        const int panel = index % kPanels;
        const int i = index / kPanels / kPieceColumns;
        const int j = index / kPanels % kPieceColumns;
        const int row = (panel % kShape.left_panels * kMap.rows.blocks + piece.row_block) * kPieceRows + i;
        const int column = (panel % kShape.right_panels * kMap.columns.blocks + block) * kPieceColumns + j;
        products[i][j][panel] = kShape.unrolled ? sums[row][column] : opaque(sums[row][column]);
      }
    }
  }

  template <int kPhase, class Visit>
  FUSEMM_INLINE void each(Visit visit) {
    program_.template each_port_of<kPhase>(visit);
  }

  Place<Spec> here_;
  int rank_;
  Staging staging_;
  Program program_;
};

template <class Spec>
FUSEMM_INLINE tile::Scheduler make_scheduler(const typename Spec::Params& params) {
  constexpr tile::Shape kShape = Spec::kShape;
  return kShape.scheduler(params.grid.schedule, static_cast<int>(blockIdx.x / kShape.cluster_size()));
}

/// Calls visit(row, column) for each of a thread's accumulators.
template <class Spec, class Visit>
FUSEMM_INLINE void each_accumulator(Visit visit) {
#pragma unroll
  for (int row = 0; row < Spec::kShape.thread_rows(); ++row) {
#pragma unroll
    for (int column = 0; column < Spec::kShape.thread_columns(); ++column) visit(row, column);
  }
}

}  // namespace fusemm::device
