// The main loop on warp-level tensor cores, for compute capability 8.0 and up. cp.async keeps several
// swizzled stages in flight, and each warp loads its next fragments while it multiplies the present ones.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/loops/mma/fragments.cuh"

namespace fusemm::device {

template <class Spec, class Program>
class MmaKernel {
 public:
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    wait_for_earlier_kernels();
    const int warp = warp_index() % kShape.map.warps();
    const int warp_k = kShape.warps_k > 1 ? warp_index() / kShape.map.warps() : 0;
    tile::Scheduler scheduler = make_scheduler<Spec>(params);
    for (tile::WorkItem item; scheduler.next(item);) {
      // One for each item, or the compiler would keep its addresses in registers through the main loop.
      Epilogue<Spec, Program> epilogue(params, opaque(warp) % kShape.map.warps());
      const Parked<tile::WorkItem> parked(item);
      Accumulators<Spec> sums = {};
      multiply(params, item, epilogue.seat(), warp_k, sums);
      if constexpr (kShape.split == tile::Split::fix_up) item = parked.value();
      if constexpr (kShape.warps_k > 1) add_across_warps(sums, warp, warp_k);
      if (warp_k == 0) {
        epilogue.begin(item);
        epilogue.end(item, sums);
      }
    }
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  using T = typename Spec::Right::Element;
  static constexpr tile::Shape kShape = Spec::kShape;
  using Left = Either<kShape.decoding.code != Code::none, MmaCodes<Spec>,
                      MmaOperand<Spec, typename Spec::Left, kShape.map.rows, kShape.left_panels, 0, false>>;
  using Right =
      MmaOperand<Spec, typename Spec::Right, kShape.map.columns, kShape.right_panels, Left::kBytes, true>;
  static constexpr int kWarpDepth = kShape.tile_k / kShape.warps_k;
  static constexpr int kSlices = kWarpDepth / mma::Fragment<T>::kDepth;
  /// Two whole sets of fragments do not fit beside many sums, if each word has an address of its own.
  static constexpr bool kHoldsTwoRights =
      Left::kByMatrices || Right::kByMatrices || sizeof(Accumulators<Spec>) <= 256;
  static_assert(kSlices % 2 == 0, "fragments alternate between two sets of registers");

  struct Fragments {
    mma::Fragment<T> left[Left::kFragments];
    mma::Fragment<T> right[Right::kFragments];
  };

  static FUSEMM_INLINE void multiply(const typename Spec::Params& params, const tile::WorkItem& item,
                                     const tile::Seat& seat, int warp_k, Accumulators<Spec>& sums) {
    const Left left(params, item.batch, item.tile_row, params.grid.rows);
    const Right right(params, item.batch, item.tile_column, params.grid.columns);
    Ring<kShape.stages> writing;
    const auto fetch = [&](int step, KStep<Spec> range) {
      if (step < item.k_end) {
        left.fetch(writing.slot, range);
        right.fetch(writing.slot, range);
      }
      commit_copies();
      writing.advance();
    };
    Ring<kShape.stages> reading;
    Fragments fragments[2];
    const auto k_of = [&](int slice) { return warp_k * kWarpDepth + slice * mma::Fragment<T>::kDepth; };
    const auto read_left = [&](int slice) {
      if (slice == 0) {
        wait_for_copies<kShape.stages - 2>();
        __syncthreads();
      }
      Left::read(fragments[slice % 2].left, reading.slot, k_of(slice), seat.row.warp);
    };
    const auto read_right = [&](int slice) {
      Right::read(fragments[slice % 2].right, reading.slot, k_of(slice), seat.column.warp);
      if (slice == kSlices - 1) reading.advance();
    };

#pragma unroll 1
    for (int step = item.k_begin; step < item.k_begin + kShape.stages - 1; ++step) {
      fetch(step, KStep<Spec>::at(params, step));
    }
    read_left(0);
    read_right(0);
    Accumulators<Spec> chunk = {};
    Accumulators<Spec>& target = kShape.chunk_steps > 0 ? chunk : sums;
#pragma unroll 1
    for (int step = item.k_begin; step < item.k_end; ++step) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int next = (slice + 1) % kSlices;
        read_left(next);
        if constexpr (kHoldsTwoRights) read_right(next);
        const int ahead = step + kShape.stages - 1;
        if (slice == 0) fetch(ahead, KStep<Spec>::whole(ahead));
        accumulate(target, fragments[slice % 2]);
        if constexpr (!kHoldsTwoRights) read_right(next);
      }
      if constexpr (kShape.chunk_steps > 0) {
        if ((step + 1) % kShape.chunk_steps == 0 || step + 1 == item.k_end) flush(chunk, sums);
      }
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  static FUSEMM_INLINE void accumulate(Accumulators<Spec>& sums, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < Left::kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * Right::kFragments; ++j) {
        const auto& right = fragments.right[j / 2].words;
        mma::multiply_add(&sums[2 * i][2 * j], &sums[2 * i + 1][2 * j], fragments.left[i], right[j % 2 * 2],
                          right[j % 2 * 2 + 1]);
      }
    }
  }

  /// Tensor cores cut off their sums where f32 would round them, so long sums would drift.
  static FUSEMM_INLINE void flush(Accumulators<Spec>& chunk, Accumulators<Spec>& sums) {
    each_accumulator<Spec>([&](int i, int j) {
      sums[i][j] += chunk[i][j];
      chunk[i][j] = 0;
    });
  }

  /// Leaves the whole sums in the first warps along K.
  static FUSEMM_INLINE void add_across_warps(Accumulators<Spec>& sums, int warp, int warp_k) {
    const auto cell = [&](int owner, int i, int j) -> Accumulator& {
      const int first = ((owner - 1) * kShape.map.warps() + warp) * kShape.accumulators();
      const int index = (first + i * kShape.thread_columns() + j) * tile::kWarpSize + lane_index();
      return shared_at<Accumulator>(index * sizeof(Accumulator));
    };
    if (warp_k > 0) each_accumulator<Spec>([&](int i, int j) { cell(warp_k, i, j) = sums[i][j]; });
    __syncthreads();
    if (warp_k == 0) {
      for (int owner = 1; owner < kShape.warps_k; ++owner) {
        each_accumulator<Spec>([&](int i, int j) { sums[i][j] = op::add(sums[i][j], cell(owner, i, j)); });
      }
    }
    __syncthreads();
  }
};

}  // namespace fusemm::device
