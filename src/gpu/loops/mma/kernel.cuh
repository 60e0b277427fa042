// The main loop on warp-level tensor cores, for compute capability 8.0 and up. cp.async keeps several
// swizzled stages in flight, and each warp loads its next fragments while it multiplies the present ones.
#pragma once

#include "gpu/loops/mma/fragments.cuh"

namespace fusemm::device {

template <class Spec, class Segment>
struct MmaMultiplier {
  using Index = typename Spec::Index;
  using T = typename Segment::Right::Element;
  static constexpr tile::Shape kShape = Spec::kShape;
  using Left = Either<kShape.code != Code::none, DecodedFragments<Spec, Segment>,
                      PlainFragments<typename Segment::Left, kShape.map.rows, false>>;
  using Right = PlainFragments<typename Segment::Right, kShape.map.columns, true>;
  static constexpr int kWarpK = kShape.tile_k / kShape.warps_k;
  static constexpr int kSlices = kWarpK / mma::Fragment<T>::kK;
  /// Whether the right fragments are double-buffered too. Without ldmatrix each word needs an address
  /// register, and two sets then do not fit beside many accumulators.
  static constexpr bool kHoldsTwoRights =
      Left::kByMatrices || Right::kByMatrices || sizeof(Accumulators<Spec>) <= 256;
  static_assert(kSlices % 2 == 0, "fragments alternate between two sets of registers");

  struct Fragments {
    mma::Fragment<T> left[Left::kFragments];
    mma::Fragment<T> right[Right::kFragments];
  };

  static FUSEMM_INLINE void multiply(const typename Spec::Params& params, const Item<Spec>& item,
                                     tile::KRange<Index> range, const tile::ThreadCoord& coord, int warp_k,
                                     Accumulators<Spec>& accumulators) {
    const VectorCopies<Spec, typename Segment::Left> left(params, item.batch, item.rows);
    const VectorCopies<Spec, typename Segment::Right> right(params, item.batch, item.columns);
    Ring<kShape.stages> writing;
    const auto fetch = [&](int step, tile::KStep<Index> ks) {
      if (step < range.end) {
        left.fetch(writing.slot, ks);
        if constexpr (kShape.table_bytes > 0) {
          Left::tables(writing.slot)
              .template fetch<kShape.warps() * tile::kWarpSize>(params, item, ks.first, range.k, threadIdx.x);
        }
        right.fetch(writing.slot, ks);
      }
      commit_copies();
      writing.advance();
    };
    Ring<kShape.stages> reading;
    Fragments fragments[2];
    const auto k_of = [&](int slice) { return warp_k * kWarpK + slice * mma::Fragment<T>::kK; };
    int next_step = range.begin;
    u32 first = 0;
    const auto read_left = [&](int slice) {
      if (slice == 0) {
        first = range.remainder_first(next_step++, kShape.tile_k).first;
        wait_for_copies<kShape.stages - 2>();
        __syncthreads();
      }
      Left::read(fragments[slice % 2].left, reading.slot, first, k_of(slice), coord.row.warp);
    };
    const auto read_right = [&](int slice) {
      Right::read(fragments[slice % 2].right, reading.slot, first, k_of(slice), coord.column.warp);
      if (slice == kSlices - 1) reading.advance();
    };

#pragma unroll 1
    for (int step = range.begin; step < range.begin + kShape.stages - 1; ++step) {
      fetch(step, range.remainder_first(step, kShape.tile_k));
    }
    read_left(0);
    read_right(0);
    Accumulators<Spec> chunk = {};
    Accumulators<Spec>& target = kShape.chunk_steps > 0 ? chunk : accumulators;
#pragma unroll 1
    for (int step = range.begin; step < range.end; ++step) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int next = (slice + 1) % kSlices;
        read_left(next);
        if constexpr (kHoldsTwoRights) read_right(next);
        const int ahead = step + kShape.stages - 1;
        if (slice == 0) fetch(ahead, range.after_remainder(ahead, kShape.tile_k));
        accumulate(target, fragments[slice % 2]);
        if constexpr (!kHoldsTwoRights) read_right(next);
      }
      if constexpr (kShape.chunk_steps > 0) {
        if ((step + 1) % kShape.chunk_steps == 0 || step + 1 == range.end) flush(chunk, accumulators);
      }
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  static FUSEMM_INLINE void accumulate(Accumulators<Spec>& accumulators, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < Left::kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * Right::kFragments; ++j) {
        const auto& right = fragments.right[j / 2].words;
        mma::multiply_add(&accumulators[2 * i][2 * j], &accumulators[2 * i + 1][2 * j], fragments.left[i],
                          right[j % 2 * 2], right[j % 2 * 2 + 1]);
      }
    }
  }

  /// Tensor cores truncate as they accumulate, so a long sum would drift. Chunks of K are added here instead.
  static FUSEMM_INLINE void flush(Accumulators<Spec>& chunk, Accumulators<Spec>& accumulators) {
    each_accumulator<Spec>([&](int i, int j) {
      accumulators[i][j] += chunk[i][j];
      chunk[i][j] = 0;
    });
  }
};

template <class Spec, class Program>
class MmaKernel {
 public:
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    wait_for_earlier_kernels();
    const int warp = warp_index() % kShape.map.warps();
    const int warp_k = kShape.warps_k > 1 ? warp_index() / kShape.map.warps() : 0;
    auto scheduler = make_scheduler<Spec>(params);
    for (Item<Spec> item; scheduler.next(item);) {
      // One for each item, or the compiler would keep its addresses in registers through the main loop.
      Epilogue<Spec, Program> epilogue(params, opaque(warp) % kShape.map.warps());
      Accumulators<Spec> accumulators = {};
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, auto range) {
        if (!kShape.empty_ranges || range.begin < range.end)
          MmaMultiplier<Spec, Segment>::multiply(params, item, range, epilogue.coord(), warp_k, accumulators);
        rescale<Spec, Segment>(params, range, accumulators);
      });
      if constexpr (kShape.warps_k > 1) add_across_warps(accumulators, warp, warp_k);
      if (warp_k == 0) {
        epilogue.begin(item);
        epilogue.end(item, accumulators);
      }
    }
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr tile::Shape kShape = Spec::kShape;

  /// Leaves the totals in the first warps along K.
  static FUSEMM_INLINE void add_across_warps(Accumulators<Spec>& accumulators, int warp, int warp_k) {
    const auto cell = [&](int owner, int i, int j) -> Accumulator& {
      const int first = ((owner - 1) * kShape.map.warps() + warp) * kShape.accumulators();
      const int index = (first + i * kShape.thread_columns() + j) * tile::kWarpSize + lane_index();
      return shared_at<Accumulator>(index * sizeof(Accumulator));
    };
    if (warp_k > 0) each_accumulator<Spec>([&](int i, int j) { cell(warp_k, i, j) = accumulators[i][j]; });
    __syncthreads();
    if (warp_k == 0) {
      for (int owner = 1; owner < kShape.warps_k; ++owner) {
        each_accumulator<Spec>(
            [&](int i, int j) { accumulators[i][j] = op::add(accumulators[i][j], cell(owner, i, j)); });
      }
    }
    __syncthreads();
  }
};

}  // namespace fusemm::device
