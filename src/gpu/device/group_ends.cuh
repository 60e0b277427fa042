// The ends of the groups, as the schedulers read them.
#pragma once

#include "gpu/device/lookup.cuh"
#include "gpu/tile/group_scheduler.hpp"

namespace fusemm::device {

template <class Spec>
struct GroupEnds {
  using Ends = IndexReader<Spec, Spec::kLookup>;
  using Index = typename Spec::Index;
  const typename Spec::Params& params;

  FUSEMM_INLINE i64 operator()(int group, i64 least) const {
    const i64 end = *Ends::entry(params, group, 0, 0);
    if (end < least || end > extent()) Ends::fail(params, end);
    return end;
  }

  /// By a whole warp. Passes the groups whose tiles all come before the cursor's, with one for each lane: to
  /// take 128 groups one by one costs as much as a short product. It stops before a bad end, and leaves the
  /// report to operator().
  FUSEMM_INLINE void skip(tile::GroupCursor<Index>& at, Index tile_length, u32 tiles_across) const {
    for (int passed = tile::kWarpSize; passed == tile::kWarpSize;) {
      const Index end = end_if_in_range(at.group + 1 + lane_index());
      const Index before = __shfl_up_sync(kAllLanes, end, 1);
      const Index length = end - (lane_index() == 0 ? at.end : before);
      const u32 tiles =
          running_sum(static_cast<u32>((length + tile_length - 1) / tile_length) * tiles_across);
      const bool stops = length < 0 || tiles > static_cast<u32>(at.turn);
      passed = __clz(__brev(__ballot_sync(kAllLanes, stops)));
      if (passed == 0) return;
      at.group += passed;
      at.end = __shfl_sync(kAllLanes, end, passed - 1);
      at.turn -= __shfl_sync(kAllLanes, tiles, passed - 1);
    }
  }

 private:
  FUSEMM_INLINE i64 extent() const { return static_cast<i64>(params.words[Ends::ref().extent_slot()]); }

  /// Else -1.
  FUSEMM_INLINE Index end_if_in_range(int group) const {
    const i64 end =
        group < params.grid.groups.count ? static_cast<i64>(*Ends::entry(params, group, 0, 0)) : -1;
    return end >= 0 && end <= extent() ? static_cast<Index>(end) : -1;
  }
};

}  // namespace fusemm::device
