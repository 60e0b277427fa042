// Operators, conditions and the pointwise primitives.
#include <cmath>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/clamps.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

using ir::Op;

/// Two values of one type and shape.
struct Matched {
  Value a;
  Value b;
};

Matched matched(Op op, const Value& a, const Value& b, DType dtype) {
  const Dims shape = ir::broadcast(ir::info(op).name, a.shape(), b.shape());
  const bool weak = ir::is_weak(a) && ir::is_weak(b);
  const auto fit = [&](const Value& x) {
    return ir::with_weakness(expand(ir::promote(x, dtype), shape), weak);
  };
  return {fit(a), fit(b)};
}

/// Python adds bools as integers, but a tensor of bools adds as `or`.
DType arithmetic_type(const Value& a, const Value& b) {
  const DType dtype = ir::result_type(a, b);
  return dtype == DType::boolean && ir::is_weak(a) && ir::is_weak(b) ? DType::i64 : dtype;
}

Value unary(Op op, const Value& x) {
  return ir::make({.op = op, .dtype = x.dtype(), .shape = x.shape()}, {x});
}

Value binary(Op op, const Matched& pair) {
  return ir::make({.op = op, .dtype = pair.a.dtype(), .shape = pair.a.shape()}, {pair.a, pair.b});
}

/// A number that is compared with a 16-bit tensor is rounded to that type,
/// or `mask == -1e4` would never hold.
Value comparable(const Value& x, const Value& other, DType dtype) {
  const bool is_rounded =
      (dtype == DType::f16 || dtype == DType::bf16) && ir::holds(dtype, ir::inside(other).exact);
  if (!is_rounded) return x;
  if (const auto literal = ir::literal_of(ir::promote(x, dtype)))
    return ir::filled(x.shape(), dtype, {.real = convert({.real = literal->real}, DType::f32, dtype).real});
  return ir::is_weak(x) ? cast(x, dtype) : x;
}

Value compare(Op op, const Value& a, const Value& b) {
  const DType dtype = ir::result_type(a, b);
  const Matched pair = matched(op, comparable(a, b, dtype), comparable(b, a, dtype), dtype);
  return ir::make({.op = op, .dtype = DType::boolean, .shape = pair.a.shape()}, {pair.a, pair.b});
}

bool is_one(const Value& x) {
  const auto literal = ir::literal_of(x);
  return literal && (literal->real == 1 || literal->integer == 1);
}

/// Whether `x` and its reciprocal are both normal powers of two, even in f32.
bool has_exact_reciprocal(double x) {
  int exponent = 0;
  return std::abs(std::frexp(x, &exponent)) == 0.5 && std::abs(exponent) < 126;
}

/// One of the primitives that take only integers.
Value of_integers(Op op, std::string_view symbol, const Value& a, const Value& b) {
  const DType dtype = arithmetic_type(a, b);
  if (!is_integer(dtype)) throw Unsupported(text("'{}' takes integers, not {}", symbol, to_string(dtype)));
  const Matched pair = matched(op, a, b, dtype);
  // Every empty tensor is a constant 0.
  const auto divisor = element_count(pair.b.shape()) > 0 ? ir::literal_of(pair.b) : std::nullopt;
  if ((op == Op::floor_divide || op == Op::remainder) && divisor && divisor->integer == 0)
    throw InvalidArgument(text("'{}' cannot divide an integer by 0", symbol));
  return binary(op, pair);
}

bool are_bools(const Value& a, const Value& b) { return ir::result_type(a, b) == DType::boolean; }

void refuse_bool(std::string_view what, DType dtype) {
  if (dtype == DType::boolean)
    throw InvalidArgument(text("{} does not take bools: use ~ or ^, or cast first", what));
}

Value ones_like(const Value& x) { return ir::with_weakness(full(x.shape(), 1, x.dtype()), ir::is_weak(x)); }

