// The Hopper main loop. One thread of a producer warpgroup keeps a ring of operand stages full by TMA, and
// the consumer warpgroups multiply from it. They share each tile, or in ping-pong take tiles in turn, so that
// one's epilogue hides behind the other's multiplies. Blocks are persistent, and those of a cluster each load
// a part of what they have in common.
#pragma once

#include "gpu/device/cluster_sum.cuh"
#include "gpu/device/early_start.cuh"
#include "gpu/device/gather_loader.cuh"
#include "gpu/device/staging.cuh"
#include "gpu/loops/wgmma/multiplier.cuh"

namespace fusemm::device {

template <class Spec, class Program>
class WgmmaKernel {
 public:
  using Params = typename Spec::Params;

  /// The set-up and prefetches, which need not wait for the kernel before or for a prologue.
  static FUSEMM_INLINE void start(const Params& params) {
    const int warp = warp_index();
    if (warp == 0 && elected()) Stages<Spec>::init();
    if (warp == 1 && elected()) {
#pragma unroll
      for (int map = 0; map < Spec::kMaps; ++map) tma::prefetch_map(params.maps[map]);
    }
    if (warp >= tile::kWarpgroupWarps && elected()) init_consumer_barriers(warp - tile::kWarpgroupWarps);
    publish_barriers<(kShape.cluster_size() > 1 || kShape.split == tile::Split::cluster)>();
    if constexpr (kShape.prefetches) {
      if (warp == 0 && elected()) EarlyStart<Spec>::run(params, blockIdx.x % kShape.cluster_size());
      if (Item<Spec> first; warp >= tile::kWarpgroupWarps && make_scheduler<Spec>(params).next(first))
        Epilogue<Spec, Program>(params, warp - tile::kWarpgroupWarps).warm(first);
    }
  }

  static FUSEMM_INLINE void run(const Params& params) {
    const int warp = warp_index();
    const int rank = blockIdx.x % kShape.cluster_size();
    if (warp < tile::kWarpgroupWarps) {
      if constexpr (Spec::kConsumerRegisters > 0) give_up_registers<Spec::kProducerRegisters>();
      produce(params, warp, rank);
    } else {
      if constexpr (Spec::kConsumerRegisters > 0) claim_registers<Spec::kConsumerRegisters>();
      consume(params, warp - tile::kWarpgroupWarps, rank);
    }
  }

 private:
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::TmaMemory kMemory = Stages<Spec>::kMemory;
  static constexpr u32 kConsumerWarps = kShape.map.warps();

  static FUSEMM_INLINE Barrier turn(u32 consumer) { return {shared_base() + kMemory.turn_barrier(consumer)}; }

  static FUSEMM_INLINE void init_consumer_barriers(u32 warp) {
    if (kShape.consumers > 1 && warp < kShape.consumers) turn(warp).init(kConsumerWarps);
    if constexpr (kShape.split == tile::Split::cluster) ClusterSum<Spec>::arrived(warp).init(1);
#pragma unroll
    for (int slot = 0; slot < kShape.load_stages; ++slot) {
      Barrier{shared_base() + kMemory.load_barriers(warp) + slot * kMemory.kBarrierBytes}.init(1);
    }
  }

  static FUSEMM_INLINE void produce(const Params& params, int warp, int rank) {
    if constexpr (kShape.gathers) {
      GatherProducer<Spec>::run(params, warp, rank);
    } else {
      if (warp == 0) Stages<Spec>::produce_operands(params, rank);
      if constexpr (Stages<Spec>::kHasTables) {
        if (warp > 0 && warp <= Stages<Spec>::kTableWarps) Stages<Spec>::produce_tables(params, warp - 1);
      }
    }
  }

  static FUSEMM_INLINE void consume(const Params& params, u32 warp, int rank) {
    const u32 consumer = warp / kConsumerWarps;
    Epilogue<Spec, Program, Staging<Spec>> epilogue(
        params, warp, rank, Staging<Spec>(shared_base() + kMemory.load_barriers(warp)));
    const u32 warpgroup = warp % kConsumerWarps / tile::kWarpgroupWarps;
    typename Stages<Spec>::Position stage;
    Ring<kShape.consumers> turns;

    auto scheduler = make_scheduler<Spec>(params);
    Item<Spec> item;
    bool has_item = first_item<Spec>(scheduler, item);
    for (; has_item; has_item = scheduler.next(item), turns.advance()) {
      if (kShape.consumers > 1 && turns.slot != consumer) {
        stage.skip(item.end_step - item.first_step);
        continue;
      }
      epilogue.begin(item);
      if constexpr (kShape.consumers > 1) turn(consumer).wait(turns.phase ^ (consumer == 0));
      Accumulators<Spec> accumulators;
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, tile::KRange<int> range) {
        const auto pass_turn = [&] {
          constexpr bool kPasses = kShape.consumers > 1 && Segment::kIndex == Spec::Segments::kLast;
          if (kPasses && lane_index() == 0) turn(consumer ^ 1).arrive();
        };
        Multiplier<Spec, Segment>(warpgroup, epilogue.coord(), stage)
            .multiply(
                accumulators, range, item.rows, [&] { epilogue.step(); }, pass_turn);
        rescale<Spec, Segment>(params, range, accumulators);
      });
      epilogue.end(item, accumulators);
    }
    // Shared memory must outlive the stores that read it.
    if constexpr (kShape.store_stages > 0) tma::wait_for_stores<0>();
  }
};

}  // namespace fusemm::device
