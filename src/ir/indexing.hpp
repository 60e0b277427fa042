// The indexing primitives, and subscripts by tensors.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// `x` in the type that it has in memory. Throws unless it is a tensor of int32 or int64.
Value as_index(std::string_view function, const Value& x);

/// An index of a tensor's rank, whose other sizes are the tensor's or 1.
struct AxisIndex {
  std::int64_t axis;
  Value index;
  bool wraps = false;  ///< Negative indices count from the end.
};

Value gather_along(const Value& x, const AxisIndex& at);
/// `values` has the shape that gather_along would give.
Value scatter_along(const Value& x, const AxisIndex& at, const Value& values);
/// The adjoint of gather_along, with `size` places along the axis. An empty sum is -0, which changes nothing.
Value sum_along(const Value& values, const AxisIndex& at, std::int64_t size);

/// The tensors of a subscript, which broadcast together.
struct TensorSubscript {
  Dims axes;  ///< Ascending.
  std::vector<Value> indices;
  /// The axis of the result at which their broadcast shape starts. By default it is the first indexed axis if
  /// those are adjacent, and else 0. The libraries differ in what counts as adjacent.
  std::optional<std::int64_t> position;
};

Value index(const Value& x, const TensorSubscript& subscript);
Value index_put(const Value& x, const TensorSubscript& subscript, const Value& values, bool accumulate);

/// `values` as an assignment takes them: in `dtype`, and broadcast to `shape`.
Value assignable(const Value& values, DType dtype, const Dims& shape);

}  // namespace fusemm::ir
