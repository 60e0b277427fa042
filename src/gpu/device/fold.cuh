// The kernel that finishes a step's reductions.
#pragma once

#include "gpu/device/port.cuh"
#include "gpu/device/reducers.cuh"

namespace fusemm::device {

/// One block's share of one reduction. Outputs are numbered along the columns of `Target`.
template <class Reducer, class Partials, class Target, class Params>
FUSEMM_INLINE void fold_partials(const Params& params, const tile::FoldParams& fold) {
  using State = typename Reducer::State;
  const int thread = threadIdx.x;
  const int along = thread & (fold.width - 1);
  const int width_bits = __ffs(fold.width) - 1;
  const i64 output = i64{static_cast<int>(blockIdx.x) - fold.first_block} * fold.width + along;

  State state = Reducer::identity();
  if (output < fold.outputs) {
    const State* const partials = Partials::base(params) + output;
    const int stride = tile::kFoldThreads >> width_bits;
    // Loads go out in groups, so that their latencies overlap.
    constexpr int kGroup = 8;
    for (i64 slot = thread >> width_bits; slot < fold.slots; slot += kGroup * stride) {
      State group[kGroup];
#pragma unroll
      for (int index = 0; index < kGroup; ++index)
        group[index] = partials[tile::smaller(slot + index * stride, fold.slots - 1) * fold.outputs];
#pragma unroll
      for (int index = 0; index < kGroup; ++index)
        state =
            Reducer::combine(state, slot + index * stride < fold.slots ? group[index] : Reducer::identity());
    }
  }

  State* const states = &shared_at<State>(0);
  for (int half = tile::kFoldThreads / 2; half >= fold.width; half /= 2) {
    if (thread >= half && thread < 2 * half) states[thread] = state;
    __syncthreads();
    if (thread < half) state = Reducer::combine(state, states[thread + half]);
  }
  if (thread < fold.width && output < fold.outputs) {
    Target::base(params)[Target::offset(params, 0, i64{0}, output)] =
        narrow<typename Target::Element>(Reducer::finish(state, fold.count));
  }
}

}  // namespace fusemm::device
