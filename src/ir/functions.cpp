// Pointwise functions that are built from primitives. They run once per element, so each is the cheapest form
// that does not cancel.
#include <limits>
#include <numbers>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/clamps.hpp"
#include "ir/formulas.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Each element's column minus its row.
Value diagonal_of(const Value& x) { return arange(x.size(-1)) - unsqueeze(arange(x.size(-2)), 1); }

double largest_of(DType dtype) {
  if (dtype == DType::f64) return std::numeric_limits<double>::max();
  if (dtype == DType::f32) return std::numeric_limits<float>::max();
  // The code before that of infinity, unless the type saturates.
  const std::uint16_t code = encode_float(kInfinity, dtype);
  return decode_float(bits_of(dtype) == 8 ? code : code - 1, dtype);
}

Value interpolated(const Value& start, const Value& end, const Value& weight) {
  const Value is_near_start = abs(weight) < 0.5;
  return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * (end - start);
}

Value log_of_summed_exponentials(const Value& a, const Value& b) {
  const Value high = where(a > b, a, b);
  const Value gap = where(a > b, b, a) - high;
  // Two equal infinities have no gap.
  return where(isnan(gap), a + b, high + log1p(exp(gap)));
}

Value times_log(const Value& x, const Value& y) {
  // Where x is 0 and y has no logarithm, PyTorch gives x no gradient, but y still x / y.
  const Value masked = where((x == 0) & (y <= 0), 0, log(y));
  const Value logarithm = ir::with_gradient(masked, log(masked.rank() == 0 ? y : expand(y, masked.shape())));
  return ir::with_gradient(where((x == 0) & ~isnan(y), 0, x * log(y)), x * logarithm);
}

}  // namespace

// What is left is 0 or NaN, which floor keeps while it stops the gradient.
Value sign(const Value& x) {
  return x.dtype() == DType::boolean ? x : where(x > 0, 1, where(x < 0, -1, floor(x)));
}

Value square(const Value& x) { return pow(x, 2); }
Value reciprocal(const Value& x) { return 1 / x; }
Value ceil(const Value& x) { return is_floating(x.dtype()) ? -floor(-x) : x; }
// Testing against -0.0 keeps this node apart from a user's `x < 0`, which may be made of a rounded x.
Value trunc(const Value& x) { return is_floating(x.dtype()) ? where(x < -0.0, ceil(x), floor(x)) : x; }

Value clamp(const Value& x, const std::optional<Value>& low, const std::optional<Value>& high) {
  return ir::clamp(x, low, high, ir::Bounds::closed);
}

Value lerp(const Value& start, const Value& end, const Value& weight) {
  ir::require_floating("lerp", start);
  return ir::in_registers(interpolated, start, end, weight);
}

Value logaddexp(const Value& a, const Value& b) { return ir::in_registers(log_of_summed_exponentials, a, b); }
Value xlogy(const Value& x, const Value& y) { return ir::in_registers(times_log, x, y); }

Value isnan(const Value& x) { return x != x; }  // NOLINT(misc-redundant-expression)
Value isinf(const Value& x) { return abs(x) == kInfinity; }
Value isfinite(const Value& x) { return abs(x) < kInfinity; }

Value nan_to_num(const Value& x, const Value& nan, const std::optional<Value>& positive_infinity,
                 const std::optional<Value>& negative_infinity) {
  if (!is_floating(x.dtype())) return x;
  const double largest = largest_of(x.dtype());
  const Value capped = masked_fill(x, x == kInfinity, positive_infinity.value_or(largest));
  return masked_fill(masked_fill(capped, x == -kInfinity, negative_infinity.value_or(-largest)), isnan(x),
                     nan);
}

Value masked_fill(const Value& x, const Value& mask, const Value& number) {
  return where(mask, ir::converted(number, ir::settled(x).dtype()), x);
}

Value tril(const Value& x, std::int64_t diagonal) { return masked_fill(x, diagonal_of(x) > diagonal, false); }
Value triu(const Value& x, std::int64_t diagonal) { return masked_fill(x, diagonal_of(x) < diagonal, false); }

Value relu(const Value& x) { return maximum(x, 0); }
Value leaky_relu(const Value& x, const Value& negative_slope) { return where(x > 0, x, x * negative_slope); }
Value silu(const Value& x) { return x * sigmoid(x); }

// An overflow in the branch that is not taken would still make the gradient NaN.
Value elu(const Value& x, const Value& alpha) { return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha); }

Value celu(const Value& x, double alpha) {
  ir::require_floating("celu", x);
  if (alpha == 0) throw InvalidArgument("celu: alpha must not be 0");
  return where(x > 0, x, expm1(where(x > 0, 0, x) / alpha) * alpha);
}

Value selu(const Value& x) {
  constexpr double kAlpha = 1.6732632423543772;
  constexpr double kScale = 1.0507009873554805;
  ir::require_floating("selu", x);
  return kScale * elu(x, kAlpha);
}

Value prelu(const Value& x, const Value& slopes) {
  ir::require_floating("prelu", x);
  const std::int64_t count = element_count(slopes.shape());
  const std::int64_t channels = x.rank() < 2 ? 1 : x.size(1);
  if (slopes.rank() > 1 || (count != 1 && count != channels)) {
    throw InvalidArgument(
        text("prelu: the slopes have shape {}, and must be one, or a vector of {} for shape {}",
             to_string(slopes.shape()), channels, to_string(x.shape())));
  }
  Dims shape = ir::with_rank({}, x.rank());
  if (count != 1) shape[1] = count;
  return where(x > 0, x, where(x > 0, 0, x) * (slopes.rank() == 0 ? slopes : reshape(slopes, shape)));
}

Value softsign(const Value& x) {
  return ir::in_registers([](const Value& real) { return real / (1 + abs(real)); }, x);
}

Value threshold(const Value& x, const Value& limit, const Value& replacement) {
  const Value tensor = ir::settled(x);
  const DType compared = is_floating(x.dtype()) ? register_type(tensor.dtype()) : x.dtype();
  return masked_fill(tensor, ir::promote(tensor, compared) <= ir::converted(limit, compared), replacement);
}

Value logsigmoid(const Value& x) {
  const Value real = ir::floating(x);
  // Unlike minimum and abs, these choices have the right gradient at 0.
  return where(real > 0, 0, real) - log1p(exp(where(real > 0, -real, real)));
}

// 1 + erf(z) would cancel in the left tail.
Value gelu(const Value& x) { return x * (0.5 * erfc(x * (-std::numbers::sqrt2 / 2))); }

// (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel.
Value gelu_tanh(const Value& x) {
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715 * kLinear;
  const Value real = ir::floating(x);
  return real * sigmoid(real * (kLinear + kCubic * square(real)));
}

Value hardsigmoid(const Value& x) { return ir::hardtanh(x + 3.0, 0, 6) * (1.0 / 6); }
Value hardswish(const Value& x) { return x * hardsigmoid(x); }

Value softplus(const Value& x, const Value& beta, const Value& threshold) {
  const Value z = ir::floating(x) * beta;
  // Unlike relu and abs, these choices have the right gradient at 0.
  const Value smooth = where(z > 0, z, 0) + log1p(exp(where(z > 0, -z, z)));
  return where(z > threshold, x, smooth / beta);
}

}  // namespace fusemm
