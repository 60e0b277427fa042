// Adds the parts of a tile that the blocks of one cluster share along K. Each warp sends its partial sums to
// the block that finishes its rows, which adds them to its own in the order of K. A block has just one item.
#pragma once

#include "gpu/device/hopper.cuh"
#include "gpu/device/math.cuh"
#include "gpu/device/port.cuh"
#include "gpu/tile/shared.hpp"

namespace fusemm::device {

template <class Spec>
class ClusterSum {
 public:
  /// Called before the main loop, so that its divisions do not lengthen the kernel's tail.
  FUSEMM_INLINE void open(const Item<Spec>& item, int warp) {
    const tile::ClusterSlots slots(tile::TmaMemory{Spec::kShape, Spec::kEpilogueBytes}, item.parts);
    const int owner = slots.owner(warp);
    receiver_ = opaque(owner == item.part ? -1 : owner);
    place_ = opaque(slots.slot(warp, is_owner() ? 0 : item.part) + lane_index() * int{sizeof(Run)});
    if (is_owner() && lane_index() == 0) arrived(warp).arrive_expecting((item.parts - 1) * kSlotBytes);
  }

  static FUSEMM_INLINE Barrier arrived(int warp) {
    return {shared_base() + kFirstBarrier + warp * tile::TmaMemory::kBarrierBytes};
  }

  FUSEMM_INLINE bool is_owner() const { return receiver_ < 0; }

  /// True in the owner, whose accumulators then hold the totals.
  FUSEMM_INLINE bool gather(const Item<Spec>& item, int warp, Accumulators<Spec>& accumulators) const {
    const auto at = [&](int index) -> auto& { return accumulators[index / kColumns][index % kColumns]; };
    if (!is_owner()) {
#pragma unroll
      for (int first = 0; first < kCount; first += kVector) {
        Run run;
#pragma unroll
        for (int v = 0; v < kVector; ++v) run.at[v] = at(first + v);
        store_in(receiver_, shared_base() + place_ + first * kRowBytes, bit_cast<Chunk>(run), arrived(warp));
      }
      return false;
    }
    arrived(warp).wait(0);
#pragma unroll 1
    for (int slot = 0; slot < item.parts - 1; ++slot) {
#pragma unroll
      for (int first = 0; first < kCount; first += kVector) {
        const Run run = shared_at<Run>(place_ + slot * kSlotBytes + first * kRowBytes);
#pragma unroll
        for (int v = 0; v < kVector; ++v) at(first + v) = op::add(at(first + v), run.at[v]);
      }
    }
    return true;
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr int kFirstBarrier = tile::TmaMemory{Spec::kShape, Spec::kEpilogueBytes}.sum_barrier(0);
  static constexpr int kCount = Spec::kShape.accumulators();
  static constexpr int kColumns = Spec::kShape.thread_columns();
  static constexpr int kVector = sizeof(Chunk) / sizeof(Accumulator);
  static constexpr int kRowBytes = tile::kWarpSize * sizeof(Accumulator);  ///< One accumulator of each lane.
  static constexpr int kSlotBytes = kCount * kRowBytes;
  using Run = Vector<Accumulator, kVector>;

  int receiver_;  ///< The rank that finishes the warp's rows, or -1 for its own block.
  /// The lane's offset in shared memory: in the slot that it sends to or, for the owner, in the first that it
  /// reads.
  int place_;
};

}  // namespace fusemm::device
