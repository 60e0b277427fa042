// The wgmma kernel's ring of operand stages, and the producers that keep it full.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/epilogue.cuh"
#include "gpu/device/hopper.cuh"

namespace fusemm::device {

/// One operand's tiles as TMA boxes. `extent` is the number of rows that each of its panels has.
template <class Operand, tile::BoxCut kCut, int kPanels>
struct Boxes {
  static constexpr int kRank = Operand::kRef.tma_rank;

  static FUSEMM_INLINE int rows_from(i64 extent, int tile) {
    return static_cast<int>(extent) - tile * kCut.tile.rows;
  }

  /// What a block receives of one step.
  static FUSEMM_INLINE int bytes(i64 extent, int tile) {
    constexpr tile::BoxCut kLocal = kCut;
    return kPanels * kLocal.loaded_bytes(rows_from(extent, tile));
  }

  /// Calls visit(map, corner, offset in the stage) for the boxes that fall to number `sharer` of the blocks.
  template <class Params, class Visit>
  static FUSEMM_INLINE void each_box(const Params& params, i64 extent, int batch, int tile, int step,
                                     int sharer, Visit visit) {
    constexpr tile::BoxCut kLocal = kCut;
    const int rows = rows_from(extent, tile);
#pragma unroll
    for (int first = 0; first < kLocal.boxes(); first += kLocal.sharers) {
      const int box = first + sharer;
      if (!kLocal.is_loaded(box, rows)) break;
      const tile::OperandPoint point = kLocal.point(box);
      const tile::TmaCoordinates corner = Operand::coordinates(
          params, batch, tile * kLocal.tile.rows + point.row, step * kLocal.tile.depth + point.k);
      const tile::TensorMap* maps =
          params.maps + Operand::kRef.slot + (kLocal.is_short(box, rows) ? kPanels : 0);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        visit(maps[panel], corner, (panel * kLocal.boxes() + box) * kLocal.box_bytes());
      }
    }
  }

  /// `sharers` is the mask of the blocks that receive each box.
  static FUSEMM_INLINE auto loader(u32 stage, Barrier barrier, u16 sharers) {
    return [=](const tile::TensorMap& map, tile::TmaCoordinates corner, u32 offset) {
      const u64 policy = tma::cache_policy(Operand::kRef.used_once);
      if constexpr (kCut.sharers > 1) {
        tma::multicast<kRank>(map, corner, shared_base() + stage + offset, barrier, sharers, policy);
      } else {
        tma::load<kRank>(map, corner, shared_base() + stage + offset, barrier, policy);
      }
    };
  }

  static FUSEMM_INLINE auto prefetcher() {
    return [](const tile::TensorMap& map, tile::TmaCoordinates corner, u32) {
      tma::prefetch<kRank>(map, corner, tma::cache_policy(Operand::kRef.used_once));
    };
  }
};

template <class Spec>
class Stages {
 public:
  using Params = typename Spec::Params;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::WgmmaMemory kMemory{kShape, Spec::kEpilogueBytes};
  static constexpr bool kHasTables = kShape.table_bytes() > 0;
  using Position = Ring<kShape.stages>;

  static FUSEMM_INLINE Barrier full(u32 slot) { return {shared_base() + kMemory.full_barrier(slot)}; }
  static FUSEMM_INLINE u32 left(u32 slot) { return slot * kMemory.stage_bytes(); }
  static FUSEMM_INLINE u32 right(u32 slot) { return left(slot) + kMemory.left_bytes(); }
  static FUSEMM_INLINE ScaleTables<Spec> tables(u32 slot) { return ScaleTables<Spec>(kMemory.tables(slot)); }

  /// By one thread.
  static FUSEMM_INLINE void init() {
#pragma unroll
    for (int slot = 0; slot < kShape.stages; ++slot) {
      full(slot).init(kHasTables ? 1 + tile::kWarpSize : 1);
      empty(slot).init(kShape.map.warps() * kShape.cluster_size());
    }
  }

  /// Tells every producer that writes to the stage that this warp is done with it.
  static FUSEMM_INLINE void release(u32 slot) {
    if constexpr (kShape.cluster_size() == 1) {
      if (lane_index() == 0) empty(slot).arrive();
    } else if (lane_index() < kShape.cluster_size()) {
      empty(slot).arrive_in(lane_index());
    }
  }

