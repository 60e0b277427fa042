// The reductions of the language, from their primitives.
#include <algorithm>
#include <limits>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

using ir::Op;

/// Rank 0 reduces as a vector of one does.
Value with_an_axis(const Value& x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Dims reduced_axes(const Value& x, const Dims& axes) {
  const Dims shape = ir::with_rank(x.shape(), 1);
  Dims found = axes.empty() ? ir::all_axes(shape.size()) : ir::axes_in(shape, axes);
  std::sort(found.begin(), found.end());
  return found;
}

std::int64_t reduced_count(const Value& x, const Dims& axes) {
  std::int64_t count = 1;
  for (const std::int64_t axis : reduced_axes(x, axes)) count *= ir::with_rank(x.shape(), 1)[axis];
  return count;
}

double reduction_of_nothing(Op op, const Value& x, const Dims& axes) {
  switch (op) {
    case Op::sum:
    case Op::sumexp: return 0;
    case Op::mean: return std::numeric_limits<double>::quiet_NaN();
    case Op::logsumexp: return -std::numeric_limits<double>::infinity();
    default:
      throw InvalidArgument(text("{} over axes {} of shape {} is empty, and needs at least one element",
                                 ir::info(op).name, to_string(axes), to_string(x.shape())));
  }
}

Value reduce(Op op, const Value& x, const Dims& axes, bool keepdim) {
  const Value operand = with_an_axis(x);
  ir::Node node = {.op = op,
                   .dtype = is_arg_reduction(op) ? DType::i64 : operand.dtype(),
                   .shape = operand.shape(),
                   .attributes = reduced_axes(x, axes)};
  for (const std::int64_t axis : node.attributes) node.shape[axis] = 1;
  const Value kept =
      reduced_count(x, axes) > 0
          ? ir::make(node, {operand})
          : ir::with_zero_gradient(
                ir::filled(node.shape, node.dtype, {.real = reduction_of_nothing(op, x, node.attributes)}),
                x);
  return keepdim && x.rank() > 0 ? kept : squeeze(kept, node.attributes);
}

/// No primitive reduces bools.
Value as_number(const Value& x) { return x.dtype() == DType::boolean ? ir::promote(x, DType::i32) : x; }

Value extreme(Op op, const Value& x, const Dims& axes, bool keepdim) {
  const Value found = reduce(op, as_number(x), axes, keepdim);
  return x.dtype() == DType::boolean ? found != 0 : found;
}

Value centred(const Value& x, const Dims& axes) { return x - mean(x, axes, true); }

/// With no elements there is no maximum, and nothing to subtract it from. Softmax is the same whatever is
/// subtracted, so the maximum has no gradient, here or in `sumexp`.
Value below_maximum(const Value& x, std::int64_t axis) {
  return reduced_count(x, {axis}) == 0 ? x : x - detach(amax(x, {axis}, true));
}

}  // namespace

Value ir::sumexp(const Value& x, const Dims& axes, bool keepdim) {
  return reduce(Op::sumexp, floating(x), axes, keepdim);
}

Value ir::chosen_at(const Value& extreme, const Value& position, const Value& x, std::int64_t axis) {
  if (x.rank() == 0) return extreme;
  Dims along = with_rank({}, x.rank());
  along[axis_in(x.shape(), axis)] = x.size(axis);
  const Value is_chosen = reshape(arange(x.size(axis)), along) == position;
  return is_floating(x.dtype()) ? with_gradient(extreme, sum(where(is_chosen, x, 0), {axis}, true)) : extreme;
}

Value sum(const Value& x, const Dims& axes, bool keepdim) {
  return reduce(Op::sum, is_floating(x.dtype()) ? x : ir::promote(x, DType::i64), axes, keepdim);
}

Value mean(const Value& x, const Dims& axes, bool keepdim) {
  return reduce(Op::mean, ir::floating(x), axes, keepdim);
}
Value amax(const Value& x, const Dims& axes, bool keepdim) { return extreme(Op::amax, x, axes, keepdim); }
Value amin(const Value& x, const Dims& axes, bool keepdim) { return extreme(Op::amin, x, axes, keepdim); }
Value argmax(const Value& x, const Dims& axes, bool keepdim) {
  return reduce(Op::argmax, as_number(x), axes, keepdim);
}
Value argmin(const Value& x, const Dims& axes, bool keepdim) {
  return reduce(Op::argmin, as_number(x), axes, keepdim);
}

Value logsumexp(const Value& x, const Dims& axes, bool keepdim) {
  return reduce(Op::logsumexp, ir::floating(x), axes, keepdim);
}

// Two passes, since mean(x * x) - mean(x)^2 cancels.
Value var(const Value& x, const Dims& axes, bool keepdim, double correction) {
  const double freedom = std::max(static_cast<double>(reduced_count(x, axes)) - correction, 0.0);
  return sum(square(centred(x, axes)), axes, keepdim) / freedom;
}

Value softmax(const Value& x, std::int64_t axis) {
  const Value real = ir::floating(x);
  return exp(below_maximum(real, axis)) * reciprocal(ir::sumexp(real, {axis}, true));
}

// x - logsumexp(x) would lose the small differences between large inputs.
Value log_softmax(const Value& x, std::int64_t axis) {
  const Value real = ir::floating(x);
  return below_maximum(real, axis) - log(ir::sumexp(real, {axis}, true));
}

Value rms_norm(const Value& x, const Dims& axes, const Value& epsilon) {
  return x * rsqrt(mean(square(ir::floating(x)), axes, true) + epsilon);
}

Value layer_norm(const Value& x, const Dims& axes, const Value& epsilon) {
  return rms_norm(centred(x, axes), axes, epsilon);
}

}  // namespace fusemm
