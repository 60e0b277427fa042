#include "ir/indexing.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/formulas.hpp"
#include "ir/picking.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

using ir::AxisIndex;
using ir::Op;

Dims resized(const Dims& shape, std::int64_t axis, std::int64_t size) {
  return ir::spliced(shape, static_cast<int>(axis), 1, {size});
}

/// The operand of `x` if `x` only widens it, or else `x`.
Value before_widening(const Value& x) {
  const ir::Expression& widened = ir::inside(x);
  if (widened.node.op != Op::promote) return x;
  const Value source = widened.operand(0);
  const bool is_exact =
      ir::holds(x.dtype(), source.dtype()) && ir::holds(source.dtype(), ir::inside(source).exact);
  return is_exact && !ir::is_weak(source) ? source : x;
}

/// With the axis counted from the front, once the index is known to suit a tensor of this shape.
AxisIndex checked(Op op, const Dims& shape, const AxisIndex& at) {
  const std::string_view name = ir::info(op).name;
  const AxisIndex found{ir::axis_in(shape, at.axis), ir::as_index(name, at.index), at.wraps};
  bool fits = at.index.rank() == shape.size();
  for (int axis = 0; fits && axis < shape.size(); ++axis)
    fits = axis == found.axis || at.index.size(axis) == 1 || at.index.size(axis) == shape[axis];
  if (!fits) {
    throw InvalidArgument(
        text("{}: an index of shape {} does not suit shape {}: but for axis {}, its sizes must be equal or 1",
             name, to_string(at.index.shape()), to_string(shape), found.axis));
  }
  if (shape[found.axis] == 0 && element_count(at.index.shape()) > 0)
    throw InvalidArgument(
        text("axis {} of shape {} is empty, so every index is out of range", found.axis, to_string(shape)));
  return found;
}

ir::Node node_of(Op op, DType dtype, const Dims& shape, const AxisIndex& at) {
  return {.op = op, .dtype = dtype, .shape = shape, .attributes = {at.axis, at.wraps ? 1 : 0}};
}

void check_values(std::string_view function, const Value& values, DType dtype, const Dims& shape) {
  if (values.dtype() == dtype && values.shape() == shape) return;
  throw InvalidArgument(text("{}: the values are {} {}, and must be {} {}", function,
                             to_string(values.dtype()), to_string(values.shape()), to_string(dtype),
                             to_string(shape)));
}

Value put_along(const Value& x, const AxisIndex& at, const Value& values, bool accumulate) {
  if (!accumulate) return ir::scatter_along(x, at, values);
  if (x.dtype() != DType::boolean) return x + ir::sum_along(values, at, x.size(at.axis));
  return x | (ir::sum_along(ir::promote(values, DType::i32), at, x.size(at.axis)) != 0);
}

/// All of `indices`, in order, along one axis of `x`.
AxisIndex listed_along(const Value& x, std::int64_t axis, const Value& indices, bool wraps) {
  const int position = ir::axis_in(x.shape(), axis);
  return {position,
          reshape(indices, resized(ir::with_rank({}, x.rank()), position, element_count(indices.shape()))),
          wraps};
}

AxisIndex vector_along(std::string_view function, const Value& x, std::int64_t axis, const Value& indices) {
  if (indices.rank() > 1)
    throw InvalidArgument(
        text("{}: the index has shape {}, and must be a vector", function, to_string(indices.shape())));
  return listed_along(x, axis, ir::as_index(function, indices), false);
}

Value put_slices(std::string_view function, const Value& x, std::int64_t axis, const Value& indices,
                 const Value& values, bool accumulate) {
  const Value whole = ir::at_least_vector(x);
  const AxisIndex at = vector_along(function, whole, axis, indices);
  const Value slices = ir::at_least_vector(values);
  check_values(function, slices, x.dtype(), resized(whole.shape(), at.axis, at.index.size(at.axis)));
  return reshape(put_along(whole, at, slices, accumulate), x.shape());
}

/// As much of `x` as the index covers, except for the axis to `keep`.
Value covered(std::string_view function, Value x, const Dims& index, std::optional<int> keep) {
  const Dims shape = x.shape();
  for (int axis = 0; axis < std::max(shape.size(), index.size()); ++axis) {
    if (shape.size() != index.size() || (axis != keep && index[axis] > shape[axis])) {
      throw InvalidArgument(text("{}: an index of shape {} must have the rank of shape {}, and not be larger",
                                 function, to_string(index), to_string(shape)));
    }
    if (axis != keep) x = slice(x, axis, 0, index[axis]);
  }
  return x;
}

