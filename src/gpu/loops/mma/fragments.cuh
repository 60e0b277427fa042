// The mma loop's operands, on their way from global memory through swizzled stages to fragments. `kAxis` maps
// an operand's rows to warps.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/vector_loader.cuh"
#include "gpu/loops/mma/instructions.cuh"

namespace fusemm::device {

/// The stages of tiles that are kDepth elements deep, from `kOffset` on.
template <class Spec, class Operand, tile::AxisMap kAxis, int kPanels, int kDepth, int kOffset>
class MmaStages {
 public:
  using T = typename Operand::Element;
  static constexpr int kPanelBytes = kAxis.extent() * kDepth * sizeof(T);
  static constexpr int kBytes = Spec::kShape.stages * kPanels * kPanelBytes;
  static constexpr int kFragments = kAxis.blocks * kPanels;
  /// ldmatrix moves 32-bit words, and can transpose only 16-bit elements.
  static constexpr bool kByMatrices = sizeof(T) == 2 || (sizeof(T) <= 4 && !Operand::kRef.transposed());
  static_assert(kAxis.span() == mma::kFragmentRows);

  FUSEMM_INLINE MmaStages(const typename Spec::Params& params, int batch, int tile, i64 extent)
      : reader_(params, batch, tile, extent) {}

  FUSEMM_INLINE void fetch(int stage, KStep<Spec> step) const {
    constexpr int kPasses = Reader::kCopy.passes();
    constexpr int kCopyBytes = Reader::kVector * sizeof(T);
    if (!Reader::takes_part()) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll(kPasses <= 16 ? kPasses : 8)
      for (int pass = 0; pass < kPasses; ++pass) {
        const tile::OperandPoint at = Reader::point(pass);
        const u32 to = start(stage, panel) + offset(at.row, at.k);
        if constexpr (kCopyBytes >= 4) {
          copy_async<kCopyBytes>(shared_base() + to, reader_.address(panel, pass, step.offset),
                                 reader_.present(pass, step.depth) * sizeof(T));
        } else {
          store_words(shared_memory + to, reader_.load(panel, pass, step.offset, step.depth));
        }
      }
    }
  }

 protected:
  using Reader = OperandReader<Spec, Operand, kAxis.extent(), kDepth, Spec::kShape.warps() * tile::kWarpSize>;
  static constexpr bool kTransposed = Reader::kTransposed;

  static FUSEMM_INLINE u32 start(int stage, int panel) {
    return kOffset + (stage * kPanels + panel) * kPanelBytes;
  }

  static FUSEMM_INLINE u32 offset(int row, int k) {
    return tile::swizzled(kTransposed ? k : row, (kTransposed ? row : k) * sizeof(T),
                          Reader::kCopy.tile.line_length() * sizeof(T), kByMatrices ? 16 : 32);
  }

 private:
  Reader reader_;
};

template <class Spec, class Operand, tile::AxisMap kAxis, int kPanels, int kOffset, bool kIsRight>
class MmaOperand : public MmaStages<Spec, Operand, kAxis, kPanels, Spec::kShape.tile_k, kOffset> {
 public:
  using Base = MmaStages<Spec, Operand, kAxis, kPanels, Spec::kShape.tile_k, kOffset>;
  using T = typename Operand::Element;
  using Base::Base;

