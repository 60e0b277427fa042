// Adds the parts of a tile that was split along K. Each warp leaves its partial sums in the workspace, and
// the last to arrive adds them in the order of K. No warp ever waits, so blocks need not be resident
// together.
#pragma once

#include "gpu/device/math.cuh"
#include "gpu/device/port.cuh"

namespace fusemm::device {

template <class Spec>
class FixUp {
 public:
  FUSEMM_INLINE FixUp(const typename Spec::Params& params, const Item<Spec>& item, int rank, int warp)
      : item_(item),
        may_be_late_(item.part == 0 &&
                     item.parts * params.grid.schedule.split_tiles != params.grid.schedule.shares),
        counter_(reinterpret_cast<unsigned long long*>(params.words[Spec::kCountersSlot]) +
                 kShape.fix_up_index(item.tile, rank, warp)),
        partials_(reinterpret_cast<Run*>(params.words[Spec::kPartialSumsSlot]) + lane_index() +
                  kShape.fix_up_index(item.first_slot, rank, warp) * kWarpVectors) {
    __builtin_assume(__isGlobal(counter_));
    __builtin_assume(__isGlobal(partials_));
  }

  /// The workspace is uninitialised, and clearing it would cost a launch. So a counter in use carries a
  /// mark in its upper 48 bits, anything else counts as 0, and the last warp wipes the mark.
  FUSEMM_INLINE void open_counter() const {
    if (lane_index() != 0) return;
    const unsigned long long seen = atomicCAS(counter_, 0, kMark);
    if (seen != 0 && (seen & ~kCountBits) != kMark) atomicCAS(counter_, seen, kMark);
  }

  /// True in the last warp to arrive, whose accumulators then hold the totals.
  FUSEMM_INLINE bool gather(Accumulators<Spec>& accumulators) const {
    if (!may_be_late_ || !have_others_arrived()) {
      leave(accumulators);
      if (!arrive_last()) return false;
    }
    // The first two parts may be added in either order, so their owners need not read their own back.
    const bool keeps = item_.part <= 1;
    if (!keeps) {
      // Adding to -0 changes nothing, not even a zero's sign.
#pragma unroll
      for (int index = 0; index < kCount; ++index)
        accumulators[index / kColumns][index % kColumns] = static_cast<Accumulator>(-0.0);
    }
    for (int part = 0; part < item_.parts; ++part) {
      if (!keeps || part != item_.part) add(part, accumulators);
    }
    return true;
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr int kCount = kShape.accumulators();
  static constexpr int kColumns = kShape.thread_columns();
  static constexpr int kVector = tile::smaller<int>(kCount & -kCount, 16 / sizeof(Accumulator));
  static constexpr int kWarpVectors = kCount / kVector * tile::kWarpSize;
  static constexpr unsigned long long kCountBits = 0xffff;
  static constexpr unsigned long long kMark = 0xffb5'7fc3'ffa9'0000;  // A NaN in f32 and f64, of a rare kind.
  using Run = Vector<Accumulator, kVector>;

  FUSEMM_INLINE Run* slot(int part) const {
    return partials_ + kShape.fix_up_index(part, 0, 0) * kWarpVectors;
  }

  FUSEMM_INLINE void leave(const Accumulators<Spec>& accumulators) const {
    Run* const mine = slot(item_.part);
#pragma unroll
    for (int first = 0; first < kCount; first += kVector) {
      Run vector;
#pragma unroll
      for (int v = 0; v < kVector; ++v)
        vector.at[v] = accumulators[(first + v) / kColumns][(first + v) % kColumns];
      mine[first / kVector * tile::kWarpSize] = vector;
    }
  }

  FUSEMM_INLINE bool have_others_arrived() const {
    unsigned long long count = 0;
    if (lane_index() == 0)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter_) : "memory");
    return ends_count(count);
  }

  FUSEMM_INLINE bool arrive_last() const {
    __syncwarp();
    unsigned long long count = 0;
    if (lane_index() == 0)
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(count) : "l"(counter_) : "memory");
    return ends_count(count);
  }

  /// Whether the first lane has counted all other parts. The counter is then wiped.
  FUSEMM_INLINE bool ends_count(unsigned long long count) const {
    const bool last = lane_index() == 0 && (count & kCountBits) == item_.parts - 1;
    if (last) *counter_ = 0;
    __syncwarp();
    return __any_sync(kAllLanes, last);
  }

  FUSEMM_INLINE void add(int part, Accumulators<Spec>& accumulators) const {
    const Run* const theirs = slot(part);
#pragma unroll
    for (int first = 0; first < kCount; first += kVector) {
      const Run vector = theirs[first / kVector * tile::kWarpSize];
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        Accumulator& sum = accumulators[(first + v) / kColumns][(first + v) % kColumns];
        sum = op::add(sum, vector.at[v]);
      }
    }
  }

  const Item<Spec>& item_;
  /// In stream-K, a tile's first part is the last of its share. It mostly finds the others done, and then
  /// need not leave its own sums.
  bool may_be_late_;
  unsigned long long* counter_;
  Run* partials_;
};

}  // namespace fusemm::device