/// A broadcast across the axis is looked up once.
AxisIndex elements_along(std::string_view function, const Dims& shape, std::int64_t axis,
                         const Value& indices, bool wraps) {
  const int position = ir::axis_in(shape, axis);
  const Value index = ir::at_least_vector(ir::as_index(function, indices));
  if (ir::inside(index).node.op != Op::expand) return {position, index, wraps};
  const Value source = ir::inside(index).operand(0);
  return {position, expand(source, resized(source.shape(), position, index.size(position))), wraps};
}

Value put_elements(std::string_view function, const Value& x, std::int64_t axis, const Value& indices,
                   const Value& values, bool accumulate) {
  const Dims shape = ir::with_rank(indices.shape(), 1);
  const int position = ir::axis_in(ir::with_rank(x.shape(), 1), axis);
  const auto part = [&](const Value& whole) {
    return covered(function, ir::at_least_vector(whole), shape, position);
  };
  const Value old = part(x);
  const Value taken = ir::is_weak(values)
                          ? full(shape, values, x.dtype())
                          : covered(function, ir::at_least_vector(values), shape, std::nullopt);
  check_values(function, taken, x.dtype(), shape);
  return assign(x, part,
                put_along(old, elements_along(function, shape, position, indices, false), taken, accumulate));
}

/// The indices, checked against `size`. A gather from an arange does that, and wraps the negative ones.
Value checked_place(const Value& indices, std::int64_t size, bool wraps) {
  return reshape(ir::gather_along(arange(size), {0, flatten(indices), wraps}), indices.shape());
}

/// Gathers one element of each row of a product, or of normalised rows, with no rounding.
Value one_of_each_row(const Value& x, const AxisIndex& at, const Dims& shape) {
  // Storing such rows costs less than the launches that check the index and finish the sum.
  constexpr std::int64_t kShortRow = 256;
  if (x.size(-1) <= kShortRow && !ir::follows_row_reduction(x)) {
    const Value unrounded = ir::promote(x, register_type(x.dtype()));
    return ir::promote(
        ir::make(node_of(Op::gather_along, unrounded.dtype(), shape, at), {unrounded, at.index}), x.dtype());
  }
  // As 32-bit numbers, columns take half the instructions to compare.
  const DType type = x.size(-1) <= std::numeric_limits<std::int32_t>::max() ? DType::i32 : DType::i64;
  const Value column = cast(checked_place(at.index, x.size(-1), at.wraps), type);
  return ir::picked(x, cast(arange(x.size(-1)), type) == expand(column, shape));
}

/// The indexed axes of a tensor as one, and the subscript as one index along it.
class MergedAxes {
 public:
  MergedAxes(const Dims& shape, const ir::TensorSubscript& subscript)
      : axes_(ir::axes_in(shape, subscript.axes)) {
    if (axes_.empty() || axes_.size() != std::ssize(subscript.indices) ||
        !std::is_sorted(axes_.begin(), axes_.end()))
      throw InvalidArgument(
          text("a subscript needs an index for each of its axes, {}, which must ascend", to_string(axes_)));
    const bool are_neighbours = axes_[axes_.size() - 1] - axes_[0] + 1 == axes_.size();
    first_ = ir::axis_in(ir::spliced(shape, 0, axes_.size() - 1),
                         subscript.position.value_or(are_neighbours ? axes_[0] : 0));
    for (int entry = 0; entry < axes_.size(); ++entry) {
      const Value own = ir::as_index("a subscript", subscript.indices[entry]);
      const std::int64_t size = shape[axes_[entry]];
      ir::broadcast("a subscript", index_.shape(), own.shape());
      const Value place = axes_.size() == 1 ? own : checked_place(own, size, true);
      index_ = entry == 0 ? place : index_ * size + place;
    }
  }

  [[nodiscard]] Value merged(const Value& x) const {
    Dims places;
    while (places.size() < axes_.size()) places.push_back(first_ + places.size());
    return flatten(movedim(x, axes_, places), first_, first_ + axes_.size() - 1);
  }
  [[nodiscard]] AxisIndex at(const Value& merged) const { return listed_along(merged, first_, index_, true); }
  /// Of what the subscript selects.
  [[nodiscard]] Dims shape(const Value& merged) const {
    return ir::spliced(merged.shape(), first_, 1, index_.shape());
  }

