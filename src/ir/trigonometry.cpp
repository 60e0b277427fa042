// The circular and hyperbolic functions that are not primitives, and their inverses.
#include <cmath>
#include <numbers>
#include <span>

#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/formulas.hpp"

namespace fusemm {
namespace {

using std::numbers::pi;

// (atan(t) / t - 1) / t^2 as a polynomial in t^2, highest power first. Each interpolates at the Chebyshev
// nodes of [0, 0.175], which leaves atan a relative error of 3e-9 and of 7e-18.
constexpr double kArctangentF32[] = {-0.0641029096, 0.107310426, -0.142627698, 0.199995059, -0.333333316};
constexpr double kArctangentF64[] = {-0.018883355808384617, 0.03898958622591852,  -0.050769866434841826,
                                     0.05856515406881564,   -0.06664321511766867, 0.07692169570404024,
                                     -0.09090903985875583,  0.1111111100053189,   -0.14285714284481604,
                                     0.19999999999994625,   -0.3333333333333333};

/// Past this, 1 is lost beside x^2 even in f64, and x^2 still fits f32.
constexpr double kDwarfsOne = 1e9;

/// True for -0.0 too.
Value has_minus_sign(const Value& x) { return x + reciprocal(x) < 0; }

Value negated_if(const Value& condition, const Value& x) { return where(condition, -x, x); }

/// The arctangent of a ratio from 0 to 1. Past tan(pi / 8), the angle is measured from the diagonal.
Value octant_angle(const Value& ratio) {
  const Value is_upper = ratio > std::numbers::sqrt2 - 1;
  const Value t = where(is_upper, (ratio - 1) / (ratio + 1), ratio);
  const Value z = square(t);
  using Coefficients = std::span<const double>;
  const auto coefficients =
      t.dtype() == DType::f64 ? Coefficients(kArctangentF64) : Coefficients(kArctangentF32);
  Value series = coefficients.front();
  for (const double coefficient : coefficients.subspan(1)) series = series * z + coefficient;
  const Value angle = t + t * z * series;
  return where(is_upper, angle + pi / 4, angle);
}

/// `ratio` is the shorter leg over the longer one.
Value quadrant_angle(const Value& ratio, const Value& is_steep) {
  const Value angle = octant_angle(ratio);
  return where(is_steep, pi / 2 - angle, angle);
}

/// `angle`, differentiated as atan(turn). `turn` is the tangent of the angle's change, so it is 0, and two
/// terms of the series give the first four derivatives exactly.
Value turning_by(const Value& angle, const Value& turn) {
  return ir::with_gradient(angle, turn - pow(turn, 3) * (1.0 / 3));
}

Value angle_of_slope(const Value& x) {
  const Value is_steep = abs(x) > 1;
  const Value angle = quadrant_angle(where(is_steep, reciprocal(abs(x)), abs(x)), is_steep);
  // Further out the square overflows, and the derivative is 0.
  const Value slope = where(square(x) == HUGE_VAL, 0, x);
  const Value here = detach(slope);
  return turning_by(negated_if(has_minus_sign(x), angle), (slope - here) / (1 + here * slope));
}

Value angle_of_point(const Value& y, const Value& x) {
  const Value shorter = minimum(abs(y), abs(x));
  const Value longer = maximum(abs(y), abs(x));
  // Two zeros lie along the axis, and two infinities along the diagonal.
  const Value ratio = where(isnan(shorter / longer), sign(shorter), shorter / longer);
  const Value acute = quadrant_angle(ratio, abs(y) > abs(x));
  const Value angle = negated_if(has_minus_sign(y), where(has_minus_sign(x), pi - acute, acute));

  // The cross and dot products with the point's own direction. The gradient is 0 at 0 and at infinity.
  const Value is_flat = (longer == 0) | isinf(longer);
  const Value across = where(is_flat, 0, y);
  const Value along = where(is_flat, 1, x);
  const Value scale = detach(where(is_flat, 1, longer));
  const Value sine = detach(across) / scale;
  const Value cosine = detach(along) / scale;
  const Value cross = cosine * (across - detach(across)) - sine * (along - detach(along));
  return turning_by(angle, cross / (cosine * along + sine * across));
}

/// sqrt(1 - x^2). The factors do not cancel near 1, but would make the gradient NaN at 1.
Value other_leg(const Value& x) { return sqrt(ir::with_gradient((1 - x) * (1 + x), 1 - square(x))); }

/// Both hyperbolic functions follow from those of x / 2 with no cancellation, and no early overflow.
struct HalfExponentials {
  explicit HalfExponentials(const Value& x)
      : rising(expm1(maximum(0.5 * x, kNegligible))), falling(expm1(maximum(-0.5 * x, kNegligible))) {}

