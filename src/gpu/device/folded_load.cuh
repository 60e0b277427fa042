// A side input that an earlier kernel has left as partial sums, so that no kernel need run between the two.
#pragma once

#include "gpu/device/reduction_ports.cuh"

namespace fusemm::device {

/// It varies along one axis at most. The lanes that need the same element share out its partial sums. The two
/// words after its address are the number of partial sums, and a factor on their total.
template <class Spec, class Source>
struct FoldedLoad : PortBase<Spec> {
  using Here = typename PortBase<Spec>::Here;

  FUSEMM_INLINE void begin(Here here) {
    next_ = (kByRow ? here.coord.column.lane : here.coord.row.lane) * kVector;
    remaining_ = slots(here);
    idle_steps_ = 0;
#pragma unroll
    for (f32& sum : sums_) sum = 0;
    if constexpr (kOverlaps) {
      load(here, held_);
    } else {
      add_the_rest(here);
    }
  }

  FUSEMM_INLINE void step(Here here) {
    if constexpr (kOverlaps) {
      if (remaining_ <= kHeld * kStride || ++idle_steps_ % kStepsForALoad != 0) return;
      add(here, held_);
      load(here, held_);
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
  /// Without ping-pong nothing hides the epilogue, so the sums are loaded during the main loop if registers
  /// allow.
  static constexpr bool kOverlaps = kShape.consumers == 1 && kShape.accumulators() + kCount * kVector <= 136;
  static constexpr int kStepsForALoad = 3;
  /// The vectors of each element that are in flight together: during the main loop, and otherwise.
  static constexpr int kHeld =
      tile::smaller(tile::larger((64 - kShape.accumulators()) / (kCount * kVector), 1), 4);
  static constexpr int kGroup = kShape.accumulators() > 64 ? 1 : tile::larger(8 / kCount, 1);
  using Run = Vector<f32, kVector>;

  static FUSEMM_INLINE int slots(Here here) { return here.params.words[Source::kRef.slot + 1]; }

  /// Rows, columns and slots past the end are clamped to the last, since a test would cost a branch.
  template <int kRounds>
  FUSEMM_INLINE void load(Here here, Run (&runs)[kRounds][kCount]) const {
    using Index = typename Spec::Index;
    const Index last = tile::larger<Index>((kByRow ? here.rows.end : here.columns.end) - 1, 0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int block = i / kAxis.per_block();
      const Index own =
          kByRow ? here.row(block, i % kAxis.per_block()) : here.column(block, i % kAxis.per_block());
      const Index at = tile::smaller(own, last);
      const f32* const first = Source::base(here.params) + Source::offset(here.params, here.batch, at, at);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int slot = tile::smaller(next_ + round * kStride, (slots(here) - 1) & -kVector);
        runs[round][i] = *reinterpret_cast<const Run*>(first + slot);
      }
    }
  }

  /// Leaves out the padding at the end of the last vector.
  template <int kRounds>
  FUSEMM_INLINE void add(Here here, const Run (&runs)[kRounds][kCount]) {
#pragma unroll
    for (int index = 0; index < kRounds * kVector; ++index) {
      const bool exists = next_ + index / kVector * kStride + index % kVector < slots(here);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sums_[i] = exists ? sums_[i] + runs[index / kVector][i].at[index % kVector] : sums_[i];
    }
    next_ += kRounds * kStride;
    remaining_ -= kRounds * kStride;
  }

  FUSEMM_INLINE void add_the_rest(Here here) {
#pragma unroll 1
    while (remaining_ > 0) {
      Run group[kGroup][kCount];
      load(here, group);
      add(here, group);
    }
    constexpr int kLanes = kShape.map.columns.lanes;
    const f32 factor = scalar<f32>(here.params, Source::kRef.slot + 2);
#pragma unroll
    for (f32& sum : sums_)
      sum = across_lanes<reducer::sum<f32>>(sum, kByRow ? 1 : kLanes, kByRow ? kLanes : tile::kWarpSize) *
            factor;
  }

  f32 sums_[kCount];
  Run held_[kHeld][kCount];
  int next_;       ///< The lane's first slot that is not yet added.
  int remaining_;  ///< Slots that the warp has yet to add.
  int idle_steps_;
};

}  // namespace fusemm::device
