// Kernels whose threads work alone: no product, the naive product, and the sum of a K split's parts.
#pragma once

#include "gpu/device/main_loop.cuh"

namespace fusemm::device {

/// Runs the epilogue on what fill(item, row, column, accumulators) leaves for a thread's first element.
template <class Spec, class Program, class Fill>
FUSEMM_INLINE void run_alone(const typename Spec::Params& params, Fill fill) {
  const int warp = warp_index();
  Epilogue<Spec, Program> epilogue(params, warp);
  if constexpr (Spec::kShape.prefetches) {
    if (Item<Spec> first; make_scheduler<Spec>(params).next(first)) epilogue.warm(first);
  }
  wait_for_earlier_kernels<!Spec::kIsPrologue>();
  auto scheduler = make_scheduler<Spec>(params);
  for (Item<Spec> item; scheduler.next(item);) {
    epilogue.begin(item);
    Accumulators<Spec> accumulators = {};
    const ThreadContext<Spec> here{params, warp, epilogue.coord(), item.batch, item.rows, item.columns};
    const auto row = here.row(0, 0);
    const auto column = here.column(0, 0);
    if (here.has_row(row) && here.has_column(column)) fill(item, row, column, accumulators);
    epilogue.end(item, accumulators);
  }
}

template <class Spec, class Program>
struct PointwiseKernel {
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    run_alone<Spec, Program>(params, [](auto&&...) {});
  }
};

/// One output for each thread, and one k at a time.
template <class Spec, class Program>
struct NaiveKernel {
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    run_alone<Spec, Program>(params, [&](const Item<Spec>& item, auto row, auto column, auto& accumulators) {
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, auto range) {
        using Left = Tensor<typename Segment::Left::Element, Segment::Left::kLoader.tensor>;
        using Right = Tensor<typename Segment::Right::Element, Segment::Right::kLoader.tensor>;
        using LeftLookup = IndexReader<Spec, Segment::Left::kLoader.lookup>;
        using RightLookup = IndexReader<Spec, Segment::Right::kLoader.lookup>;
        for (auto k = range.first; range.begin < range.end && k < range.first + range.k; ++k) {
          const i64 left =
              Left::offset(params, item.batch, row, k) + LeftLookup::offset(params, item.batch, row, k);
          const i64 right = Right::offset(params, item.batch, column, k) +
                            RightLookup::offset(params, item.batch, column, k);
          const auto a = widen(Left::base(params)[left]);
#pragma unroll
          for (int panel = 0; panel < Spec::kShape.right_panels; ++panel) {
            const auto b = widen(Right::base(params, panel)[right]);
            accumulators[0][panel] = op::fma(a, b, accumulators[0][panel]);
          }
        }
        rescale<Spec, Segment>(params, range, accumulators);
      });
    });
  }
};

/// The second kernel of a K split with many parts, which the whole GPU adds faster than one warp could.
/// `Parts` holds each as a batch of its own, in rows that are padded to whole vectors. A thread adds one
/// vector.
template <class Spec, class Program>
struct SumOfPartsKernel {
  using Parts = typename Spec::Parts;
  using Run = Vector<typename Spec::Accumulator, Spec::kShape.map.columns.vector>;
  static constexpr int kVector = Spec::kShape.map.columns.vector;
  static constexpr int kPanels = Spec::kShape.right_panels;
  /// The parts whose loads are in flight together.
  static constexpr int kGroup = Spec::kShape.tile_k;
  static_assert(Spec::kShape.map.rows.per_thread() == 1 && Spec::kShape.map.columns.per_thread() == kVector);

  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    run_alone<Spec, Program>(params, [&](const Item<Spec>& item, auto row, auto column, auto& accumulators) {
      const auto parts = static_cast<int>(params.grid.segments[0].k);
      for (int first = 0; first < parts; first += kGroup) {
        Run runs[kGroup][kPanels];
#pragma unroll
        for (int index = 0; index < kGroup * kPanels; ++index) {
          const int part = first + index / kPanels;
          const auto* address = Parts::base(params, index % kPanels) +
                                Parts::offset(params, item.batch * parts + part, row, column);
          runs[index / kPanels][index % kPanels] =
              part < parts ? *reinterpret_cast<const Run*>(address) : Run{};
        }
#pragma unroll
        for (int index = 0; index < kGroup * kPanels * kVector; ++index) {
          auto& sum = accumulators[0][index % (kPanels * kVector)];
          sum = op::add(sum, runs[index / kVector / kPanels][index / kVector % kPanels].at[index % kVector]);
        }
      }
    });
  }
};

}  // namespace fusemm::device
