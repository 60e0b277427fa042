// The main loop that takes every type, stride and alignment. Tiles pass through registers, where they are
// widened, into two stages of shared memory; each thread then accumulates outer products.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/vector_loader.cuh"

namespace fusemm::device {

/// One operand on its way to the multiplies. `kAxis` maps its rows to threads, and its lines start at
/// `kOffset`.
template <class Spec, class Operand, tile::AxisMap kAxis, int kPanels, int kOffset>
class SimtOperand {
 public:
  using Accumulator = typename Spec::Accumulator;
  static constexpr int kCount = kAxis.per_thread() * kPanels;
  static constexpr int kLine = kAxis.extent() * kPanels + tile::kSimtPadding;
  static constexpr int kBytes = Spec::kShape.stages * Spec::kShape.tile_k * kLine * sizeof(Accumulator);

  FUSEMM_INLINE SimtOperand(const typename Spec::Params& params, int batch, int tile, i64 extent)
      : reader_(params, batch, tile, extent) {}

  FUSEMM_INLINE void fetch(KStep<Spec> step, bool exists = true) {
#pragma unroll
    for (int index = 0; index < kPanels * kPasses; ++index) {
      if (exists)
        reader_.load_into(fetched_[index], index / kPasses, index % kPasses, step.offset, step.depth);
    }
  }

  FUSEMM_INLINE void share(int stage) const {
    if (!Reader::takes_part()) return;
#pragma unroll
    for (int index = 0; index < kPanels * kPasses; ++index) {
      const tile::OperandPoint at = Reader::point(index % kPasses);
      Accumulator* const first = line(stage, at.k) + index / kPasses * kAxis.extent() + at.row;
      Vector<Accumulator, Reader::kVector> wide;
#pragma unroll
      for (int v = 0; v < Reader::kVector; ++v) {
        wide.at[v] = element_of<typename Reader::T>(fetched_[index], v);
        if constexpr (!Reader::kTransposed) first[v * kLine] = wide.at[v];
      }
      if constexpr (Reader::kTransposed) *reinterpret_cast<decltype(wide)*>(first) = wide;
    }
  }

  static FUSEMM_INLINE void read(Accumulator (&values)[kCount], int stage, int k, tile::AxisSeat seat) {
    constexpr tile::AxisMap kLocal = kAxis;
    using Run = Vector<Accumulator, kAxis.vector>;
#pragma unroll
    for (int first = 0; first < kCount; first += kLocal.vector) {
      const Run run = *reinterpret_cast<const Run*>(line(stage, k) + kLocal.position(seat, first));
#pragma unroll
      for (int v = 0; v < kLocal.vector; ++v) values[first + v] = run.at[v];
    }
  }

 private:
  using Reader = OperandReader<Spec, Operand, kAxis.extent(), Spec::kShape.tile_k,
                               Spec::kShape.warps() * tile::kWarpSize>;
  static constexpr int kPasses = Reader::kCopy.passes();

  static FUSEMM_INLINE Accumulator* line(int stage, int k) {
    return &shared_at<Accumulator>(kOffset) + (stage * Spec::kShape.tile_k + k) * kLine;
  }

  Reader reader_;
  Words<Vector<typename Reader::T, Reader::kVector>> fetched_[kPanels * kPasses] = {};
};

template <class Spec, class Program>
class SimtKernel {
 public:
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    wait_for_earlier_kernels();
    Epilogue<Spec, Program> epilogue(params, warp_index());
    tile::Scheduler scheduler = make_scheduler<Spec>(params);
    for (tile::WorkItem item; scheduler.next(item);) {
      Accumulators<Spec> sums = {};
      multiply(params, item, epilogue.seat(), sums);
      // Registers are scarcer here than time, so the epilogue starts only now.
      epilogue.begin(item);
      epilogue.end(item, sums);
    }
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr tile::Shape kShape = Spec::kShape;
  using Left = SimtOperand<Spec, typename Spec::Left, kShape.map.rows, kShape.left_panels, 0>;
  using Right =
      SimtOperand<Spec, typename Spec::Right, kShape.map.columns, kShape.right_panels, Left::kBytes>;

  static FUSEMM_INLINE void multiply(const typename Spec::Params& params, const tile::WorkItem& item,
                                     const tile::Seat& seat, Accumulators<Spec>& sums) {
    Left left(params, item.batch, item.tile_row, params.grid.rows);
    Right right(params, item.batch, item.tile_column, params.grid.columns);
    left.fetch(KStep<Spec>::at(params, item.k_begin));
    right.fetch(KStep<Spec>::at(params, item.k_begin));
    int stage = 0;
    // Values alternate between two sets of registers, so that those of the next k are read during this one.
    Accumulator a[2][Left::kCount];
    Accumulator b[2][Right::kCount];
    const auto read = [&](int k) {
      if (k == 0) {
        stage ^= 1;
        left.share(stage);
        right.share(stage);
        __syncthreads();
      }
      Left::read(a[k % 2], stage, k, seat.row);
      Right::read(b[k % 2], stage, k, seat.column);
    };
    read(0);
#pragma unroll 1
    for (int next = item.k_begin + 1; next <= item.k_end; ++next) {
      left.fetch(KStep<Spec>::whole(next), next < item.k_end);
      right.fetch(KStep<Spec>::whole(next), next < item.k_end);
#pragma unroll
      for (int k = 0; k < kShape.tile_k; ++k) {
        read((k + 1) % kShape.tile_k);
        // Back and forth, so that each multiply shares a register with the one before.
        each_accumulator<Spec>([&](int i, int across) {
          const int j = i % 2 == 0 ? across : Right::kCount - 1 - across;
          sums[i][j] = op::fma(a[k % 2][i], b[k % 2][j], sums[i][j]);
        });
      }
    }
    __syncthreads();
  }
};

}  // namespace fusemm::device
