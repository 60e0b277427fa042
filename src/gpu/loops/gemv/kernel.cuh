// The main loop for a few columns, where reading the left operand is all the work. Each element of it goes
// from global memory to the one thread that multiplies it. The block then adds its threads' sums, and its
// first warp runs the epilogue with a row in each lane.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/epilogue.cuh"
#include "gpu/device/vector_loader.cuh"

namespace fusemm::device {

template <class Spec, class Program>
class GemvKernel {
 public:
  using Params = typename Spec::Params;

  static FUSEMM_INLINE void run(const Params& params) {
    wait_for_earlier_kernels();
    const int warp = warp_index();
    Epilogue<Spec, Program> epilogue(params, 0);
    tile::Scheduler scheduler = make_scheduler<Spec>(params);
    for (tile::WorkItem item; scheduler.next(item);) {
      if (warp == 0) epilogue.begin(item);
      ThreadSums mine = {};
      multiply(params, item, mine);
      share(mine, warp);
      __syncthreads();
      Accumulators<Spec> sums = {};
      if (warp == 0) collect(sums);
      __syncthreads();
      if (warp == 0) epilogue.end(item, sums);
    }
  }

 private:
  using Index = typename Spec::Index;
  using Accumulator = typename Spec::Accumulator;
  using Right = typename Spec::Right;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::Decoding kDecoding = kShape.decoding;
  static constexpr bool kDecodes = kDecoding.code != Code::none;
  /// A coded operand's elements are bytes.
  static constexpr int kPerElement = kDecodes ? 8 / kDecoding.code_bits() : 1;
  using Reader = OperandReader<Spec, typename Spec::Left, tile::kWarpSize, kShape.tile_k / kPerElement,
                               kShape.warps_k * tile::kWarpSize>;
  static constexpr bool kTransposed = Reader::kTransposed;
  static constexpr int kPanels = kShape.left_panels;
  static constexpr int kColumns = kShape.tile_columns();
  static constexpr int kPasses = Reader::kCopy.passes();
  static constexpr int kVector = Reader::kVector;
  /// A thread's passes and the elements of its vectors run one along K and the other down the rows.
  static constexpr int kRows = kTransposed ? kVector : kPasses;
  static constexpr int kDepth = kTransposed ? kPasses : kVector * kPerElement;
  /// This many of a thread's codes are sure to share a scale.
  static constexpr int kRun = kDecodes ? 8 : kDepth;
  /// Steps whose loads are in flight together.
  static constexpr int kGroup = kDecodes ? 1 : tile::larger(4 / kPanels / (kColumns > 2 ? 2 : 1), 1);

  using ThreadSums = Accumulator[kPanels][kRows][kColumns];

  struct Fetched {
    Words<Vector<typename Reader::T, kVector>> left[kPanels][kPasses];
    Words<Vector<typename Right::Element, Right::kRef.vector>> right[kColumns][kDepth / Right::kRef.vector];
    f32 scales[kPanels][kRows][kDepth / kRun];
    f32 zero_points[kPanels][kRows][kDepth / kRun];
  };

  /// Where in the step the thread's element `d` along K lies.
  static FUSEMM_INLINE int depth_at(int d) {
    if constexpr (kPerElement == 2)
      return lane_index() / 4 * 128 + d / 8 * 32 + d / 2 % 4 * 8 + lane_index() % 4 * 2 + d % 2;
    return kTransposed ? Reader::point(d).k : Reader::point(0).k + d;
  }

  static FUSEMM_INLINE void multiply(const Params& params, const tile::WorkItem& item, ThreadSums& sums) {
    const Reader reader(params, item.batch, item.tile_row, params.grid.rows);
    int step = item.k_begin;
    const auto single_steps = [&](int end) {
#pragma unroll 1
      for (; step < end; ++step) accumulate(sums, fetch(params, item, reader, KStep<Spec>::at(params, step)));
    };
    // The steps that do not fill a group go first, and take the one with a mask.
    single_steps(item.k_begin + (item.k_end - item.k_begin - 1) % kGroup + 1);
#pragma unroll 1
    for (; step < item.k_end; step += kGroup) {
      Fetched group[kGroup];
#pragma unroll
      for (int index = 0; index < kGroup; ++index) {
        group[index] = fetch(params, item, reader, KStep<Spec>::whole(step + index));
      }
#pragma unroll
      for (const Fetched& fetched : group) accumulate(sums, fetched);
    }
  }

