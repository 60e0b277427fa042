// The Hopper main loop. One thread of a producer warpgroup keeps a ring of operand stages full by TMA, and
// the other warpgroups multiply from it. They form one team that shares each tile, or two that take tiles in
// turn so that one's epilogue hides behind the other's multiplies. Blocks are persistent, and those of a
// cluster each load a part of what they have in common.
#pragma once

#include "gpu/device/staging.cuh"
#include "gpu/loops/wgmma/multiplier.cuh"

namespace fusemm::device {

template <class Spec, class Program>
class WgmmaKernel {
 public:
  using Params = typename Spec::Params;

  static FUSEMM_INLINE void run(const Params& params) {
    const int warp = warp_index();
    const int rank = blockIdx.x % kShape.cluster_size();
    if (warp == 0 && elected()) Stages<Spec>::init();
    if (warp == 1 && elected()) {
#pragma unroll
      for (const tile::TensorMap& map : params.maps) tma::prefetch_map(map);
    }
    if (warp >= tile::kWarpgroupWarps && elected()) init_consumer_barriers(warp - tile::kWarpgroupWarps);
    publish_barriers<kShape.cluster_size()>();

    if (warp < tile::kWarpgroupWarps) {
      if constexpr (Spec::kConsumerRegisters > 0) give_up_registers<Spec::kProducerRegisters>();
      if (warp == 0 && elected()) Stages<Spec>::produce_operands(params, rank);
      if constexpr (Stages<Spec>::kHasTables) {
        if (warp == 1) Stages<Spec>::produce_tables(params, rank);
      }
    } else {
      if constexpr (Spec::kConsumerRegisters > 0) claim_registers<Spec::kConsumerRegisters>();
      consume(params, warp - tile::kWarpgroupWarps, rank);
    }
  }

 private:
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::WgmmaMemory kMemory = Stages<Spec>::kMemory;
  static constexpr u32 kTeamWarps = kShape.map.warps();

  static FUSEMM_INLINE Barrier turn(u32 team) { return {shared_base() + kMemory.turn_barrier(team)}; }

  static FUSEMM_INLINE void init_consumer_barriers(u32 warp) {
    if (kShape.teams > 1 && warp < kShape.teams) turn(warp).init(kTeamWarps);
#pragma unroll
    for (int slot = 0; slot < kShape.load_depth; ++slot) {
      Barrier{shared_base() + kMemory.load_barriers(warp) + slot * kMemory.kBarrierBytes}.init(1);
    }
  }

  static FUSEMM_INLINE void consume(const Params& params, u32 warp, int rank) {
    const u32 team = warp / kTeamWarps;
    Epilogue<Spec, Program, Staging<Spec>> epilogue(
        params, warp, rank, Staging<Spec>(shared_base() + kMemory.load_barriers(warp)));
    Multiplier<Spec> multiplier(warp % kTeamWarps / tile::kWarpgroupWarps, epilogue.seat());
    Ring<kShape.teams> turns;
    tile::Scheduler scheduler = make_scheduler<Spec>(params);
    wait_for_earlier_kernels();
    for (tile::WorkItem item; scheduler.next(item); turns.advance()) {
      const int steps = item.k_end - item.k_begin;
      if (kShape.teams > 1 && turns.slot != team) {
        multiplier.skip(steps);
        continue;
      }
      epilogue.begin(item);
      if constexpr (kShape.teams > 1) turn(team).wait(turns.lap ^ (team == 0));
      Accumulators<Spec> sums;
      multiplier.multiply(
          sums, steps, [&] { epilogue.step(); },
          [&] {
            if (kShape.teams > 1 && lane_index() == 0) turn(team ^ 1).arrive();
          });
      epilogue.end(item, sums);
    }
    // Shared memory must outlive the stores that read it.
    if constexpr (kShape.store_depth > 0) tma::wait_for_stores<0>();
  }
};

}  // namespace fusemm::device
