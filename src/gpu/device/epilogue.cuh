// All that follows a main loop, for one warp: the fix-up of a K split, then the generated program over each
// subtile. Every main loop calls begin() before a work item and end() after it.
#pragma once

#include "gpu/device/decoded_load.cuh"
#include "gpu/device/direct_ports.cuh"
#include "gpu/device/fix_up.cuh"

namespace fusemm::device {

template <class Spec>
class ClusterSum;

/// The policy of a kernel whose ports use no TMA.
struct NoStaging {
  FUSEMM_INLINE void open(int) {}
  template <class Program, class Here>
  FUSEMM_INLINE void catch_up(Program&, Here&) {}
  template <int kPass, class Program>
  FUSEMM_INLINE u32 wait_for_loads(Program&) {
    return 0;
  }
  FUSEMM_INLINE u32 wait_for_store_buffer() { return 0; }
  template <int kPass, class Program, class Here>
  FUSEMM_INLINE void close_subtile(Program&, Here&, int) {}
};

/// Subtiles go down each block of columns first, so that a column's state is short-lived.
template <class Spec>
FUSEMM_INLINE Subtile subtile_at(u32 position) {
  constexpr u32 kRowBlocks = Spec::kShape.map.rows.blocks;
  return {static_cast<int>(position % kRowBlocks), static_cast<int>(position / kRowBlocks)};
}

template <class Spec, class Program, class Staging = NoStaging>
class Epilogue {
 public:
  /// `warp` counts the block's warps that run epilogues, and `rank` is the block's in its cluster.
  FUSEMM_INLINE Epilogue(const typename Spec::Params& params, int warp, int rank = 0, Staging staging = {})
      : here_{params, warp, kMap.coord(warp % kMap.warps(), lane_index())}, rank_(rank), staging_(staging) {}

  FUSEMM_INLINE const tile::ThreadCoord& coord() const { return here_.coord; }

  FUSEMM_INLINE void warm(const Item<Spec>& item) {
    enter(item);
    program_.each_port([&](auto& port) { port.warm(here_); });
  }

  FUSEMM_INLINE void begin(const Item<Spec>& item) {
    if constexpr (kSumsInCluster) {
      cluster_sum_.open(item, here_.warp);
      if (!cluster_sum_.is_owner()) return;
    }
    enter(item);
    program_.each_port([&](auto& port) { port.begin(here_); });
    if (!inside()) return;
    if (needs_fix_up(item)) {
      if constexpr (kFixesUp) fix_up(item).open_counter();
    } else {
      staging_.open(item.end_step - item.first_step);
    }
  }

  /// A main loop with TMA calls this at each step.
  FUSEMM_INLINE void step() {
    if constexpr (kSumsInCluster) {
      if (!cluster_sum_.is_owner()) return;
    }
    staging_.step(program_, here_);
    program_.each_port([&](auto& port) { port.step(here_); });
  }

