#include "ir/clamps.hpp"

#include <algorithm>
#include <cmath>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

/// A bound in the type of a clamp. A number past the range of an integer type stops there, and does not wrap.
Value as_bound(const Value& bound, DType dtype) {
  const auto literal = literal_of(bound);
  if (!is_integer(dtype) || !is_weak(bound)) return converted(bound, dtype);
  if (!literal) return cast(bound, dtype);
  const auto limit = [&](double end) { return convert({.real = end}, DType::f64, dtype).integer; };
  const std::int64_t number = is_floating(bound.dtype())
                                  ? limit(literal->real)
                                  : std::clamp(literal->integer, limit(-HUGE_VAL), limit(HUGE_VAL));
  return filled({}, dtype, {.integer = number});
}

Value bounded(Op op, const Value& x, const Value& bound, DType dtype, Tie tie) {
  if (is_weak(x) && is_weak(bound)) return extreme_of(op, x, bound, tie);
  return extreme_of(op, promote(x, dtype), as_bound(bound, dtype), tie);
}

}  // namespace

Value clamp(const Value& x, const std::optional<Value>& low, const std::optional<Value>& high,
            Bounds bounds) {
  if (!low && !high) throw InvalidArgument("clamp needs a lower bound, an upper bound or both");
  const Value least = low.value_or(false);
  const Value most = high.value_or(false);
  const DType dtype = result_type({x, least, most});
  const bool are_numbers = is_weak(least) && is_weak(most);
  const Tie open = are_numbers ? Tie::open : Tie::shared;
  const Tie tie = bounds == Bounds::closed ? Tie::closed : open;
  if (!high) return bounded(Op::maximum, x, least, dtype, tie);
  if (!low) return bounded(Op::minimum, x, most, dtype, tie);
  if (are_numbers) return bounded(Op::minimum, bounded(Op::maximum, x, least, dtype, tie), most, dtype, tie);
  // Nothing may stand between the two nodes, not even a broadcast.
  const Value wide = expand(promote(x, dtype), broadcast("clamp", x.shape(), most.shape()));
  return bounded(Op::minimum, bounded(Op::maximum, wide, least, dtype, tie), most, dtype,
                 bounds == Bounds::closed ? Tie::closed_range : Tie::open_range);
}

Value hardtanh(const Value& x, const Value& low, const Value& high) {
  if (x.dtype() == DType::boolean) throw InvalidArgument("hardtanh does not take bools: cast first");
  const DType dtype = is_weak(x) ? result_type({x, low, high}) : x.dtype();
  return bounded(Op::minimum, bounded(Op::maximum, x, low, dtype, Tie::flat), high, dtype, Tie::flat);
}

}  // namespace fusemm::ir
