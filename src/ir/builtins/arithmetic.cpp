// Arithmetic, types, conditions, and the words that change only gradients.
#include <cmath>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/builtins/table.hpp"
#include "ir/clamps.hpp"
#include "ir/formulas.hpp"
#include "ir/roundings.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

template <Value (*function)(const Value&, const Value&)>
Outcome of_truths(Args a) {
  return function(cast(a.value(0), DType::boolean), cast(a.value(1), DType::boolean));
}

template <DType dtype>
Outcome cast_to(Args a) {
  return cast(a.value(0), dtype);
}

template <Op op, Value (*function)(const Value&, const Value&)>
Outcome with_tie(Args a) {
  if (!a.has(2)) return function(a.value(0), a.value(1));
  return extreme_of(op, a.value(0), a.value(1), static_cast<Tie>(find_name("tie", a.word(2), kTieNames)));
}

template <Value (*extreme)(const Value&, const Value&)>
Outcome past_nan(Args a) {
  const Value x = a.value(0);
  const Value y = a.value(1);
  return where(isnan(y), x, where(isnan(x), y, extreme(x, y)));
}

Value scaled_other(Args a) {
  if (!a.has(2)) return a.value(1);
  const DType dtype = result_type(a.value(0), a.value(1));
  return (dtype == DType::boolean ? cast(a.value(2), dtype) : a.value(2)) * widened_for(a.value(1), dtype);
}

Outcome call_addcmul(Args a) {
  const DType dtype = result_type({a.value(0), a.value(1), a.value(2)});
  const Value factor = is_floating(dtype) ? a.value(3, true) : converted(a.value(3, true), dtype);
  return converted(a.value(0) + factor * widened_for(a.value(1), dtype) * a.value(2), dtype);
}

Outcome call_addcdiv(Args a) {
  require_floating("addcdiv", a.value(is_floating(a.value(1).dtype()) ? 1 : 2));
  const auto formula = [&](const Value& x, const Value& top, const Value& bottom) {
    return x + a.value(3, 1) * top / bottom;
  };
  return in_registers(formula, a.value(0), a.value(1), a.value(2));
}

Bounds bounds_at(Args a, int index) {
  constexpr std::string_view kRules[] = {"closed", "open"};
  return a.has(index) ? static_cast<Bounds>(find_name("bounds", a.word(index), kRules)) : Bounds::closed;
}

Outcome call_div(Args a) {
  if (!a.has(2)) return a.value(0) / a.value(1);
  if (a.word(2) != "floor")
    throw Unsupported("div takes only the rounding_mode 'floor', of integers: use trunc");
  return floor_divide(a.value(0), a.value(1));
}

Outcome call_round(Args a) {
  if (a.integer(1, 0) != 0) throw Unsupported("round takes only decimals=0");
  return round(a.value(0));
}

constexpr std::string_view kScaled = "input|x1 other|x2 * alpha";

