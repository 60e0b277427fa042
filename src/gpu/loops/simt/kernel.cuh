// The main loop that takes every type, stride and alignment. Tiles pass through registers, where they are
// widened, into two stages of shared memory; each thread then accumulates outer products.
#pragma once

#include "gpu/device/vector_loader.cuh"

namespace fusemm::device {

/// One operand on its way to the multiplies. `kAxis` maps its rows to threads, and its lines start at
/// `kOffset` of each stage.
template <class Spec, class Operand, tile::AxisMap kAxis, int kOffset>
class SimtOperand {
 public:
  using Accumulator = typename Spec::Accumulator;
  static constexpr int kPanels = Operand::kLoader.panels;
  static constexpr int kCount = kAxis.per_thread() * kPanels;
  static constexpr int kLine = kAxis.extent() * kPanels + tile::kTransposePadding;
  static constexpr int kBytes = Spec::kShape.tile_k * kLine * sizeof(Accumulator);

  /// Left to itself, the compiler would work the two offsets out again at every step.
  FUSEMM_INLINE SimtOperand(const typename Spec::Params& params, int batch,
                            tile::Span<typename Spec::Index> span, tile::AxisCoord coord)
      : copies_(params, batch, span),
        written_(opaque(offset_of(Copies::point(0)))),
        read_(opaque(offset_of({tile::AxisMap(kAxis).position(coord, 0), 0}))) {}

  /// Zeros that start in `fetched_` stay as long as they are needed, since only the first step can lack some
  /// K.
  FUSEMM_INLINE void fetch(tile::KStep<typename Spec::Index> step, bool exists = true) {
#pragma unroll
    for (int index = 0; index < kPanels * kPasses; ++index) {
      if (exists) copies_.load(fetched_[index], index / kPasses, index % kPasses, step);
    }
  }

  /// `stage` is in bytes.
  FUSEMM_INLINE void share(u32 stage) const {
    if (!Copies::takes_part()) return;
#pragma unroll
    for (int index = 0; index < kPanels * kPasses; ++index) {
      const tile::OperandPoint at = Copies::loader().point(0, index % kPasses);
      Accumulator* const first = &shared_at<Accumulator>(stage + written_) + at.k * kLine +
                                 index / kPasses * kAxis.extent() + at.row;
      Vector<Accumulator, Copies::kVector> wide;
#pragma unroll
      for (int v = 0; v < Copies::kVector; ++v) {
        wide.at[v] = element_of<typename Copies::T>(fetched_[index], v);
        if constexpr (!Operand::kLoader.transposed) first[v * kLine] = wide.at[v];
      }
      if constexpr (Operand::kLoader.transposed) *reinterpret_cast<decltype(wide)*>(first) = wide;
    }
  }

  FUSEMM_INLINE void read(Accumulator (&values)[kCount], u32 stage, int k) const {
    constexpr tile::AxisMap kLocal = kAxis;
    using Run = Vector<Accumulator, kAxis.vector>;
    const Accumulator* const own = &shared_at<Accumulator>(stage + read_) + k * kLine;
#pragma unroll
    for (int first = 0; first < kCount; first += kLocal.vector) {
      const Run run = *reinterpret_cast<const Run*>(own + kLocal.position({}, first));
#pragma unroll
      for (int v = 0; v < kLocal.vector; ++v) values[first + v] = run.at[v];
    }
  }

 private:
  using Copies = VectorCopies<Spec, Operand>;
  static constexpr int kPasses = Copies::kPasses;

  static FUSEMM_INLINE u32 offset_of(tile::OperandPoint at) {
    return kOffset + (at.k * kLine + at.row) * sizeof(Accumulator);
  }

  Copies copies_;
  u32 written_;  ///< Where the thread's first vector goes in a stage.
  u32 read_;     ///< Where its first value lies.
  typename Copies::Fetched fetched_[kPanels * kPasses] = {};
};

template <class Spec, class Program>
class SimtKernel {
 public:
  static FUSEMM_INLINE void run(const typename Spec::Params& params) {
    wait_for_earlier_kernels();
    Epilogue<Spec, Program> epilogue(params, warp_index());
    auto scheduler = make_scheduler<Spec>(params);
    for (Item<Spec> item; scheduler.next(item);) {
      Accumulators<Spec> accumulators = {};
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, auto range) {
        if (!kShape.empty_ranges || range.begin < range.end)
          multiply<Segment>(params, item, range, epilogue.coord(), accumulators);
        rescale<Spec, Segment>(params, range, accumulators);
      });
      // Registers are scarcer here than time, so the epilogue starts only now.
      epilogue.begin(item);
      epilogue.end(item, accumulators);
    }
  }

 private:
  using Accumulator = typename Spec::Accumulator;
  static constexpr tile::Shape kShape = Spec::kShape;

  template <class Segment>
  static FUSEMM_INLINE void multiply(const typename Spec::Params& params, const Item<Spec>& item,
                                     tile::KRange<typename Spec::Index> range, const tile::ThreadCoord& coord,
                                     Accumulators<Spec>& accumulators) {
    using Left = SimtOperand<Spec, typename Segment::Left, kShape.map.rows, 0>;
    using Right = SimtOperand<Spec, typename Segment::Right, kShape.map.columns, Left::kBytes>;
    Left left(params, item.batch, item.rows, coord.row);
    Right right(params, item.batch, item.columns, coord.column);
    left.fetch(range.remainder_first(range.begin, kShape.tile_k));
    right.fetch(range.remainder_first(range.begin, kShape.tile_k));
    u32 stage = 0;
    // Values alternate between two sets of registers, so that those of the next k are read during this one.
    Accumulator a[2][Left::kCount];
    Accumulator b[2][Right::kCount];
    const auto read = [&](int k) {
      if (k == 0) {
        stage ^= Left::kBytes + Right::kBytes;
        left.share(stage);
        right.share(stage);
        __syncthreads();
      }
      left.read(a[k % 2], stage, k);
      right.read(b[k % 2], stage, k);
    };
    read(0);
#pragma unroll 1
    for (int next = range.begin + 1; next <= range.end; ++next) {
      left.fetch(range.after_remainder(next, kShape.tile_k), next < range.end);
      right.fetch(range.after_remainder(next, kShape.tile_k), next < range.end);
#pragma unroll
      for (int k = 0; k < kShape.tile_k; ++k) {
        read((k + 1) % kShape.tile_k);
        // Or the assembler may sink the loads above to just before their use. This place was the fastest.
        if (k == 0) __syncwarp();
        // Back and forth, so that each multiply shares a register with the one before.
        each_accumulator<Spec>([&](int i, int across) {
          const int j = i % 2 == 0 ? across : Right::kCount - 1 - across;
          accumulators[i][j] = op::fma(a[k % 2][i], b[k % 2][j], accumulators[i][j]);
        });
      }
    }
    __syncthreads();
    // The stores want runs of accumulators in runs of registers, which puts each in the bank of the value
    // that it is multiplied with. Adding -0 changes no value, and frees the assembler to place them.
    if constexpr (kSame<Accumulator, f32>) {
      each_accumulator<Spec>([&](int i, int j) {
        asm("add.rn.f32 %0, %0, 0f80000000;" : "+f"(accumulators[i][j]));
      });
    }
  }
};

}  // namespace fusemm::device
