// The kernel that finishes a step's reductions.
#pragma once

#include "gpu/device/port.cuh"
#include "gpu/device/reducers.cuh"

namespace fusemm::device {

/// Combines up to kGroup of `count` partial results with `state`, in order.
template <class Reducer, int kGroup, class State>
FUSEMM_INLINE State fold_group(State state, const State* first, i64 pitch, int count) {
  State group[kGroup];
#pragma unroll
  for (int index = 0; index < kGroup; ++index)
    group[index] = index < count ? first[index * pitch] : Reducer::identity();
#pragma unroll
  for (const State& partial : group) state = Reducer::combine(state, partial);
  return state;
}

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
    constexpr int kShortGroup = 8;
    constexpr int kLongGroup = tile::larger<int>(128 / sizeof(State), kShortGroup);
    i64 slot = thread >> width_bits;
    for (; slot + (kLongGroup - 1) * stride < fold.slots; slot += kLongGroup * stride)
      state = fold_group<Reducer, kLongGroup>(state, partials + slot * fold.outputs, stride * fold.outputs,
                                              kLongGroup);
    for (; slot < fold.slots; slot += kShortGroup * stride) {
      const auto further = static_cast<int>(fold.slots - 1 - slot) >> (__ffs(stride) - 1);
      state = fold_group<Reducer, kShortGroup>(state, partials + slot * fold.outputs, stride * fold.outputs,
                                               further + 1);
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