  /// The warp's fragments at `k` of a stage.
  static FUSEMM_INLINE void read(mma::Fragment<T> (&fragments)[Base::kFragments], int stage, int k,
                                 int warp) {
    constexpr tile::AxisMap kLocal = kAxis;
#pragma unroll
    for (int index = 0; index < Base::kFragments; ++index) {
      const u32 panel = Base::start(stage, index / kLocal.blocks);
      const int row = kLocal.span_start(warp, index % kLocal.blocks);
      auto& words = fragments[index].words;
      if constexpr (Base::kByMatrices) {
        const MatrixRow at = matrix_row<Base::kTransposed, kIsRight>();
        load_matrices<Base::kTransposed>(
            words, shared_base() + panel + Base::offset(row + at.row, k + at.column * 2 / sizeof(T)));
      } else {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int down = row + (kIsRight ? word / 2 : word % 2) * 8;
          const int along = k + (kIsRight ? word % 2 : word / 2) * 4;
          // The swizzle repeats after four lines. Saying so spares a register for each word's address.
          const u32 in_first_lines = Base::kTransposed
                                         ? Base::offset(down + lane_index() / 4, lane_index() % 4)
                                         : Base::offset(lane_index() / 4, along + lane_index() % 4);
          const int lines = Base::kTransposed ? along : down;
          words[word] = (&shared_at<typename mma::Fragment<T>::Word>(
              panel + in_first_lines))[lines * Base::Reader::kCopy.tile.line_length()];
        }
      }
      mma::prepare(fragments[index]);
    }
  }
};

/// A left operand of codes, with its scales. It is decoded in f32, and rounded to the right operand's type.
template <class Spec>
class MmaCodes : public MmaStages<Spec, typename Spec::Left, Spec::kShape.map.rows, Spec::kShape.left_panels,
                                  Spec::kShape.code_bytes(), 0> {
 public:
  static constexpr tile::Shape kShape = Spec::kShape;
  using Base =
      MmaStages<Spec, typename Spec::Left, kShape.map.rows, kShape.left_panels, kShape.code_bytes(), 0>;
  using T = typename Spec::Right::Element;
  static constexpr int kBytes = Base::kBytes + kShape.stages * kShape.table_bytes();

  FUSEMM_INLINE MmaCodes(const typename Spec::Params& params, int batch, int tile, i64 extent)
      : Base(params, batch, tile, extent), params_(params), tile_{batch, tile} {}

  /// Rows of codes are padded to whole steps.
  FUSEMM_INLINE void fetch(int stage, KStep<Spec> step) const {
    Base::fetch(stage, {step.offset / kShape.tile_k * kShape.code_bytes(), kShape.code_bytes()});
    tables(stage).template fetch<kShape.warps() * tile::kWarpSize>(params_, tile_, step.offset, threadIdx.x);
  }

  static FUSEMM_INLINE void read(mma::Fragment<T> (&fragments)[Base::kFragments], int stage, int k,
                                 int warp) {
    constexpr tile::Decoding kDecoding = kShape.decoding;
    constexpr bool kNibbles = kDecoding.code_bits() == 4;
    const int lane = lane_index() % 4;
    const int part = k / tile::larger(kDecoding.part_depth, 1);
#pragma unroll
    for (int index = 0; index < 2 * Base::kFragments; ++index) {
      const int row = kShape.map.rows.position({warp, lane_index() / 4}, index);
      const u32 panel = Base::start(stage, index / kShape.map.rows.per_thread());
      const f32 scale = tables(stage).left_scale(part, row);
      const f32 zero = tables(stage).zero_point(part, row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int byte = kNibbles ? 16 * lane + k / 32 * 4 : k + 8 * half + lane / 2 * 4;
        const u32 word = shared_at<u32>(panel + Base::offset(row % kShape.map.rows.extent(), byte));
        const int shift = kNibbles ? 4 * (k / 8 % 4 + half) : lane % 2 * 16;
        const auto value = [&](int at) { return (code_value<kDecoding.code>(word, at) - zero) * scale; };
        fragments[index / 2].words[2 * half + index % 2] =
            Pairs<T>::of(value(shift), value(shift + (kNibbles ? 16 : 8)));
      }
    }
  }

 private:
  static FUSEMM_INLINE ScaleTables<Spec> tables(int stage) {
    return ScaleTables<Spec>(Base::kBytes + stage * kShape.table_bytes());
  }

  const typename Spec::Params& params_;
  tile::TileIndex tile_;
};

}  // namespace fusemm::device