 private:
  Dims axes_;
  int first_ = 0;
  Value index_ = 0;
};

ir::TensorSubscript tensors_of(const Subscripts& indices) {
  ir::TensorSubscript subscript;
  for (std::int64_t axis = 0; const std::optional<Value>& index : indices) {
    if (index) {
      subscript.axes.push_back(axis);
      subscript.indices.push_back(*index);
    }
    ++axis;
  }
  return subscript;
}

/// x[mask] = number has no shape that depends on the mask.
Value put_where(const Value& x, const ir::TensorSubscript& subscript, const Value& number, bool accumulate) {
  const Value& mask = subscript.indices[0];
  const int first = ir::axis_in(x.shape(), subscript.axes[0]);
  Dims shape = ir::spliced(mask.shape(), 0, 0, ir::with_rank({}, first));
  bool fits = shape.size() <= x.rank();
  for (int axis = first; fits && axis < shape.size(); ++axis) fits = shape[axis] == x.size(axis);
  if (!fits) {
    throw InvalidArgument(text("a mask of shape {} does not match shape {} from axis {} on",
                               to_string(mask.shape()), to_string(x.shape()), first));
  }
  while (shape.size() < x.rank()) shape.push_back(1);
  const Value value = ir::assignable(number, x.dtype(), {});
  return where(reshape(mask, shape), accumulate ? x + value : value, x);
}

}  // namespace

Value ir::as_index(std::string_view function, const Value& x) {
  const auto is_index = [](DType dtype) { return dtype == DType::i32 || dtype == DType::i64; };
  if (x.dtype() == DType::boolean || x.dtype() == DType::u8) {
    throw Unsupported(text("{} with a mask ({}) would have a shape that depends on its values: use where()",
                           function, to_string(x.dtype())));
  }
  if (!is_index(x.dtype()))
    throw InvalidArgument(text("{} takes indices of int32 or int64, not {}", function, to_string(x.dtype())));
  const Value source = before_widening(x);
  return settled(is_index(source.dtype()) ? source : x);
}

Value ir::assignable(const Value& values, DType dtype, const Dims& shape) {
  Dims own = values.shape();
  while (own.size() > shape.size() && own[0] == 1) own = spliced(own, 0, 1);
  if (try_broadcast(own, shape) != shape)
    throw InvalidArgument(
        text("cannot assign values of shape {} to shape {}", to_string(values.shape()), to_string(shape)));
  const bool keeps_type = values.dtype() == dtype || is_weak(values);
  return expand(reshape(keeps_type ? converted(values, dtype) : cast(values, dtype), own), shape);
}

Value ir::gather_along(const Value& x, const AxisIndex& at) {
  const AxisIndex found = checked(Op::gather_along, x.shape(), at);
  const Dims shape = resized(x.shape(), found.axis, found.index.size(found.axis));
  const bool is_along_rows = found.axis == x.rank() - 1;
  const Expression& index = inside(found.index);
  if (is_along_rows && index.node.op == Op::topk_positions && index.operands[0] == Expression::of(x))
    return make(node_of(Op::gather_along, x.dtype(), shape, found), {x, found.index});
  if (is_along_rows && x.size(-1) > 1 && shape[found.axis] == 1 && is_floating(x.dtype()) &&
      (follows_product(x) || follows_row_reduction(x)))
    return one_of_each_row(x, found, shape);
  const Value source = before_widening(x);
  return promote(make(node_of(Op::gather_along, source.dtype(), shape, found), {source, found.index}),
                 x.dtype());
}

Value ir::scatter_along(const Value& x, const AxisIndex& at, const Value& values) {
  const AxisIndex found = checked(Op::scatter_along, x.shape(), at);
  check_values("scatter_along", values, x.dtype(),
               resized(x.shape(), found.axis, found.index.size(found.axis)));
  if (element_count(values.shape()) == 0) return with_zero_gradient(x, values);
  return make(node_of(Op::scatter_along, x.dtype(), x.shape(), found), {x, found.index, values});
}

