// Fills the accumulators of a cluster's items. It serves every main loop, since to the model they differ only
// in their loaders.
#pragma once

#include "gpu/model/operand_feed.hpp"

namespace fusemm::model {

class Accumulation {
 public:
  explicit Accumulation(const Parameters& parameters);

  void run(std::span<ThreadBlock> cluster);

 private:
  void multiply(std::size_t segment, tile::KRange<tile::i64> range, tile::KStep<tile::i64> step,
                std::span<ThreadBlock> cluster);
  void rescale(double scale, ThreadBlock& block) const;
  void add_parts(ThreadBlock& block) const;

  Parameters parameters_;
  const tile::Shape& shape_;
  DType accumulator_;
  std::vector<std::array<OperandFeed, 2>> feeds_;  ///< By segment and side.
  std::array<std::vector<Matrix>, 2> values_;      ///< By side and panel.
  int stage_ = 0;
};

}  // namespace fusemm::model