  /// Below this expm1 is -1. Its slope of 0 must not meet an infinite gradient.
  static constexpr double kNegligible = -40;
  Value rising;
  Value falling;
};

Value hyperbolic_sine(const Value& x) {
  const HalfExponentials half(x);
  return (half.rising - half.falling) * (1 + 0.5 * (half.rising + half.falling));
}

Value hyperbolic_cosine(const Value& x) {
  const HalfExponentials half(x);
  const Value gap = half.rising - half.falling;
  return 1 + 0.5 * gap * gap;
}

/// near(x), or log(2x) where x is so large that they agree. The branch that is not taken gets a harmless
/// argument, so that the gradient stays finite.
Value logarithmic_far_out(const Value& x, Value (*near)(const Value&)) {
  const Value is_far = x > kDwarfsOne;
  return where(is_far, log(where(is_far, x, 2)) + std::numbers::ln2, near(where(is_far, 2, x)));
}

Value area_sine(const Value& x) {
  const auto near = [](const Value& a) { return log1p(a + square(a) / (1 + sqrt(1 + square(a)))); };
  const Value is_negative = has_minus_sign(x);
  return negated_if(is_negative, logarithmic_far_out(negated_if(is_negative, x), near));
}

Value area_cosine(const Value& x) {
  return logarithmic_far_out(x, [](const Value& a) { return log1p(a - 1 + sqrt(a - 1) * sqrt(a + 1)); });
}

Value hypotenuse(const Value& a, const Value& b) {
  const Value longer = maximum(abs(a), abs(b));
  // The gradient is multiplied by the scale before it is divided by it.
  const double largest = a.dtype() == DType::f64 ? 0x1p514 : 0x1p66;
  const Value scale = detach(where((longer > 0) & isfinite(longer), minimum(longer, largest), 1));
  return where(isinf(a) | isinf(b), HUGE_VAL, scale * sqrt(square(a / scale) + square(b / scale)));
}

}  // namespace

Value tan(const Value& x) {
  return ir::in_registers([](const Value& angle) { return sin(angle) / cos(angle); }, x);
}

Value asin(const Value& x) {
  return ir::in_registers([](const Value& sine) { return angle_of_point(sine, other_leg(sine)); }, x);
}

Value acos(const Value& x) {
  return ir::in_registers([](const Value& cosine) { return angle_of_point(other_leg(cosine), cosine); }, x);
}

Value atan(const Value& x) { return ir::in_registers(angle_of_slope, x); }
Value atan2(const Value& y, const Value& x) { return ir::in_registers(angle_of_point, y, x); }
Value hypot(const Value& a, const Value& b) { return ir::in_registers(hypotenuse, a, b); }

Value sinh(const Value& x) { return ir::in_registers(hyperbolic_sine, x); }
Value cosh(const Value& x) { return ir::in_registers(hyperbolic_cosine, x); }
Value asinh(const Value& x) { return ir::in_registers(area_sine, x); }
Value acosh(const Value& x) { return ir::in_registers(area_cosine, x); }

Value atanh(const Value& x) {
  return ir::in_registers([](const Value& real) { return 0.5 * (log1p(real) - log1p(-real)); }, x);
}

}  // namespace fusemm