Value ir::sum_along(const Value& values, const AxisIndex& at, std::int64_t size) {
  const Dims shape = resized(values.shape(), axis_in(values.shape(), at.axis), size);
  element_count(shape);
  const AxisIndex found = checked(Op::sum_along, shape, at);
  if (values.dtype() == DType::boolean) throw InvalidArgument("sum_along does not take bools");
  check_values("sum_along", values, values.dtype(), resized(shape, found.axis, found.index.size(found.axis)));
  if (element_count(values.shape()) == 0)
    return with_zero_gradient(filled(shape, values.dtype(), {.real = is_floating(values.dtype()) ? -0.0 : 0}),
                              values);
  return make(node_of(Op::sum_along, values.dtype(), shape, found), {values, found.index});
}

Value ir::index(const Value& x, const TensorSubscript& subscript) {
  const MergedAxes axes(x.shape(), subscript);
  const Value merged = axes.merged(x);
  return reshape(gather_along(merged, axes.at(merged)), axes.shape(merged));
}

Value ir::index_put(const Value& x, const TensorSubscript& subscript, const Value& values, bool accumulate) {
  if (subscript.axes.size() == 1 && subscript.indices.size() == 1 &&
      subscript.indices[0].dtype() == DType::boolean && element_count(values.shape()) == 1)
    return put_where(x, subscript, values, accumulate);
  const MergedAxes axes(x.shape(), subscript);
  const Value merged = axes.merged(x);
  const AxisIndex at = axes.at(merged);
  const Value listed = reshape(assignable(values, x.dtype(), axes.shape(merged)),
                               resized(merged.shape(), at.axis, at.index.size(at.axis)));
  return assign(
      x, [&](const Value& whole) { return axes.merged(whole); }, put_along(merged, at, listed, accumulate));
}

Value index(const Value& x, const Subscripts& indices) { return ir::index(x, tensors_of(indices)); }

Value index_put(const Value& x, const Subscripts& indices, const Value& values, bool accumulate) {
  return ir::index_put(x, tensors_of(indices), values, accumulate);
}

Value index_select(const Value& x, std::int64_t axis, const Value& indices) {
  const Value whole = ir::at_least_vector(x);
  const Value found = ir::gather_along(whole, vector_along("index_select", whole, axis, indices));
  return x.rank() == 0 ? reshape(found, {}) : found;
}

Value gather(const Value& x, std::int64_t axis, const Value& indices) {
  const Value whole = ir::at_least_vector(x);
  const Dims shape = ir::with_rank(indices.shape(), 1);
  const Value part = covered("gather", whole, shape, ir::axis_in(whole.shape(), axis));
  return reshape(ir::gather_along(part, elements_along("gather", shape, axis, indices, false)),
                 indices.shape());
}

Value take_along_dim(const Value& x, const Value& indices, std::int64_t axis) {
  const int position = ir::axis_in(x.shape(), axis);
  if (indices.rank() != x.rank()) {
    throw InvalidArgument(text("take_along_dim: shapes {} and {} must have one rank", to_string(x.shape()),
                               to_string(indices.shape())));
  }
  const Dims across =
      ir::broadcast("take_along_dim", resized(x.shape(), position, 1), resized(indices.shape(), position, 1));
  return ir::gather_along(expand(x, resized(across, position, x.size(position))),
                          elements_along("take_along_dim", x.shape(), position, indices, true));
}

Value embedding(const Value& indices, const Value& table) {
  if (table.rank() != 2)
    throw InvalidArgument(
        text("embedding: the table has shape {}, and must have rank 2", to_string(table.shape())));
  const Value rows = index_select(table, 0, flatten(ir::as_index("embedding", indices)));
  return reshape(rows, ir::spliced(rows.shape(), 0, 1, indices.shape()));
}

Value one_hot(const Value& indices, std::int64_t classes) {
  if (classes < 1)
    throw Unsupported("one_hot needs a positive num_classes, or its shape would depend on values");
  const Value places = checked_place(ir::as_index("one_hot", indices), classes, false);
  return cast(unsqueeze(places, -1) == arange(classes), DType::i64);
}

Value index_copy(const Value& x, std::int64_t axis, const Value& indices, const Value& values) {
  return put_slices("index_copy", x, axis, indices, values, false);
}

Value index_add(const Value& x, std::int64_t axis, const Value& indices, const Value& values) {
  return put_slices("index_add", x, axis, indices, values, true);
}

Value scatter(const Value& x, std::int64_t axis, const Value& indices, const Value& values) {
  return put_elements("scatter", x, axis, indices, values, false);
}

Value scatter_add(const Value& x, std::int64_t axis, const Value& indices, const Value& values) {
  return put_elements("scatter_add", x, axis, indices, values, true);
}

}  // namespace fusemm