// clang-format off
constexpr Builtin kArithmeticTable[] = {
    // Arithmetic
    {"add", kScaled, FUSEMM_BUILD(a.value(0) + scaled_other(a))},
    {"sub subtract", kScaled, FUSEMM_BUILD(a.value(0) - scaled_other(a))},
    {"mul multiply", kTwo, of_two<operator*>},
    {"div divide true_divide", "input|x1 other|x2 * rounding_mode", call_div},
    {"floor_divide", kTwo, of_two<floor_divide>},
    {"remainder mod", kTwo, of_two<operator% >},
    {"bitwise_left_shift left_shift", kTwo, of_two<operator<< >},
    {"bitwise_right_shift right_shift", kTwo, of_two<(operator>>)>},
    {"pow power", "input|x1 exponent|x2", of_two<pow>},
    {"neg negative", kOne, of_one<operator- >},
    {"pos positive", kOne, of_one<itself>},
    {"abs absolute", kOne, of_one<abs>},
    {"sign", kOne, of_one<sign>},
    {"square", kOne, of_one<square>},
    {"sqrt", kOne, of_one<sqrt>},
    {"rsqrt", kOne, of_one<rsqrt>},
    {"reciprocal", kOne, of_one<reciprocal>},
    {"floor", kOne, of_one<floor>},
    {"ceil", kOne, of_one<ceil>},
    {"trunc", kOne, of_one<trunc>},
    {"frac", kOne, FUSEMM_BUILD(a.value(0) - trunc(a.value(0)))},
    {"round rint", "input|a decimals", call_round},
    {"maximum", "input|x1 other|x2 * tie", with_tie<Op::maximum, maximum>},
    {"minimum", "input|x1 other|x2 * tie", with_tie<Op::minimum, minimum>},
    {"fmax", kTwo, past_nan<maximum>},
    {"fmin", kTwo, past_nan<minimum>},
    {"clamp clip", "input|a min|a_min max|a_max * bounds",
     FUSEMM_BUILD(clamp(a.value(0), a.optional_value(1), a.optional_value(2), bounds_at(a, 3)))},
    {"clamp_min", "input min * bounds", FUSEMM_BUILD(clamp(a.value(0), a.value(1), {}, bounds_at(a, 2)))},
    {"clamp_max", "input max * bounds", FUSEMM_BUILD(clamp(a.value(0), {}, a.value(1), bounds_at(a, 2)))},
    {"addcmul", "input tensor1 tensor2 * value", call_addcmul},
    {"addcdiv", "input tensor1 tensor2 * value", call_addcdiv},
    {"lerp", "input end weight", FUSEMM_BUILD(lerp(a.value(0), a.value(1), a.value(2)))},

    // Types
    {"cast to astype type type_as", "input|x dtype|other", FUSEMM_BUILD(cast(a.value(0), a.dtype(1)))},
    {"promote", "input|x dtype", FUSEMM_BUILD(promote(a.value(0), a.dtype(1)))},
    {"as_stored", "input|x dtype", FUSEMM_BUILD(as_stored(a.value(0), a.dtype(1)))},
    {"bool", kOne, cast_to<DType::boolean>},
    {"int", kOne, cast_to<DType::i32>},
    {"long", kOne, cast_to<DType::i64>},
    {"half", kOne, cast_to<DType::f16>},
    {"bfloat16", kOne, cast_to<DType::bf16>},
    {"float", kOne, cast_to<DType::f32>},
    {"double", kOne, cast_to<DType::f64>},

    // Conditions
    {"lt less", kTwo, of_two<operator< >},
    {"le less_equal", kTwo, of_two<operator<= >},
    {"gt greater", kTwo, of_two<(operator>)>},
    {"ge greater_equal", kTwo, of_two<(operator>=)>},
    {"eq", kTwo, of_two<operator== >},
    {"ne not_equal", kTwo, of_two<operator!= >},
    {"and bitwise_and", kTwo, of_two<operator&>},
    {"or bitwise_or", kTwo, of_two<operator|>},
    {"xor bitwise_xor", kTwo, of_two<operator^>},
    {"invert bitwise_not", kOne, of_one<operator~>},
    {"logical_and", kTwo, of_truths<operator&>},
    {"logical_or", kTwo, of_truths<operator|>},
    {"logical_xor", kTwo, of_truths<operator^>},
    {"logical_not", kOne, FUSEMM_BUILD(a.value(0) == false)},
    {"isnan", kOne, of_one<isnan>},
    {"isinf", kOne, of_one<isinf>},
    {"isfinite", kOne, of_one<isfinite>},
    {"isposinf", kOne, FUSEMM_BUILD(a.value(0) == HUGE_VAL)},
    {"isneginf", kOne, FUSEMM_BUILD(a.value(0) == -HUGE_VAL)},
    {"nan_to_num", "input|x nan posinf neginf",
     FUSEMM_BUILD(nan_to_num(a.value(0), a.value(1, 0.0), a.optional_value(2), a.optional_value(3)))},
    {"where", "condition input|x other|y", FUSEMM_BUILD(where(a.value(0), a.value(1), a.value(2)))},
    {"masked_fill", "input mask value", FUSEMM_BUILD(masked_fill(a.value(0), a.value(1), a.value(2)))},
    {"tril", "input|m diagonal|k", FUSEMM_BUILD(tril(a.value(0), a.integer(1, 0)))},
    {"triu", "input|m diagonal|k", FUSEMM_BUILD(triu(a.value(0), a.integer(1, 0)))},

    // Gradients
    {"detach", kOne, of_one<detach>},
    {"with_gradient", "value model", of_two<with_gradient>},
    {"with_zero_gradient", "value origin", of_two<with_zero_gradient>},
};
// clang-format on

}  // namespace

Builtins arithmetic_builtins() { return kArithmeticTable; }

}  // namespace fusemm::ir
