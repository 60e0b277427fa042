// One operand of one segment, on its way through a block's memory to the multiplier. The copies are those
// that its loaders describe, which are what the kernel issues.
#pragma once

#include <optional>
#include <span>

#include "gpu/model/tma.hpp"

namespace fusemm::model {

class OperandFeed {
 public:
  /// Fails unless the loaders bring what the operand holds, in the tile that the kernel multiplies.
  OperandFeed(const Parameters& parameters, const lower::Operand& operand, const gpu::OperandLoaders& loaders,
              bool is_left);

  /// Fills this operand's part of a stage, in every block.
  void load(std::span<ThreadBlock> cluster, int stage, tile::KRange<tile::i64> range,
            tile::KStep<tile::i64> step);
  /// What the multiplier then finds of one panel, as [k][row]: decoded, and rounded as the main loop rounds
  /// it. Fails unless the elements past the step's K are zero.
  void read(ThreadBlock& block, int panel, int stage, tile::KStep<tile::i64> step, Matrix& values);

 private:
  [[nodiscard]] tile::Span<tile::i64> span_of(const ThreadBlock& block) const {
    return is_left_ ? block.item.rows : block.item.columns;
  }
  [[nodiscard]] int rows_of(const ThreadBlock& block) const {
    return static_cast<int>(is_left_ ? block.rows : block.columns);
  }
  [[nodiscard]] std::int64_t stage_start(int stage) const;
  [[nodiscard]] std::int64_t address_of(int stage, int panel, tile::OperandPoint at) const;

  void check_decoding() const;
  template <class Index>
  void copy_vectors(ThreadBlock& block, int panel, int stage, tile::KStep<tile::i64> step);
  void copy_lines(ThreadBlock& block, int panel, int stage, tile::KStep<tile::i64> step);
  void copy_boxes(std::span<ThreadBlock> cluster, int stage, tile::KRange<tile::i64> range,
                  tile::KStep<tile::i64> step);
  void apply_tables(const ThreadBlock& block, int panel, tile::KStep<tile::i64> step, Matrix& values) const;
  void narrow_to_tf32(int rows, Matrix& values) const;

  Parameters parameters_;
  const lower::Operand& operand_;
  const gpu::OperandLoaders& loaders_;
  const tile::Loader& loader_;
  const tile::VectorLoader* vectors_;  ///< Exactly one of these three is not null.
  const tile::BoxLoader* boxes_;
  const tile::GatherLoader* gathered_;
  bool is_left_;
  std::optional<Region> registers_;  ///< Stands for the registers, if the vectors go there.
  std::vector<TmaTensor> maps_;      ///< From the tensor's slot on.
};

}  // namespace fusemm::model
