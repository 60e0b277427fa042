#include "lower/interpret.hpp"

#include <cmath>
#include <limits>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/fold.hpp"
#include "ir/integers.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Unsigned, so that it wraps.
std::uint64_t integer_arithmetic(Op op, std::int64_t a, std::int64_t b) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  switch (op) {
    case Op::neg: return -x;
    case Op::abs: return a < 0 ? -x : x;
    case Op::add: return x + y;
    case Op::sub: return x - y;
    case Op::mul: return x * y;
    case Op::maximum: return a > b ? x : y;
    case Op::minimum: return a < b ? x : y;
    default: throw LaunchError(text("{} has no meaning for integers", ir::info(op).name));
  }
}

Element arithmetic(Op op, DType dtype, Element a, Element b) {
  if (is_floating(dtype))
    return convert({.real = ir::real_arithmetic(op, a.real, b.real)}, DType::f64, dtype);
  if (ir::needs_integers(op)) {
    return {.integer = dtype == DType::i32 ? ir::integer_primitive(op, static_cast<std::int32_t>(a.integer),
                                                                   static_cast<std::int32_t>(b.integer))
                                           : ir::integer_primitive(op, a.integer, b.integer)};
  }
  const auto wrapped = static_cast<std::int64_t>(integer_arithmetic(op, a.integer, b.integer));
  return {.integer = dtype == DType::i32 ? static_cast<std::int32_t>(wrapped) : wrapped};
}

bool holds(Op op, DType dtype, Element a, Element b) {
  return is_floating(dtype) ? ir::fold_comparison(op, a.real, b.real).value()
                            : ir::fold_comparison(op, a.integer, b.integer).value();
}

}  // namespace

DType type_of(const Instruction& instruction) { return register_type(instruction.dtype); }

Element evaluate(const Instruction& instruction, std::span<const Instruction> program,
                 std::span<const Element> values) {
  const Op op = instruction.op;
  if (op == Op::constant) {
    if (!is_floating(instruction.dtype)) return {.integer = instruction.literal.integer};
    return convert({.real = instruction.literal.real}, DType::f64, instruction.dtype);
  }
  const DType operand_type = type_of(program[instruction.operands[0]]);
  const Element a = values[instruction.operands[0]];
  const Element b = ir::info(op).operands > 1 ? values[instruction.operands[1]] : a;
  switch (op) {
    case Op::promote:
    case Op::cast: return convert(a, operand_type, instruction.dtype);
    case Op::less:
    case Op::less_equal:
    case Op::equal:
    case Op::not_equal: return {.integer = holds(op, operand_type, a, b) ? 1 : 0};
    case Op::where: return a.integer != 0 ? b : values[instruction.operands[2]];
    default: return arithmetic(op, instruction.dtype, a, b);
  }
}

bool Reducer::beats(const State& a, const State& b) const {
  const bool a_is_nan = is_floating(operand_) && std::isnan(a.value.real);
  const bool b_is_nan = is_floating(operand_) && std::isnan(b.value.real);
  if (a_is_nan != b_is_nan) return a_is_nan;
  if (a_is_nan || holds(Op::equal, operand_, a.value, b.value)) return a.position <= b.position;
  return holds(Op::less, operand_, a.value, b.value) == (op_ == Op::amin || op_ == Op::argmin);
}

Reducer::State Reducer::combine(const State& a, const State& b) const {
  if (a.count == 0) return b;
  if (b.count == 0) return a;
  const bool a_wins = beats(a, b);
  State folded = a_wins ? a : b;
  const State& other = a_wins ? b : a;
  folded.count += other.count;
  if (op_ == Op::sum || op_ == Op::mean) folded.value = arithmetic(Op::add, operand_, a.value, b.value);
  if (op_ == Op::logsumexp || op_ == Op::sumexp) {
    // Equal infinities have no difference.
    const double gap = other.value.real == folded.value.real ? 0 : other.value.real - folded.value.real;
    folded.exponentials += other.exponentials * std::exp(gap);
  }
  return folded;
}

Element Reducer::finish(const State& state) const {
  const auto rounded = [&](double value) { return convert({.real = value}, DType::f64, operand_); };
  switch (op_) {
    case Op::mean: return rounded(state.value.real / static_cast<double>(state.count));
    case Op::argmax:
    case Op::argmin: return {.integer = state.position};
    case Op::logsumexp: return rounded(state.value.real + std::log(state.exponentials));
    case Op::sumexp: return rounded(std::isfinite(state.value.real) ? state.exponentials : kNan);
    default: return state.value;
  }
}

DType Reducer::result_type() const { return is_arg_reduction(op_) ? DType::i64 : operand_; }

}  // namespace fusemm::lower
