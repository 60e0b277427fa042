// What all main loops share:
//
//   scheduler -> work item -> for each K segment: loader -> multiplier -> accumulators -> fix-up -> epilogue
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/group_ends.cuh"

namespace fusemm::device {

template <class Spec>
FUSEMM_INLINE auto make_scheduler(const typename Spec::Params& params) {
  using Index = typename Spec::Index;
  if constexpr (Spec::kShape.groups == tile::GroupAxis::none) {
    return tile::Scheduler<Index>(Spec::kShape, params.grid, Spec::block(params));
  } else if constexpr (Spec::kShape.groups == tile::GroupAxis::k) {
    return tile::RangeScheduler<Index, GroupEnds<Spec>>(Spec::kShape, params.grid, Spec::block(params),
                                                        {params});
  } else {
    return tile::GroupScheduler<Index, GroupEnds<Spec>>(Spec::kShape, params.grid, Spec::block(params),
                                                        {params});
  }
}

/// Finds the block's first item, and waits for the kernel before. With groups the wait comes first, since
/// that kernel may write their ends.
template <class Spec, class Scheduler>
FUSEMM_INLINE bool first_item(Scheduler& scheduler, Item<Spec>& item) {
  constexpr bool kReadsEnds = Spec::kShape.groups != tile::GroupAxis::none;
  if constexpr (kReadsEnds) wait_for_earlier_kernels();
  const bool exists = scheduler.next(item);
  if constexpr (!kReadsEnds) wait_for_earlier_kernels();
  return exists;
}

/// The generated `Left` and `Right` of a segment derive from this. Each adds its `kLoader`, and its tables.
template <class T>
struct LoadedOperand {
  using Element = T;
  static constexpr tile::TableLoader kScales{};
  static constexpr tile::TableLoader kZeroPoints{};
};

template <class First, class... Others>
struct SegmentList {
  /// Calls visit(segment, the item's range in it) for each, in order.
  template <class Params, class Index, class Visit>
  static FUSEMM_INLINE void each(const Params& params, const tile::WorkItem<Index>& item, Visit visit) {
    visit(First{}, item.range_in(params.grid.segments[0], sizeof...(Others) == 0));
    (visit(Others{}, item.range_in(params.grid.segments[Others::kIndex], false)), ...);
  }
  static constexpr int kLast = sizeof...(Others);
};

/// Calls visit(row, column) for each of a thread's accumulators.
template <class Spec, class Visit>
FUSEMM_INLINE void each_accumulator(Visit visit) {
#pragma unroll
  for (int row = 0; row < Spec::kShape.thread_rows(); ++row) {
#pragma unroll
    for (int column = 0; column < Spec::kShape.thread_columns(); ++column) visit(row, column);
  }
}

/// Multiplies the accumulators by the segment's scale, if it has one.
template <class Spec, class Segment>
FUSEMM_INLINE void rescale(const typename Spec::Params& params, tile::KRange<typename Spec::Index> range,
                           Accumulators<Spec>& accumulators) {
  if constexpr (Segment::kScaleSlot >= 0) {
    const bool applies = !Spec::kShape.empty_ranges || range.takes_scale();
    const auto scale = applies ? scalar<typename Spec::Accumulator>(params, Segment::kScaleSlot) : 1;
    each_accumulator<Spec>([&](int row, int column) { accumulators[row][column] *= scale; });
  }
}

}  // namespace fusemm::device
