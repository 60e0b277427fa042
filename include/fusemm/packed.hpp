// Weights that are packed once, for many calls on the CPU.
#pragma once

#include <memory>

#include "fusemm/tensor.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

class Argument;

/// An argument that acts as the matrix it was made from, and holds a copy of it in the order in which this
/// processor's kernels read. It is immutable and cheap to copy, and copies share its memory. One of them must
/// outlive the work that reads it.
class Packed {
 public:
  /// `matrix` is on the CPU. `axis` is the one that products sum over: the last in `x @ transpose(w)`, and
  /// the first in `x @ w`. The other axis gives the same results, more slowly.
  explicit Packed(const TensorView& matrix, int axis = -1);

  // There is no move, so that no Packed is ever empty.
  Packed(const Packed&) = default;
  Packed& operator=(const Packed&) = default;

  [[nodiscard]] DType dtype() const { return stored_.dtype; }
  [[nodiscard]] const Dims& shape() const { return shape_; }

 private:
  friend class Argument;

  Dims shape_;
  std::shared_ptr<void> memory_;
  TensorView stored_;
  int split_axis_ = -1;
};

}  // namespace fusemm
#pragma GCC visibility pop
