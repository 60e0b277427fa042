#include "ir/fold.hpp"

#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/integers.hpp"

namespace fusemm::ir {
namespace {

[[noreturn]] void refuse_to_fold(Op op) {
  throw Unsupported(text("{} needs a tensor, and has only numbers", info(op).name));
}

std::int64_t fold_integer(Op op, std::int64_t a, std::int64_t b) {
  std::int64_t result = a;
  bool overflow = false;
  switch (op) {
    case Op::neg: overflow = __builtin_sub_overflow(0, a, &result); break;
    case Op::abs: overflow = a < 0 && __builtin_sub_overflow(0, a, &result); break;
    case Op::add: overflow = __builtin_add_overflow(a, b, &result); break;
    case Op::sub: overflow = __builtin_sub_overflow(a, b, &result); break;
    case Op::mul: overflow = __builtin_mul_overflow(a, b, &result); break;
    case Op::maximum: return std::max(a, b);
    case Op::minimum: return std::min(a, b);
    default:
      if (!needs_integers(op)) refuse_to_fold(op);
      result = integer_primitive(op, a, b);
      overflow = op == Op::bitwise_left_shift
                     ? integer_primitive(Op::bitwise_right_shift, result, b) != a || (b > 63 && a != 0)
                     : op == Op::floor_divide && b == -1 && a != 0 && result == a;
  }
  if (overflow) throw InvalidArgument(text("{} on the integer {} overflows int64", info(op).name, a));
  return result;
}

}  // namespace

double real_arithmetic(Op op, double a, double b) {
  switch (op) {
    case Op::neg: return -a;
    case Op::abs: return std::abs(a);
    case Op::sqrt: return std::sqrt(a);
    case Op::rsqrt: return 1 / std::sqrt(a);
    case Op::floor: return std::floor(a);
    case Op::round: return std::nearbyint(a);
    case Op::exp: return std::exp(a);
    case Op::expm1: return std::expm1(a);
    case Op::log: return std::log(a);
    case Op::log10: return std::log10(a);
    case Op::log1p: return std::log1p(a);
    case Op::tanh: return std::tanh(a);
    case Op::sigmoid: return std::exp(std::min(a, 0.0)) / (1 + std::exp(-std::abs(a)));
    case Op::erf: return std::erf(a);
    case Op::erfc: return std::erfc(a);
    case Op::sin: return std::sin(a);
    case Op::cos: return std::cos(a);
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::div: return a / b;
    case Op::pow: return std::pow(a, b);
    case Op::maximum: return std::isnan(b) ? b : std::max(a, b);
    case Op::minimum: return std::isnan(b) ? b : std::min(a, b);
    default: refuse_to_fold(op);
  }
}

Literal fold(Op op, bool floating, const std::array<Literal, 3>& operands) {
  const auto& [a, b, c] = operands;
  if (op == Op::where) return a.integer != 0 ? b : c;
  const auto truth =
      floating ? fold_comparison(op, a.real, b.real) : fold_comparison(op, a.integer, b.integer);
  if (truth) return {.integer = *truth ? 1 : 0};
  if (floating) return {.real = real_arithmetic(op, a.real, b.real)};
  return {.integer = fold_integer(op, a.integer, b.integer)};
}

}  // namespace fusemm::ir
