// How a thread of the wgmma kernel scales the sums of a chunk, and adds them to its accumulators.
#pragma once

#include "gpu/device/codes.cuh"

namespace fusemm::device {

template <class Spec, class Segment>
class ChunkScales {
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr tile::TableLoader kRight = Segment::Right::kScales;
  static constexpr int kRows = kShape.thread_rows();
  static constexpr int kColumns = kShape.thread_columns();

 public:
  /// Where columns share their scales in a few blocks, each accumulator takes one instruction. Otherwise
  /// add() reads the columns' scales from the stage.
  static constexpr bool kHoldsAll = !kRight.exists() || kRight.is_in_few_blocks();

  // Where a piece starts, among the thread's accumulators.
  static constexpr int first_row(int piece) { return piece * kShape.piece_rows() % kRows; }
  static constexpr int first_column(int piece) { return piece * kShape.piece_columns() % kColumns; }

  /// Reads the scales at `k` within the step.
  FUSEMM_INLINE void read(const ScaleTables<Segment>& tables, tile::ThreadCoord coord, int k) {
    tables_ = tables;
#pragma unroll
    for (int i = 0; i < kRows; ++i) left_[i] = tables.left_scale(k, kShape.map.rows.position(coord.row, i));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      right_[block] = tables.right_scale(k, block * kRight.block_rows);
  }

  FUSEMM_INLINE void add(Accumulators<Spec>& accumulators, const auto& sums, int piece,
                         tile::ThreadCoord coord) const {
#pragma unroll
    for (int j = 0; j < kShape.piece_columns(); ++j) {
      const int column = first_column(piece) + j;
      const f32 right = kHoldsAll ? right_[column * kBlocks / kColumns] : of_column(coord, column);
#pragma unroll
      for (int i = 0; i < kShape.piece_rows(); ++i) {
        const int row = first_row(piece) + i;
        accumulators[row][column] = op::fma(sums[i][j], left_[row] * right, accumulators[row][column]);
      }
    }
  }

 private:
  static constexpr int kBlocks = kRight.is_in_few_blocks() ? kShape.tile_columns() / kRight.block_rows : 1;

  /// Two neighbours share a load.
  FUSEMM_INLINE f32 of_column(tile::ThreadCoord coord, int j) const {
    return tables_.right_scales(0, kShape.map.columns.position(coord.column, j / 2 * 2)).at[j % 2];
  }

  ScaleTables<Segment> tables_;
  f32 left_[kRows];
  f32 right_[kBlocks];
};

}  // namespace fusemm::device