  static FUSEMM_INLINE Fetched fetch(const Params& params, const tile::WorkItem& item, const Reader& reader,
                                     KStep<Spec> step) {
    using Run = Vector<typename Right::Element, Right::kRef.vector>;
    Fetched fetched;
    // Rows of codes are padded to whole runs of 128.
    const int depth = kDecodes ? (step.depth + 127) / 128 * 128 / kPerElement : step.depth;
#pragma unroll
    for (int index = 0; index < kPanels * kPasses; ++index) {
      fetched.left[index / kPasses][index % kPasses] =
          reader.load(index / kPasses, index % kPasses, step.offset / kPerElement, depth);
    }
    if constexpr (kDecoding.left_scales)
      fetch_table<typename Spec::LeftScales>(fetched.scales, params, item, step);
    if constexpr (kDecoding.zero_points)
      fetch_table<typename Spec::ZeroPoints>(fetched.zero_points, params, item, step);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const Index column = Index{item.tile_column} * kColumns + j;
#pragma unroll
      for (int d = 0; d < kDepth; d += Right::kRef.vector) {
        const int k = depth_at(d);
        const bool inside = column < params.grid.columns && (step.depth == kShape.tile_k || k < step.depth);
        const auto* address =
            Right::base(params) + Right::offset(params, item.batch, column, step.offset + k);
        fetched.right[j][d / Right::kRef.vector] = inside ? load_words<Run>(address) : Words<Run>{};
      }
    }
    return fetched;
  }

  template <class Table>
  static FUSEMM_INLINE void fetch_table(f32 (&values)[kPanels][kRows][kDepth / kRun], const Params& params,
                                        const tile::WorkItem& item, KStep<Spec> step) {
#pragma unroll
    for (int index = 0; index < kPanels * kRows; ++index) {
      const Index row = Index{item.tile_row} * tile::kWarpSize + Reader::point(index % kRows).row;
#pragma unroll
      for (int d = 0; d < kDepth; d += kRun) {
        const i64 offset =
            Table::offset(params, item.batch, row, (step.offset + depth_at(d)) / kDecoding.part_depth);
        const bool inside = row < params.grid.rows && depth_at(d) < step.depth;
        values[index / kRows][index % kRows][d / kRun] =
            inside ? Table::base(params, index / kRows)[offset] : 0;
      }
    }
  }

  static FUSEMM_INLINE Accumulator left_value(const Fetched& fetched, int panel, int i, int d) {
    if constexpr (kDecodes) {
      const int shift = kPerElement == 2 ? d % 2 * 16 + d / 2 % 4 * 4 : d % 4 * 8;
      f32 value = code_value<kDecoding.code>(fetched.left[panel][i].at[d / 4 / kPerElement], shift);
      if constexpr (kDecoding.zero_points) value -= fetched.zero_points[panel][i][d / kRun];
      return kDecoding.left_scales ? value * fetched.scales[panel][i][d / kRun] : value;
    } else {
      return element_of<typename Reader::T>(fetched.left[panel][kTransposed ? d : i], kTransposed ? i : d);
    }
  }

  static FUSEMM_INLINE void accumulate(ThreadSums& sums, const Fetched& fetched) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll
      for (int index = 0; index < kPanels * kRows; ++index) {
        const int panel = index / kRows;
        const int i = index % kRows;
        const Accumulator a = left_value(fetched, panel, i, d);
#pragma unroll
        for (int j = 0; j < kColumns; ++j) {
          const Accumulator b = element_of<typename Right::Element>(fetched.right[j][d / Right::kRef.vector],
                                                                    d % Right::kRef.vector);
          sums[panel][i][j] = op::fma(a, b, sums[panel][i][j]);
        }
      }
    }
  }

  /// Lanes that differ only in these bits hold different rows.
  static constexpr int kRowLanes = kTransposed ? tile::kWarpSize / kVector : 1;
  /// The warps that hold sums of any one row.
  static constexpr int kOwners = kTransposed ? kShape.warps_k : 1;

  static FUSEMM_INLINE Accumulator& cell(int owner, int panel, int row, int column) {
    const int index = ((owner * kPanels + panel) * kColumns + column) * tile::kWarpSize + row;
    return shared_at<Accumulator>(index * sizeof(Accumulator));
  }

  static FUSEMM_INLINE void share(const ThreadSums& sums, int warp) {
#pragma unroll
    for (int index = 0; index < kPanels * kRows * kColumns; ++index) {
      const int panel = index / kColumns / kRows;
      const int i = index / kColumns % kRows;
      const int j = index % kColumns;
      Accumulator sum = sums[panel][i][j];
#pragma unroll
      for (int mask = kRowLanes; mask < tile::kWarpSize; mask *= 2) sum = op::add(sum, exchange(sum, mask));
      const int row = kTransposed ? Reader::point(0).row + i : Reader::point(i).row;
      if (lane_index() < kRowLanes) cell(warp % kOwners, panel, row, j) = sum;
    }
  }

  static FUSEMM_INLINE void collect(Accumulators<Spec>& sums) {
    for (int owner = 0; owner < kOwners; ++owner) {
      each_accumulator<Spec>([&](int panel, int j) {
        sums[panel][j] = op::add(sums[panel][j], cell(owner, panel, lane_index(), j));
      });
    }
  }
};

}  // namespace fusemm::device
