// Adds the parts of a tile that the blocks of one cluster share along K. Each warp sends its partial sums to
// the block that finishes its rows, which adds them in the order of K. A block has just one item.
#pragma once

#include "gpu/device/hopper.cuh"
#include "gpu/device/math.cuh"
#include "gpu/device/port.cuh"
#include "gpu/tile/shared.hpp"

namespace fusemm::device {

template <class Spec>
class ClusterSum {
 public:
  FUSEMM_INLINE ClusterSum(const Item<Spec>& item, int warp)
      : slots_(tile::TmaMemory{Spec::kShape, Spec::kEpilogueBytes}, item.parts),
        part_(item.part),
        warp_(warp) {}

  static FUSEMM_INLINE Barrier arrived(int warp) {
    return {shared_base() + kFirstBarrier + warp * tile::TmaMemory::kBarrierBytes};
  }

  FUSEMM_INLINE bool is_owner() const { return slots_.owner(warp_) == part_; }

  /// True in the owner, whose accumulators then hold the totals.
  FUSEMM_INLINE bool gather(Accumulators<Spec>& accumulators) const {
    if (!is_owner()) {
#pragma unroll
      for (int first = 0; first < kCount; first += kVector)
        store_in(slots_.owner(warp_), shared_base() + place(part_, first),
                 bit_cast<Chunk>(run_at(accumulators, first)), arrived(warp_));
      return false;
    }
    if (lane_index() == 0) arrived(warp_).arrive_expecting((slots_.parts - 1) * slots_.slot_bytes);
    arrived(warp_).wait(0);
    // Adding to -0 changes nothing, not even a zero's sign.
    Accumulator totals[kCount];
#pragma unroll
    for (Accumulator& total : totals) total = static_cast<Accumulator>(-0.0);
#pragma unroll 1
    for (int part = 0; part < slots_.parts; ++part) {
#pragma unroll
      for (int first = 0; first < kCount; first += kVector) {
        const Run run = part == part_ ? run_at(accumulators, first) : shared_at<Run>(place(part, first));
#pragma unroll
        for (int v = 0; v < kVector; ++v) totals[first + v] = op::add(totals[first + v], run.at[v]);
      }
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      accumulators[index / kColumns][index % kColumns] = totals[index];
    return true;
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr int kFirstBarrier = tile::TmaMemory{Spec::kShape, Spec::kEpilogueBytes}.sum_barrier(0);
  static constexpr int kCount = Spec::kShape.accumulators();
  static constexpr int kColumns = Spec::kShape.thread_columns();
  static constexpr int kVector = sizeof(Chunk) / sizeof(Accumulator);
  using Run = Vector<Accumulator, kVector>;

  static FUSEMM_INLINE Run run_at(const Accumulators<Spec>& accumulators, int first) {
    Run run;
#pragma unroll
    for (int v = 0; v < kVector; ++v)
      run.at[v] = accumulators[(first + v) / kColumns][(first + v) % kColumns];
    return run;
  }

  FUSEMM_INLINE u32 place(int part, int first) const {
    return slots_.slot(warp_, part) + (first / kVector * tile::kWarpSize + lane_index()) * sizeof(Run);
  }

  tile::ClusterSlots slots_;
  int part_;
  int warp_;
};

}  // namespace fusemm::device
