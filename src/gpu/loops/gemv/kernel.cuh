// The main loop for a few columns, where reading the left operand is all the work. Each element of it goes
// from global memory to the one thread that multiplies it. The block then adds its threads' partial sums, and
// its first warp runs the epilogue with a row in each lane.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/vector_loader.cuh"

namespace fusemm::device {

template <class Spec, class Segment>
class GemvMultiplier {
 public:
  using Params = typename Spec::Params;
  using Index = typename Spec::Index;

  /// Adds to the accumulators of the first warp.
  static FUSEMM_INLINE void run(const Params& params, const Item<Spec>& item, tile::KRange<Index> range,
                                int warp, Accumulators<Spec>& accumulators) {
    Partials mine = {};
    multiply(params, item, range, mine);
    share(mine, warp);
    __syncthreads();
    if (warp == 0) collect(accumulators);
    __syncthreads();
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  using Left = typename Segment::Left;
  using Copies = VectorCopies<Spec, Left>;
  using Right = Tensor<typename Segment::Right::Element, Segment::Right::kLoader.tensor>;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kDecodes = kShape.code != Code::none;
  /// A coded operand's elements are bytes.
  static constexpr int kPerElement = kDecodes ? 8 / bits_of(kShape.code) : 1;
  static constexpr bool kTransposed = Left::kLoader.transposed;
  static constexpr int kPanels = kShape.left_panels;
  static constexpr int kColumns = kShape.tile_columns();
  static constexpr int kPasses = Copies::kPasses;
  static constexpr int kVector = Copies::kVector;
  /// A thread's vectors run along K and its passes down the rows, or the reverse if the operand is
  /// transposed.
  static constexpr int kRows = kTransposed ? kVector : kPasses;
  static constexpr int kThreadK = kTransposed ? kPasses : kVector * kPerElement;
  /// This many of a thread's codes are sure to share a scale.
  static constexpr int kRun = !kDecodes ? kThreadK : kPerElement == 2 && Left::kScales.group < 32 ? 4 : 8;
  /// Steps whose loads are in flight together.
  static constexpr int kGroup = kDecodes ? 1 : tile::larger(4 / kPanels / (kColumns > 2 ? 2 : 1), 1);

  using Partials = Accumulator[kPanels][kRows][kColumns];

  struct Fetched {
    typename Copies::Fetched left[kPanels][kPasses];
    Words<Vector<typename Right::Element, Right::kRef.vector>> right[kColumns][kThreadK / Right::kRef.vector];
    f32 scales[kPanels][kRows][kThreadK / kRun];
    f32 zero_points[kPanels][kRows][kThreadK / kRun];
  };

  /// Where in the step the thread's element `d` along K lies.
  static FUSEMM_INLINE int k_at(int d) {
    if constexpr (kPerElement == 2)
      return lane_index() / 4 * 128 + d / 8 * 32 + d / 2 % 4 * 8 + lane_index() % 4 * 2 + d % 2;
    return kTransposed ? Copies::point(d).k : Copies::point(0).k + d;
  }

  static FUSEMM_INLINE void multiply(const Params& params, const Item<Spec>& item, tile::KRange<Index> range,
                                     Partials& partials) {
    const Copies copies(params, item.batch, item.rows);
    int step = range.begin;
    const auto single_steps = [&](int end) {
#pragma unroll 1
      for (; step < end; ++step)
        accumulate(partials, fetch(params, item, copies, range.remainder_first(step, kShape.tile_k)));
    };
    // The first steps go one by one, until whole groups are left. They include K's remainder, the only step
    // with a mask.
    single_steps(range.begin + (range.end - range.begin - 1) % kGroup + 1);
#pragma unroll 1
    for (; step < range.end; step += kGroup) {
      Fetched group[kGroup];
#pragma unroll
      for (int index = 0; index < kGroup; ++index) {
        group[index] = fetch(params, item, copies, range.after_remainder(step + index, kShape.tile_k));
      }
#pragma unroll
      for (const Fetched& fetched : group) accumulate(partials, fetched);
    }
  }

  static FUSEMM_INLINE Fetched fetch(const Params& params, const Item<Spec>& item, const Copies& copies,
                                     tile::KStep<Index> step) {
    using Run = Vector<typename Right::Element, Right::kRef.vector>;
    Fetched fetched;
#pragma unroll
    for (int index = 0; index < kPanels * kPasses; ++index) {
      copies.load(fetched.left[index / kPasses][index % kPasses] = {}, index / kPasses, index % kPasses,
                  step);
    }
    if constexpr (Left::kScales.exists()) fetch_table<Left::kScales>(fetched.scales, params, item, step);
    if constexpr (Left::kZeroPoints.exists())
      fetch_table<Left::kZeroPoints>(fetched.zero_points, params, item, step);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const Index column = item.columns.first + j;
#pragma unroll
      for (int d = 0; d < kThreadK; d += Right::kRef.vector) {
        const int k = k_at(d);
        const bool inside = column < item.columns.end && (step.count == kShape.tile_k || k < step.count);
        const auto* address = Right::base(params) + Right::offset(params, item.batch, column, step.first + k);
        if (inside)
          address += IndexReader<Spec, Segment::Right::kLoader.lookup>::offset(params, item.batch, column,
                                                                               step.first + k);
        fetched.right[j][d / Right::kRef.vector] = inside ? load_words<Run>(address) : Words<Run>{};
      }
    }
    return fetched;
  }