  FUSEMM_INLINE void end(const Item<Spec>& item, Accumulators<Spec>& accumulators) {
    if (!inside()) return;
    if constexpr (kSumsInCluster) {
      if (!cluster_sum_.gather(item, here_.warp, accumulators)) return;
    }
    if constexpr (kFixesUp) {
      if (needs_fix_up(item)) {
        if (!fix_up(item).gather(accumulators)) return;
        staging_.open(0);
      }
    }
    staging_.catch_up(program_, here_);
    // Only the last tile of a very long row needs masks. The other tiles run a second copy of the program,
    // compiled without them.
    if constexpr (kShape.sweeps && kShape.ragged_columns) {
      here_.may_be_ragged = !here_.has_column(here_.columns.first + kMap.columns.extent() - 1);
      if (!here_.may_be_ragged) return run_passes<0>(accumulators);
    }
    run_passes<0>(accumulators);
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::FragmentMap kMap = kShape.map;
  static constexpr bool kFixesUp = kShape.split == tile::Split::fix_up;
  static constexpr bool kSumsInCluster = kShape.split == tile::Split::cluster;
  static constexpr int kPanels = kShape.left_panels * kShape.right_panels;
  static constexpr int kSubtileRows = kMap.rows.per_block();
  static constexpr int kSubtileColumns = kMap.columns.per_block();
  using Products = Accumulator[kSubtileRows][kSubtileColumns][kPanels];

  FUSEMM_INLINE void enter(const Item<Spec>& item) {
    here_.batch = kShape.split == tile::Split::separate ? item.batch * item.parts + item.part : item.batch;
    here_.rows = item.rows;
    here_.columns = item.columns;
  }

  /// A cluster may reach past the last tile.
  FUSEMM_INLINE bool inside() const {
    return kShape.cluster_size() == 1 ||
           (here_.has_row(here_.rows.first) && here_.has_column(here_.columns.first));
  }

  static FUSEMM_INLINE bool needs_fix_up(const Item<Spec>& item) { return kFixesUp && item.parts > 1; }

  FUSEMM_INLINE auto fix_up(const Item<Spec>& item) const {
    return FixUp<Spec>(here_.params, item, rank_, here_.warp % kMap.warps());
  }

  /// A pass ends where a reduction of whole rows must be complete before the program can go on.
  template <int kPass>
  FUSEMM_INLINE void run_passes(const Accumulators<Spec>& accumulators) {
    each<kPass>([&](auto& port) { port.start(here_); });
    if constexpr (kShape.look_ahead) each<kPass>([&](auto& port) { port.fetch(here_, Subtile{0, 0}); });
    if constexpr (kShape.holds_loads && kPass == 0)
      program_.each_port([&](auto& port) { port.fetch(here_, Subtile{0, 0}); });
    if constexpr (kShape.unrolled && kCompilerVersion < 1208) {
      run_subtiles_from<kPass, 0>(accumulators);
    } else {
#pragma unroll(kShape.unrolled ? kMap.columns.blocks : 1)
      for (int column_block = 0; column_block < kMap.columns.blocks; ++column_block) {
        if (!Program::kReadsProducts && !kShape.unrolled &&
            !here_.has_column(here_.subtile_column(column_block)))
          break;
#pragma unroll
        for (int row_block = 0; row_block < kMap.rows.blocks; ++row_block) {
          run_subtile<kPass>({row_block, column_block}, accumulators);
        }
      }
    }
    each<kPass>([&](auto& port) { port.finish(here_); });
    if constexpr (kPass + 1 < Program::kPasses) run_passes<kPass + 1>(accumulators);
  }

  /// With a large loop, even one that it is told to unroll, NVRTC before 12.8 leaves the accumulators on the
  /// stack.
  template <int kPass, int kPosition>
  FUSEMM_INLINE void run_subtiles_from(const Accumulators<Spec>& accumulators) {
    run_subtile<kPass>(subtile_at<Spec>(kPosition), accumulators);
    if constexpr (kPosition + 1 < kMap.subtiles()) run_subtiles_from<kPass, kPosition + 1>(accumulators);
  }

  template <int kPass>
  FUSEMM_INLINE void run_subtile(Subtile subtile, const Accumulators<Spec>& accumulators) {
    const int position = subtile.column_block * kMap.rows.blocks + subtile.row_block;
    // Without these, the compiler would keep each bounds test in a register from one subtile to the next.
    here_.rows.end = opaque(here_.rows.end);
    here_.columns.end = opaque(here_.columns.end);
    if constexpr (!kShape.look_ahead && !kShape.holds_loads)
      each<kPass>([&](auto& port) { port.fetch(here_, subtile); });
    const u32 load_slot = staging_.template wait_for_loads<kPass>(program_);
    each<kPass>([&](auto& port) { port.read(here_, subtile, load_slot); });
    if constexpr (kShape.look_ahead) {
      if (position + 1 < kMap.subtiles()) {
        each<kPass>([&](auto& port) { port.fetch(here_, subtile_at<Spec>(position + 1)); });
      }
    }

    Products products;
    if constexpr (Program::kReadsProducts) select(products, subtile, accumulators);
#pragma unroll
    for (int index = 0; index < kSubtileRows * kSubtileColumns; ++index) {
      const ElementCoord at{subtile, index / kSubtileColumns, index % kSubtileColumns};
      program_.template compute<kPass>(here_, at, products[at.row][at.column]);
    }

    const u32 store_slot = kPass + 1 == Program::kPasses ? staging_.wait_for_store_buffer() : 0;
    each<kPass>([&](auto& port) { port.write(here_, subtile, store_slot); });
    staging_.template close_subtile<kPass>(program_, here_, position);
  }

  /// Registers cannot be indexed at run time, so a rolled loop tests for each block of columns in turn. The
  /// compiler must not turn those tests back into an index.
  static FUSEMM_INLINE void select(Products& products, Subtile subtile,
                                   const Accumulators<Spec>& accumulators) {
    constexpr int kCandidates = kShape.unrolled ? 1 : kMap.columns.blocks;
#pragma unroll
    for (int candidate = 0; candidate < kCandidates; ++candidate) {
      const int block = kShape.unrolled ? subtile.column_block : candidate;
      if (candidate > 0 && block != subtile.column_block) continue;
#pragma unroll
      for (int index = 0; index < kSubtileRows * kSubtileColumns * kPanels; ++index) {
        const int panel = index % kPanels;
        const int i = index / kPanels / kSubtileColumns;
        const int j = index / kPanels % kSubtileColumns;
        const int row =
            (panel % kShape.left_panels * kMap.rows.blocks + subtile.row_block) * kSubtileRows + i;
        const int column = (panel % kShape.right_panels * kMap.columns.blocks + block) * kSubtileColumns + j;
        products[i][j][panel] =
            kShape.unrolled ? accumulators[row][column] : opaque(accumulators[row][column]);
      }
    }
  }

  template <int kPass, class Visit>
  FUSEMM_INLINE void each(Visit visit) {
    program_.template each_port_of<kPass>(visit);
  }

  ThreadContext<Spec> here_;
  int rank_;
  Either<kSumsInCluster, ClusterSum<Spec>, bool> cluster_sum_;
  Staging staging_;
  Program program_;
};

}  // namespace fusemm::device
