// The scales and zero points that a main loop applies along K.
#pragma once

#include <array>
#include <vector>

#include "gpu/model/operand_view.hpp"
#include "target/model/dense.hpp"

namespace fusemm::model {

class Scales {
 public:
  /// Fails unless the kernel decodes what its operands hold, in a way that its loop can.
  explicit Scales(const Parameters& parameters);

  /// Turns one panel's codes, as [k][row], into values, with the roundings that the loop makes.
  void apply(const OperandView& view, int panel, const Place& place, Range ks, Matrix& values) const;

 private:
  /// One tensor for each panel, or none.
  using Table = std::vector<Tensor>;

  [[nodiscard]] double decoded(double code, double zero_point, double scale) const;

  const gpu::Launch& launch_;
  std::array<Table, 2> scales_;  ///< By side.
  std::array<Table, 2> zero_points_;
};

}  // namespace fusemm::model