  template <tile::TableLoader kTable>
  static FUSEMM_INLINE void fetch_table(f32 (&values)[kPanels][kRows][kThreadK / kRun], const Params& params,
                                        const Item<Spec>& item, tile::KStep<Index> step) {
    using Table = Tensor<u32, kTable.tensor>;
    constexpr tile::TableLoader kLocal = kTable;
#pragma unroll
    for (int index = 0; index < kPanels * kRows; ++index) {
      const Index row = item.rows.first + Copies::point(index % kRows).row;
#pragma unroll
      for (int d = 0; d < kThreadK; d += kRun) {
        const i64 offset = Table::offset(params, item.batch, row, (step.first + k_at(d)) / kLocal.part_k);
        const bool inside = row < item.rows.end && k_at(d) < step.count;
        values[index / kRows][index % kRows][d / kRun] =
            inside ? table_value<kLocal.type>(Table::base(params, index / kRows)[offset],
                                              kLocal.shift(step.first, k_at(d)))
                   : 0;
      }
    }
  }

  static FUSEMM_INLINE Accumulator left_value(const Fetched& fetched, int panel, int i, int d) {
    if constexpr (kDecodes) {
      const int shift = kPerElement == 2 ? d % 2 * 16 + d / 2 % 4 * 4 : d % 4 * 8;
      f32 value = code_value<kShape.code>(fetched.left[panel][i].at[d / 4 / kPerElement], shift);
      if constexpr (Left::kZeroPoints.exists()) value -= fetched.zero_points[panel][i][d / kRun];
      return Left::kScales.exists() ? value * fetched.scales[panel][i][d / kRun] : value;
    } else {
      return element_of<typename Copies::T>(fetched.left[panel][kTransposed ? d : i], kTransposed ? i : d);
    }
  }

  static FUSEMM_INLINE void accumulate(Partials& partials, const Fetched& fetched) {
#pragma unroll
    for (int d = 0; d < kThreadK; ++d) {
#pragma unroll
      for (int index = 0; index < kPanels * kRows; ++index) {
        const int panel = index / kRows;
        const int i = index % kRows;
        const Accumulator a = left_value(fetched, panel, i, d);
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          const Accumulator b = element_of<typename Right::Element>(fetched.right[j][d / Right::kRef.vector],
                                                                    d % Right::kRef.vector);
          partials[panel][i][j] = op::fma(a, b, partials[panel][i][j]);
        }
      }
    }
  }

  /// Lanes that differ only in these bits hold different rows.
  static constexpr int kRowLanes = kTransposed ? tile::kWarpSize / kVector : 1;
  /// The warps that hold partial sums of any one row.
  static constexpr int kOwners = kTransposed ? kShape.warps_k : 1;

  static FUSEMM_INLINE Accumulator& cell(int owner, int panel, int row, int column) {
    const int index = ((owner * kPanels + panel) * kColumns + column) * tile::kWarpSize + row;
    return shared_at<Accumulator>(index * sizeof(Accumulator));
  }

  static FUSEMM_INLINE void share(const Partials& partials, int warp) {
#pragma unroll
    for (int index = 0; index < kPanels * kRows * kColumns; ++index) {
      const int panel = index / kColumns / kRows;
      const int i = index / kColumns % kRows;
      const int j = index % kColumns;
      Accumulator sum = partials[panel][i][j];
#pragma unroll
      for (int mask = kRowLanes; mask < tile::kWarpSize; mask *= 2) sum = op::add(sum, exchange(sum, mask));
      const int row = kTransposed ? Copies::point(0).row + i : Copies::point(i).row;
      if (lane_index() < kRowLanes) cell(warp % kOwners, panel, row, j) = sum;
    }
  }

  static FUSEMM_INLINE void collect(Accumulators<Spec>& accumulators) {
    for (int owner = 0; owner < kOwners; ++owner) {
      each_accumulator<Spec>([&](int panel, int j) {
        accumulators[panel][j] = op::add(accumulators[panel][j], cell(owner, panel, lane_index(), j));
      });
    }
  }
};

template <class Spec, class Program>
struct GemvKernel {
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    wait_for_earlier_kernels();
    const int warp = warp_index();
    Epilogue<Spec, Program> epilogue(params, 0);
    auto scheduler = make_scheduler<Spec>(params);
    for (Item<Spec> item; scheduler.next(item);) {
      if (warp == 0) epilogue.begin(item);
      Accumulators<Spec> accumulators = {};
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, auto range) {
        if (!Spec::kShape.empty_ranges || range.begin < range.end)
          GemvMultiplier<Spec, Segment>::run(params, item, range, warp, accumulators);
        rescale<Spec, Segment>(params, range, accumulators);
      });
      if (warp == 0) epilogue.end(item, accumulators);
    }
  }
};

}  // namespace fusemm::device