Value integer_power(const Value& base, std::int64_t exponent) {
  if (exponent == 0) return ir::with_zero_gradient(ones_like(base), base);
  if (exponent == 1) return base;
  const Value half = integer_power(base, exponent / 2);
  const Value even = half * half;
  return exponent % 2 == 0 ? even : even * base;
}

/// The powers that cheaper primitives give to within two roundings.
std::optional<Value> cheap_power(const Value& base, double exponent) {
  if (exponent == 0.5) return sqrt(base);
  if (exponent == -0.5) return rsqrt(base);
  if (exponent != std::floor(exponent) || exponent < -2 || exponent > 4) return std::nullopt;
  return integer_power(exponent < 0 ? reciprocal(base) : base, static_cast<std::int64_t>(std::abs(exponent)));
}

/// PyTorch's `maximum` takes no number. Here that is a threshold, as in relu.
ir::Tie tie_between(const Value& a, const Value& b) {
  const auto is_number = [](const Value& x) { return ir::is_weak(x) && ir::literal_of(x); };
  return is_number(a) || is_number(b) ? ir::Tie::flat : ir::Tie::shared;
}

}  // namespace

Value ir::extreme_of(Op op, const Value& a, const Value& b, Tie tie) {
  const Matched pair = matched(op, a, b, result_type(a, b));
  Node node = {.op = op, .dtype = pair.a.dtype(), .shape = pair.a.shape()};
  if (is_floating(node.dtype) && tie != Tie::shared) node.attributes = {static_cast<std::int64_t>(tie)};
  return make(node, {pair.a, pair.b});
}

Value operator+(const Value& a, const Value& b) {
  const DType dtype = arithmetic_type(a, b);
  return binary(dtype == DType::boolean ? Op::maximum : Op::add, matched(Op::add, a, b, dtype));
}

Value operator-(const Value& a, const Value& b) {
  const DType dtype = arithmetic_type(a, b);
  refuse_bool("subtraction", dtype);
  return binary(Op::sub, matched(Op::sub, a, b, dtype));
}

Value operator*(const Value& a, const Value& b) {
  const DType dtype = arithmetic_type(a, b);
  const Matched pair = matched(Op::mul, a, b, dtype);
  if (is_one(pair.b)) return pair.a;
  if (is_one(pair.a)) return pair.b;
  return binary(dtype == DType::boolean ? Op::minimum : Op::mul, pair);
}

Value operator/(const Value& a, const Value& b) {
  const DType dtype = ir::result_type(a, b);
  const Matched pair =
      matched(Op::div, a, b, is_floating(dtype) ? dtype : ir::result_type(ir::floating(a), b));
  const auto divisor = ir::literal_of(pair.b);
  if (divisor && has_exact_reciprocal(divisor->real)) return pair.a * (1 / divisor->real);
  return binary(Op::div, pair);
}

Value operator-(const Value& x) {
  refuse_bool("negation", x.dtype());
  return unary(Op::neg, x);
}

Value pow(const Value& base, const Value& exponent) {
  const Matched pair = matched(Op::pow, base, exponent, arithmetic_type(base, exponent));
  // The exponent of a narrow integer must not wrap.
  const auto literal = ir::literal_of(is_floating(pair.a.dtype()) ? pair.b : exponent);
  if (is_floating(pair.a.dtype())) {
    const auto cheap = literal ? cheap_power(pair.a, literal->real) : std::nullopt;
    return cheap ? *cheap : binary(Op::pow, pair);
  }
  if (literal && literal->integer >= 0) return integer_power(pair.a, literal->integer);
  if (literal && ir::is_weak(pair.a)) return pow(ir::floating(base), exponent);
  throw Unsupported(
      text("pow of {} needs a constant exponent that is not negative: cast the base to a floating type",
           to_string(pair.a.dtype())));
}

