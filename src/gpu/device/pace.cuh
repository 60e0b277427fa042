// Keeps the workers of a long kernel in step. Some SMs run a little faster than others, and once they have
// drifted apart, each reads from memory what they would have shared in the L2 cache. No result depends on it.
#pragma once

#include "gpu/device/port.cuh"

namespace fusemm::device {

/// Used by one thread of each worker. Each meeting has a counter, which the last to arrive wipes.
template <class Spec>
class Pace {
 public:
  FUSEMM_INLINE Pace(const typename Spec::Params& params, int rank)
      : params_(params), meetings_(rank == 0 ? params.grid.meetings : 0) {}

  FUSEMM_INLINE void before_step() {
    if (steps_++ % tile::kStepsBetweenMeetings != 0 || met_ == meetings_) return;
    const volatile i64* const counter = arrive();
    // Those that stay away may be waiting for this very SM.
    int polls = 0;
    while (is_patient_ && *counter != 0) is_patient_ = ++polls < kMostPolls;
  }

  /// Nobody waits for a worker that has finished.
  FUSEMM_INLINE void leave() {
#pragma unroll 1
    while (met_ < meetings_) arrive();
  }

 private:
  static constexpr int kMostPolls = 300;
  /// The workspace holds whatever it held. Nearly all of that is less than this, which counts as none.
  static constexpr long long kNone = 0x7fff'ffff'ffff'0000;

  FUSEMM_INLINE i64* arrive() {
    i64* const counter = global_at<i64>(params_, Spec::kMeetingsSlot) + met_++;
    atomicMax(reinterpret_cast<long long*>(counter), kNone);
    const auto before = atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
    if (before - kNone >= params_.grid.schedule.workers - 1) *static_cast<volatile i64*>(counter) = 0;
    return counter;
  }

  const typename Spec::Params& params_;
  int meetings_;
  int met_ = 0;
  u32 steps_ = 0;
  bool is_patient_ = true;
};

}  // namespace fusemm::device
