// A side input that an earlier kernel has left as partial sums, so that no kernel need run between the two.
#pragma once

#include "gpu/device/reduction_ports.cuh"

namespace fusemm::device {

/// It varies along one axis at most. The lanes that need the same element share out its partial sums. The two
/// words after its address are their number, and a factor on their total.
template <class Spec, class Source>
struct FoldedLoad : PortBase<Spec> {
  using Here = typename PortBase<Spec>::Here;

  FUSEMM_INLINE void begin(Here here) {
    next_ = (kByRow ? here.coord.column.lane : here.coord.row.lane) * kVector;
    left_ = slots(here);
    idle_steps_ = 0;
#pragma unroll
    for (f32& sum : sums_) sum = 0;
    if constexpr (kOverlaps) {
      load(here, next_, held_);
    } else {
      add_the_rest(here);
    }
  }

  FUSEMM_INLINE void step(Here here) {
    if constexpr (kOverlaps) {
      if (left_ <= kStride || ++idle_steps_ % kStepsForALoad != 0) return;
      add(here, held_);
      load(here, next_, held_);
    }
  }

  /// The program has one pass.
  FUSEMM_INLINE void start(Here here) {
    if constexpr (kOverlaps) {
      add(here, held_);
      add_the_rest(here);
    }
  }

  FUSEMM_INLINE f32 get(Here, ElementCoord at) const {
    const int block = kByRow ? at.subtile.row_block : at.subtile.column_block;
    return sums_[(block * kAxis.per_block() + (kByRow ? at.row : at.column)) % kCount];
  }

 private:
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kByRow = Source::kRef.columns.count == 0;
  static constexpr bool kVaries = !kByRow || Source::kRef.rows.count > 0;
  static constexpr tile::AxisMap kAxis = kByRow ? kShape.map.rows : kShape.map.columns;
  static constexpr int kCount = kVaries ? kAxis.per_thread() : 1;
  static constexpr int kVector = tile::kPartialSumVector;
  static constexpr int kStride = tile::kWarpSize / kAxis.lanes * kVector;
  /// Where no other warp would multiply meanwhile, the sums arrive during the main loop, a vector at a time.
  static constexpr bool kOverlaps = kShape.consumers == 1 && kShape.accumulators() + kCount * kVector <= 136;
  static constexpr int kStepsForALoad = 3;
  /// The vectors of each element that are otherwise in flight together.
  static constexpr int kGroup = kShape.accumulators() > 64 ? 1 : tile::larger(8 / kCount, 1);
  using Run = Vector<f32, kVector>;

  static FUSEMM_INLINE int slots(Here here) { return here.params.words[Source::kRef.slot + 1]; }

  static FUSEMM_INLINE void load(Here here, int first, Run (&runs)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto row = here.row(i / kAxis.per_block(), i % kAxis.per_block());
      const auto column = here.column(i / kAxis.per_block(), i % kAxis.per_block());
      const bool exists =
          first < slots(here) && (!kVaries || (kByRow ? here.has_row(row) : here.has_column(column)));
      const f32* const address =
          Source::base(here.params) + Source::offset(here.params, here.batch, row, column) + first;
      runs[i] = exists ? *reinterpret_cast<const Run*>(address) : Run{};
    }
  }

  /// The last vector ends in padding.
  FUSEMM_INLINE void add(Here here, const Run (&runs)[kCount]) {
#pragma unroll
    for (int index = 0; index < kCount * kVector; ++index)
      sums_[index / kVector] +=
          next_ + index % kVector < slots(here) ? runs[index / kVector].at[index % kVector] : 0;
    next_ += kStride;
    left_ -= kStride;
  }

  FUSEMM_INLINE void add_the_rest(Here here) {
#pragma unroll 1
    while (left_ > 0) {
      Run group[kGroup][kCount];
#pragma unroll
      for (int index = 0; index < kGroup; ++index) load(here, next_ + index * kStride, group[index]);
#pragma unroll
      for (const auto& runs : group) add(here, runs);
    }
    constexpr int kLanes = kShape.map.columns.lanes;
    const f32 factor = scalar<f32>(here.params, Source::kRef.slot + 2);
#pragma unroll
    for (f32& sum : sums_)
      sum = across_lanes<reducer::sum<f32>>(sum, kByRow ? 1 : kLanes, kByRow ? kLanes : tile::kWarpSize) *
            factor;
  }

  f32 sums_[kCount];
  Run held_[kCount];
  int next_;  ///< The lane's first slot that is not yet added.
  int left_;  ///< Slots that the warp has yet to add.
  int idle_steps_;
};

}  // namespace fusemm::device
