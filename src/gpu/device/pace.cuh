// Keeps the workers of a long kernel in step. Some SMs run a little faster than others, and once they have
// drifted apart, each reads from memory what they would have shared in the L2 cache. No result depends on it.
#pragma once

#include "gpu/device/port.cuh"

namespace fusemm::device {

/// Does nothing, in a kernel that does not pace.
template <class Spec, bool kPaces = Spec::kShape.paces>
struct Pace {
  FUSEMM_INLINE Pace(const typename Spec::Params&, int) {}
  FUSEMM_INLINE void before_step() {}
  FUSEMM_INLINE void leave() {}
};

/// Used by one thread of each worker. A meeting is a barrier with a timeout. Each has a counter, which the
/// last to arrive sets to 0.
template <class Spec>
class Pace<Spec, true> {
 public:
  FUSEMM_INLINE Pace(const typename Spec::Params& params, int rank)
      : params_(params), meetings_(rank == 0 ? params.grid.meetings : 0) {}

  FUSEMM_INLINE void before_step() {
    if (steps_++ % tile::kStepsBetweenMeetings != 0 || met_ == meetings_) return;
    const volatile i64* const counter = arrive();
    // A missing worker may be unable to start until this one ends. So a worker that has timed out never waits
    // again.
    int polls = 0;
    while (still_waits_ && *counter != 0) still_waits_ = ++polls < kMostPolls;
  }

  /// Arrives at all remaining meetings, so that nobody waits for a worker that has finished.
  FUSEMM_INLINE void leave() {
#pragma unroll 1
    while (met_ < meetings_) arrive();
  }

 private:
  static constexpr int kMostPolls = 300;
  /// Counters count up from this, which atomicMax sets. Almost any garbage in the workspace is less, so they
  /// need no clearing.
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
  bool still_waits_ = true;
};

}  // namespace fusemm::device
