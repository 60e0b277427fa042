// How a warp of the mma loop reads its fragments from a stage.
#pragma once

#include "gpu/device/codes.cuh"
#include "gpu/device/vector_loader.cuh"
#include "gpu/loops/mma/instructions.cuh"

namespace fusemm::device {

/// `kAxis` maps the operand's rows to warps.
template <class Operand, tile::AxisMap kAxis, bool kIsRight>
struct PlainFragments {
  using T = typename Operand::Element;
  static constexpr int kFragments = kAxis.blocks * Operand::kLoader.panels;
  static constexpr bool kTransposed = Operand::kLoader.transposed;
  /// The planner swizzles by chunks where ldmatrix can serve.
  static constexpr bool kByMatrices = Operand::kLoader.swizzle_bytes == sizeof(Chunk);
  static_assert(kAxis.span() == mma::kFragmentRows);

  /// Reads the fragments at `k` within the stage. The stage starts at `first` in the whole K.
  static FUSEMM_INLINE void read(mma::Fragment<T> (&fragments)[kFragments], int stage, u32 /*first*/, int k,
                                 int warp) {
    constexpr tile::AxisMap kLocal = kAxis;
    constexpr tile::VectorLoader kLoader = Operand::kLoader;
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      const u32 panel = kLoader.panel_start(stage, index / kLocal.blocks);
      const int row = kLocal.span_start(warp, index % kLocal.blocks);
      auto& words = fragments[index].words;
      if constexpr (kByMatrices) {
        const MatrixRow at = matrix_row<kTransposed, kIsRight>();
        load_matrices<kTransposed>(
            words, shared_base() + panel +
                       kLoader.offset_in_panel({row + at.row, k + at.column * 2 / int{sizeof(T)}}));
      } else {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int down = row + (kIsRight ? word / 2 : word % 2) * 8;
          const int along = k + (kIsRight ? word % 2 : word / 2) * 4;
          // The swizzle repeats after four lines. Saying so spares a register for each word's address.
          const u32 in_first_lines =
              kTransposed ? kLoader.offset_in_panel({down + lane_index() / 4, lane_index() % 4})
                          : kLoader.offset_in_panel({lane_index() / 4, along + lane_index() % 4});
          const int lines = kTransposed ? along : down;
          words[word] = (&shared_at<typename mma::Fragment<T>::Word>(
              panel + in_first_lines))[lines * kLoader.line_length()];
        }
      }
      mma::prepare(fragments[index]);
    }
  }
};

/// A left operand of codes, with its scales. It is decoded in f32, and rounded to the right operand's type.
template <class Spec, class Segment>
struct DecodedFragments {
  using T = typename Segment::Right::Element;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr int kFragments = kShape.map.rows.blocks * kShape.left_panels;
  static constexpr bool kByMatrices = true;

  /// The scales lie between the stages of the two operands.
  static FUSEMM_INLINE ScaleTables<Segment> tables(int stage, u32 first = 0) {
    return {Segment::Left::kLoader.panel_start(kShape.stages, 0) + stage * kShape.table_bytes, first};
  }

  static FUSEMM_INLINE void read(mma::Fragment<T> (&fragments)[kFragments], int stage, u32 first, int k,
                                 int warp) {
    constexpr tile::VectorLoader kLoader = Segment::Left::kLoader;
    constexpr bool kNibbles = bits_of(kShape.code) == 4;
    const int lane = lane_index() % 4;
#pragma unroll
    for (int index = 0; index < 2 * kFragments; ++index) {
      const int row = kShape.map.rows.position({warp, lane_index() / 4}, index);
      const u32 panel = kLoader.panel_start(stage, index / kShape.map.rows.per_thread());
      const f32 scale = tables(stage, first).left_scale(k, row);
      const f32 zero = tables(stage, first).zero_point(k, row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int byte = kNibbles ? 16 * lane + k / 32 * 4 : k + 8 * half + lane / 2 * 4;
        const u32 word =
            shared_at<u32>(panel + kLoader.offset_in_panel({row % kShape.map.rows.extent(), byte}));
        const int shift = kNibbles ? 4 * (k / 8 % 4 + half) : lane % 2 * 16;
        const auto value = [&](int at) { return (code_value<kShape.code>(word, at) - zero) * scale; };
        fragments[index / 2].words[2 * half + index % 2] =
            Pairs<T>::of(value(shift), value(shift + (kNibbles ? 16 : 8)));
      }
    }
  }
};

}  // namespace fusemm::device
