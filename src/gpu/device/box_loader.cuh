// The loader of the main loops with TMA: a ring of operand stages, and the producers that keep it full.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/hopper.cuh"
#include "gpu/device/main_loop.cuh"
#include "gpu/device/pace.cuh"

namespace fusemm::device {

template <class Operand>
constexpr bool kIsBoxed = Operand::kLoader.tensor.tma_rank > 0;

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
      full(slot).init(1 + (kShape.gathers ? tile::kWarpgroupWarps : kHasTables ? 1 : 0) * tile::kWarpSize);
      empty(slot).init(kShape.map.warps() * (kIsDebug ? tile::kWarpSize : 1) * kShape.cluster_size());
    }
  }

  static FUSEMM_INLINE void wait_until_full(Position stage) {
    full(stage.slot).wait(stage.phase);
    // The tensor cores read through another proxy than cp.async writes through.
    if constexpr (kShape.gathers) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  /// Tells every producer that writes to the stage that this warp is done with it.
  static FUSEMM_INLINE void release(u32 slot) {
    if constexpr (kIsDebug) {
      // Racecheck sees only the accesses of the lane that arrives, and not those that __syncwarp() puts
      // before it.
      empty(slot).arrive();
      for (int other = 1; other < kShape.cluster_size(); ++other)
        empty(slot).arrive_in((blockIdx.x + other) % kShape.cluster_size());
    } else if constexpr (kShape.cluster_size() == 1) {
      if (lane_index() == 0) empty(slot).arrive();
    } else if (lane_index() < kShape.cluster_size()) {
      empty(slot).arrive_in(lane_index());
    }
  }

  /// By one warp. One thread does the work, but the scheduler of groups needs all lanes.
  static FUSEMM_INLINE void produce_operands(const Params& params, int rank) {
    constexpr bool kKeepsLanes =
        kShape.groups == tile::GroupAxis::rows || kShape.groups == tile::GroupAxis::columns;
    if (!kKeepsLanes && !elected()) return;
    int early_steps = kShape.early == tile::OperandSide::none ? 0 : kShape.stages;
    Pace<Spec> pace(params, rank);
    const Position end = each_step<1>(
        params, 0,
        [&]<class Segment>(Segment, const Item<Spec>& item, tile::KRange<int> range, int step, u32 slot) {
          if (kKeepsLanes && !elected()) return;
          pace.before_step();
          if (early_steps > 0) {
            --early_steps;
            load_side<Segment, kShape.early != tile::OperandSide::left>(params, item, range, step, rank,
                                                                        slot);
          } else {
            load_boxes<Segment>(params, item, range, step, rank, slot);
          }
        });
    pace.leave();
    outlive_signals(end);
  }

  /// By kTableWarps warps, which take the steps in turn. With more warps than stages, one might take an
  /// earlier phase of the `empty` barrier for the one that it awaits.
  static constexpr int kTableWarps = tile::smaller(tile::kWarpgroupWarps - 1, kShape.stages);
  static FUSEMM_INLINE void produce_tables(const Params& params, int warp) {
    each_step<kTableWarps>(
        params, warp,
        [&]<class Segment>(Segment, const Item<Spec>& item, tile::KRange<int> range, int step, u32 slot) {
          fetch_tables<Segment>(params, item, range, step, slot);
          full(slot).arrive_after_copies();
        });
    commit_copies();
    wait_for_copies<0>();
  }

 protected:
  static FUSEMM_INLINE Barrier empty(u32 slot) { return {shared_base() + kMemory.empty_barrier(slot)}; }

  /// By one thread.
  template <class Segment>
  static FUSEMM_INLINE void load_boxes(const Params& params, const Item<Spec>& item, tile::KRange<int> range,
                                       int step, int rank, u32 slot) {
    expect_boxes<Segment>(item, slot);
    load_side<Segment, true>(params, item, range, step, rank, slot);
    load_side<Segment, false>(params, item, range, step, rank, slot);
  }

  template <class Segment>
  static FUSEMM_INLINE void expect_boxes(const Item<Spec>& item, u32 slot) {
    full(slot).arrive_expecting(bytes_of<typename Segment::Left>(item.rows) +
                                bytes_of<typename Segment::Right>(item.columns));
  }

  template <class Segment, bool kIsLeft>
  static FUSEMM_INLINE void load_side(const Params& params, const Item<Spec>& item, tile::KRange<int> range,
                                      int step, int rank, u32 slot) {
    using Operand = Either<kIsLeft, typename Segment::Left, typename Segment::Right>;
    if constexpr (kIsBoxed<Operand>)
      load<Operand>(params, item.batch, kIsLeft ? item.rows : item.columns, range, step, rank, slot);
  }

  /// By one warp.
  template <class Segment>
  static FUSEMM_INLINE void fetch_tables(const Params& params, const Item<Spec>& item,
                                         tile::KRange<int> range, int step, u32 slot) {
    const ScaleTables<Segment> tables{static_cast<u32>(kMemory.tables(slot))};
    tables.template fetch<tile::kWarpSize>(params, item, step * kShape.tile_k, range.k, lane_index());
  }

  /// The other blocks signal this one's barriers, so it must outlive their last signal.
  static FUSEMM_INLINE void outlive_signals(Position stage) {
    if constexpr (kShape.cluster_size() > 1) {
      for (int slot = 0; slot < kShape.stages; ++slot, stage.advance())
        empty(stage.slot).wait(stage.phase ^ 1);
    }
  }

 private:
  /// Skips the block's first `skipped` steps. For every kEvery-th step from there, waits until its stage is
  /// free and calls fill(segment, item, range, step, slot).
  template <int kEvery, class Fill>
  static FUSEMM_INLINE Position each_step(const Params& params, int skipped, Fill fill) {
    Position stage;
    auto scheduler = make_scheduler<Spec>(params);
    Item<Spec> item;
    bool has_item = first_item<Spec>(scheduler, item);
    for (; has_item; has_item = scheduler.next(item)) {
      Spec::Segments::each(params, item, [&](auto segment, tile::KRange<int> range) {
#pragma unroll 1
        for (int step = range.begin; step < range.end; ++step, stage.advance()) {
          if (kEvery > 1 && skipped-- > 0) continue;
          skipped = kEvery - 1;
          empty(stage.slot).wait(stage.phase ^ 1);
          fill(segment, item, range, step, stage.slot);
        }
      });
    }
    return stage;
  }

  template <class Operand>
  static FUSEMM_INLINE int bytes_of(tile::Span<int> span) {
    constexpr auto kLoader = Operand::kLoader;
    if constexpr (kIsBoxed<Operand>) return kLoader.bytes(span);
    return 0;
  }

  template <class Operand>
  static FUSEMM_INLINE void load(const Params& params, int batch, tile::Span<int> span,
                                 tile::KRange<int> range, int step, int rank, u32 slot) {
    constexpr tile::BoxLoader kLoader = Operand::kLoader;
    constexpr int kRank = kLoader.tensor.tma_rank;
    const u16 group = kLoader.group_of(rank);
    const u64 policy = tma::cache_policy(kLoader.tensor.used_once);
    kLoader.each_box(params.digits, batch, span, range, step, rank, [&](const tile::BoxLoader::Box& box) {
      if constexpr (Operand::kLoader.multicast > 1) {
        tma::multicast<kRank>(params.maps[box.map], box.corner, start(slot) + box.offset, full(slot), group,
                              policy);
      } else {
        tma::load<kRank>(params.maps[box.map], box.corner, start(slot) + box.offset, full(slot), policy);
      }
    });
  }
};

}  // namespace fusemm::device
