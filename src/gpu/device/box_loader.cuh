// The loader of the main loops with TMA: a ring of operand stages, and the producers that keep it full.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/hopper.cuh"
#include "gpu/device/main_loop.cuh"

namespace fusemm::device {

template <class Spec>
class Stages {
 public:
  using Params = typename Spec::Params;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::TmaMemory kMemory{kShape, Spec::kEpilogueBytes};
  static constexpr bool kHasTables = kShape.table_bytes > 0;
  using Position = Ring<kShape.stages>;

  static FUSEMM_INLINE Barrier full(u32 slot) { return {shared_base() + kMemory.full_barrier(slot)}; }
  static FUSEMM_INLINE u32 start(u32 slot) { return shared_base() + slot * kMemory.stage_bytes(); }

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
    if constexpr (kShape.prefetches) prefetch_operands(params, rank);
    Position stage =
        each_step(params, [&]<class Segment>(Segment, const Item<Spec>& item, int step, int, u32 slot) {
          constexpr tile::BoxLoader kLeft = Segment::Left::kLoader;
          constexpr tile::BoxLoader kRight = Segment::Right::kLoader;
          full(slot).arrive_expecting(kLeft.bytes(item.rows) + kRight.bytes(item.columns));
          load<typename Segment::Left>(params, item.batch, item.rows, step, rank, slot);
          load<typename Segment::Right>(params, item.batch, item.columns, step, rank, slot);
        });
    // The other blocks signal this one's barriers, so it must outlive their last signal.
    if constexpr (kShape.cluster_size() > 1) {
      for (int slot = 0; slot < kShape.stages; ++slot, stage.advance())
        empty(stage.slot).wait(stage.phase ^ 1);
    }
  }

  /// By one warp.
  static FUSEMM_INLINE void produce_tables(const Params& params) {
    each_step(params, [&]<class Segment>(Segment, const Item<Spec>& item, int step, int k, u32 slot) {
      const ScaleTables<Segment> tables{static_cast<u32>(kMemory.tables(slot))};
      tables.template fetch<tile::kWarpSize>(params, item, step * kShape.tile_k, k, lane_index());
      full(slot).arrive_after_copies();
    });
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  static FUSEMM_INLINE Barrier empty(u32 slot) { return {shared_base() + kMemory.empty_barrier(slot)}; }

  /// Calls fill(segment, item, step, K, slot) for each of the block's steps, once its stage is free.
  template <class Fill>
  static FUSEMM_INLINE Position each_step(const Params& params, Fill fill) {
    Position stage;
    auto scheduler = make_scheduler<Spec>(params);
    Item<Spec> item;
    bool has_item = scheduler.next(item);
    wait_for_earlier_kernels();
    for (; has_item; has_item = scheduler.next(item)) {
      Spec::Segments::each(params, item, [&](auto segment, tile::KRange<int> range) {
#pragma unroll 1
        for (int step = range.begin; step < range.end; ++step, stage.advance()) {
          empty(stage.slot).wait(stage.phase ^ 1);
          fill(segment, item, step, range.k, stage.slot);
        }
      });
    }
    return stage;
  }

  template <class Operand>
  static FUSEMM_INLINE void load(const Params& params, int batch, tile::Span<int> span, int step, int rank,
                                 u32 slot) {
    constexpr tile::BoxLoader kLoader = Operand::kLoader;
    constexpr int kRank = kLoader.tensor.tma_rank;
    const u16 group = kLoader.group_of(rank);
    const u64 policy = tma::cache_policy(kLoader.tensor.used_once);
    kLoader.each_box(params.digits, batch, span, step, rank, [&](const tile::BoxLoader::Box& box) {
      if constexpr (Operand::kLoader.multicast > 1) {
        tma::multicast<kRank>(params.maps[box.map], box.corner, start(slot) + box.offset, full(slot), group,
                              policy);
      } else {
        tma::load<kRank>(params.maps[box.map], box.corner, start(slot) + box.offset, full(slot), policy);
      }
    });
  }

  /// Safe while earlier kernels still write, since the L2 cache is what they write to.
  static FUSEMM_INLINE void prefetch_operands(const Params& params, int rank) {
    Item<Spec> item;
    if (!make_scheduler<Spec>(params).next(item)) return;
    const tile::TileSchedule& schedule = params.grid.schedule;
    Spec::Segments::each(params, item, [&]<class Segment>(Segment, tile::KRange<int> range) {
      // Blocks that need the same operand tiles share out the steps, and so can look further ahead.
      const auto prefetch = [&]<class Operand>(Operand, tile::Span<int> span, int place, int mates) {
        constexpr tile::BoxLoader kLoader = Operand::kLoader;
        const u64 policy = tma::cache_policy(kLoader.tensor.used_once);
        const int end = tile::smaller(range.end, range.begin + kShape.stages * tile::smaller(mates, 4));
#pragma unroll 1
        for (int step = range.begin + place; step < end; step += mates) {
          kLoader.each_box(params.digits, item.batch, span, step, rank, [&](const tile::BoxLoader::Box& box) {
            tma::prefetch<Operand::kLoader.tensor.tma_rank>(params.maps[box.map], box.corner, policy);
          });
        }
      };
      prefetch(typename Segment::Left{}, item.rows, item.columns.tile / kShape.cluster_columns,
               schedule.tile_columns);
      prefetch(typename Segment::Right{}, item.columns,
               schedule.group_height.remainder(item.rows.tile / kShape.cluster_rows),
               schedule.group_height.value);
    });
  }
};

}  // namespace fusemm::device