  /// By one thread.
  static FUSEMM_INLINE void produce_operands(const Params& params, int rank) {
    // Blocks in one row of the cluster share the left operand, and those in one column the right.
    const int cluster_row = rank % kShape.cluster_rows;
    const int cluster_column = rank / kShape.cluster_rows;
    constexpr u32 kFirstColumn = (1 << kShape.cluster_rows) - 1;
    constexpr u32 kFirstRow = ((1 << kShape.cluster_size()) - 1) / kFirstColumn;
    const u16 row_mates = kFirstRow << cluster_row;
    const u16 column_mates = kFirstColumn << cluster_column * kShape.cluster_rows;

    if constexpr (kShape.prefetches) prefetch_operands(params, rank);
    Position stage = each_step(params, rank, [&](tile::TileIndex tile, int step, u32 slot) {
      const Barrier barrier = full(slot);
      barrier.arrive_expecting(Left::bytes(params.grid.rows, tile.row) +
                               Right::bytes(params.grid.columns, tile.column) * kMemory.right_slices());
      Left::each_box(params, params.grid.rows, tile.batch, tile.row, step, cluster_column,
                     Left::loader(left(slot), barrier, row_mates));
#pragma unroll
      for (int slice = 0; slice < kMemory.right_slices(); ++slice) {
        Right::each_box(
            params, params.grid.columns, tile.batch, tile.column, step * kMemory.right_slices() + slice,
            cluster_row,
            Right::loader(right(slot) + slice * kMemory.right_slice_bytes(), barrier, column_mates));
      }
    });
    // The other blocks signal this one's barriers, so it must outlive their last signal.
    if constexpr (kShape.cluster_size() > 1) {
      for (int slot = 0; slot < kShape.stages; ++slot, stage.advance()) empty(stage.slot).wait(stage.lap ^ 1);
    }
  }

  /// By one warp.
  static FUSEMM_INLINE void produce_tables(const Params& params, int rank) {
    each_step(params, rank, [&](tile::TileIndex tile, int step, u32 slot) {
      tables(slot).template fetch<tile::kWarpSize>(params, tile, step * kShape.tile_k, lane_index());
      full(slot).arrive_after_copies();
    });
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  using Left = Boxes<typename Spec::Left, Spec::kLeftCut, kShape.left_panels>;
  using Right = Boxes<typename Spec::Right, Spec::kRightCut, kShape.right_panels>;

  static FUSEMM_INLINE Barrier empty(u32 slot) { return {shared_base() + kMemory.empty_barrier(slot)}; }

  /// Calls fill(tile, step, slot) for each of the block's steps, once its stage is free.
  template <class Fill>
  static FUSEMM_INLINE Position each_step(const Params& params, int rank, Fill fill) {
    Position stage;
    tile::Scheduler scheduler = make_scheduler<Spec>(params);
    tile::WorkItem item;
    bool has_item = scheduler.next(item);
    wait_for_earlier_kernels();
    for (; has_item; has_item = scheduler.next(item)) {
#pragma unroll 1
      for (int step = item.k_begin; step < item.k_end; ++step, stage.advance()) {
        empty(stage.slot).wait(stage.lap ^ 1);
        fill(kShape.tile_of(item, rank), step, stage.slot);
      }
    }
    return stage;
  }

  /// Safe while earlier kernels still write, since the L2 cache is what they write to.
  static FUSEMM_INLINE void prefetch_operands(const Params& params, int rank) {
    tile::WorkItem item;
    if (!make_scheduler<Spec>(params).next(item)) return;
    const tile::TileIndex tile = kShape.tile_of(item, rank);
    // Blocks that need the same operand tiles share out the steps, and so can look further ahead.
    const auto each_own_step = [&](int place, int mates, auto visit) {
      const int end = tile::smaller(item.k_end, item.k_begin + kShape.stages * tile::smaller(mates, 4));
#pragma unroll 1
      for (int step = item.k_begin + place; step < end; step += mates) visit(step);
    };
    const tile::Schedule& schedule = params.grid.schedule;
    each_own_step(item.tile_column, schedule.tile_columns, [&](int step) {
      Left::each_box(params, params.grid.rows, tile.batch, tile.row, step, rank / kShape.cluster_rows,
                     Left::prefetcher());
    });
    each_own_step(schedule.band_height.remainder(item.tile_row), schedule.band_height.value, [&](int step) {
      Right::each_box(params, params.grid.columns, tile.batch, tile.column, step, rank % kShape.cluster_rows,
                      Right::prefetcher());
    });
  }
};

}  // namespace fusemm::device