Value abs(const Value& x) { return x.dtype() == DType::boolean ? x : unary(Op::abs, x); }
Value floor(const Value& x) { return is_floating(x.dtype()) ? unary(Op::floor, x) : x; }
Value round(const Value& x) { return is_floating(x.dtype()) ? unary(Op::round, x) : x; }
Value sqrt(const Value& x) { return unary(Op::sqrt, ir::floating(x)); }
Value rsqrt(const Value& x) { return unary(Op::rsqrt, ir::floating(x)); }
Value exp(const Value& x) { return unary(Op::exp, ir::floating(x)); }
Value expm1(const Value& x) { return unary(Op::expm1, ir::floating(x)); }
Value log(const Value& x) { return unary(Op::log, ir::floating(x)); }
Value log10(const Value& x) { return unary(Op::log10, ir::floating(x)); }
Value log1p(const Value& x) { return unary(Op::log1p, ir::floating(x)); }
Value tanh(const Value& x) { return unary(Op::tanh, ir::floating(x)); }
Value sigmoid(const Value& x) { return unary(Op::sigmoid, ir::floating(x)); }
Value erf(const Value& x) { return unary(Op::erf, ir::floating(x)); }
Value erfc(const Value& x) { return unary(Op::erfc, ir::floating(x)); }
Value sin(const Value& x) { return unary(Op::sin, ir::floating(x)); }
Value cos(const Value& x) { return unary(Op::cos, ir::floating(x)); }

Value maximum(const Value& a, const Value& b) { return ir::extreme_of(Op::maximum, a, b, tie_between(a, b)); }

Value minimum(const Value& a, const Value& b) { return ir::extreme_of(Op::minimum, a, b, tie_between(a, b)); }

Value operator<(const Value& a, const Value& b) { return compare(Op::less, a, b); }
Value operator<=(const Value& a, const Value& b) { return compare(Op::less_equal, a, b); }
Value operator>(const Value& a, const Value& b) { return b < a; }
Value operator>=(const Value& a, const Value& b) { return b <= a; }
Value operator==(const Value& a, const Value& b) { return compare(Op::equal, a, b); }
Value operator!=(const Value& a, const Value& b) { return compare(Op::not_equal, a, b); }

Value floor_divide(const Value& a, const Value& b) { return of_integers(Op::floor_divide, "//", a, b); }
Value operator%(const Value& a, const Value& b) { return of_integers(Op::remainder, "%", a, b); }
Value operator<<(const Value& a, const Value& b) { return of_integers(Op::bitwise_left_shift, "<<", a, b); }
Value operator>>(const Value& a, const Value& b) { return of_integers(Op::bitwise_right_shift, ">>", a, b); }

Value operator&(const Value& a, const Value& b) {
  return are_bools(a, b) ? minimum(a, b) : of_integers(Op::bitwise_and, "&", a, b);
}

Value operator|(const Value& a, const Value& b) {
  return are_bools(a, b) ? maximum(a, b) : of_integers(Op::bitwise_or, "|", a, b);
}

Value operator^(const Value& a, const Value& b) {
  return are_bools(a, b) ? a != b : of_integers(Op::bitwise_xor, "^", a, b);
}

Value operator~(const Value& x) {
  return x.dtype() == DType::boolean ? x == false : of_integers(Op::bitwise_xor, "~", x, -1);
}

Value where(const Value& condition, const Value& if_true, const Value& if_false) {
  if (condition.dtype() != DType::boolean) {
    throw InvalidArgument(text("where: the condition is {}, and must be bool", to_string(condition.dtype())));
  }
  const Matched pair = matched(Op::where, if_true, if_false, ir::result_type(if_true, if_false));
  if (ir::is_weak(condition) && ir::is_weak(pair.a)) {
    return ir::make({.op = Op::where, .dtype = pair.a.dtype()}, {condition, pair.a, pair.b});
  }
  const Dims shape = ir::broadcast("where", condition.shape(), pair.a.shape());
  const Value a = expand(pair.a, shape);
  return ir::make({.op = Op::where, .dtype = a.dtype(), .shape = shape},
                  {expand(condition, shape), a, expand(pair.b, shape)});
}

}  // namespace fusemm
