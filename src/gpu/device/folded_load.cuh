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
    const int own = (kByRow ? here.coord.column.lane : here.coord.row.lane) * kVector;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i] = 0;
      if constexpr (kHolds) held_[i] = load(here, i, own);
    }
#pragma unroll 1
    for (int first = own + (kHolds ? kStride : 0); first < slots(here); first += kGroup * kStride) {
      Run runs[kGroup][kCount];
#pragma unroll
      for (int index = 0; index < kGroup * kCount; ++index)
        runs[index / kCount][index % kCount] = load(here, index % kCount, first + index / kCount * kStride);
#pragma unroll
      for (int index = 0; index < kGroup * kCount; ++index)
        add(here, index % kCount, first + index / kCount * kStride, runs[index / kCount][index % kCount]);
    }
    __syncwarp();
    if constexpr (!kHolds) finish_sums(here);
  }

  /// The program has one pass.
  FUSEMM_INLINE void start(Here here) {
    if constexpr (kHolds) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) add(here, i, here.coord.column.lane * kVector, held_[i]);
      finish_sums(here);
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
  /// Where no other warp would multiply meanwhile, the first vectors arrive during the main loop.
  static constexpr bool kHolds = kByRow && kVaries && kCount <= 2 && kShape.consumers == 1;
  /// The vectors of each element that are in flight together.
  static constexpr int kGroup = tile::larger(tile::smaller(16 / kCount, kByRow&& kVaries ? 2 : 8), 1);
  using Run = Vector<f32, kVector>;

  static FUSEMM_INLINE int slots(Here here) { return here.params.words[Source::kRef.slot + 1]; }

  static FUSEMM_INLINE Run load(Here here, int i, int first) {
    const auto row = here.row(i / kAxis.per_block(), i % kAxis.per_block());
    const auto column = here.column(i / kAxis.per_block(), i % kAxis.per_block());
    const bool exists =
        first < slots(here) && (!kVaries || (kByRow ? here.has_row(row) : here.has_column(column)));
    const f32* const address =
        Source::base(here.params) + Source::offset(here.params, here.batch, row, column) + first;
    return exists ? *reinterpret_cast<const Run*>(address) : Run{};
  }

  /// The last vector ends in padding.
  FUSEMM_INLINE void add(Here here, int i, int first, const Run& run) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) sums_[i] += first + v < slots(here) ? run.at[v] : 0;
  }

  FUSEMM_INLINE void finish_sums(Here here) {
    constexpr int kLanes = kShape.map.columns.lanes;
    const f32 share = scalar<f32>(here.params, Source::kRef.slot + 2);
#pragma unroll
    for (f32& sum : sums_)
      sum = across_lanes<reducer::sum<f32>>(sum, kByRow ? 1 : kLanes, kByRow ? kLanes : tile::kWarpSize) *
            share;
  }

  f32 sums_[kCount];
  Run held_[kCount];
};

}  // namespace fusemm::device
