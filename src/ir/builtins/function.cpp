// Functions of reals, and activations.
#include <numbers>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/builtins/table.hpp"
#include "ir/clamps.hpp"
#include "ir/dropout.hpp"
#include "ir/formulas.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

Value mish(const Value& x) { return x * tanh(softplus(x)); }

/// The nearest power of two is divided out first. So a power gives exactly its exponent, and floor and ceil
/// of the result are right.
Value binary_log(const Value& x) {
  const Value real = floating(x);
  // The clamp keeps the power a normal number. The rest of a larger exponent is too small to spoil the sum.
  const int largest = real.dtype() == DType::f64 ? 1000 : 120;
  const Value whole = clamp(round(log(real) * std::numbers::log2e), -largest, largest);
  const Value exact = whole + log(real / pow(2.0, whole)) * std::numbers::log2e;
  return with_gradient(exact, log(real) * std::numbers::log2e);
}

Value log_odds(const Value& p) {
  // The roots make the gradient NaN outside [0, 1], as the value is, and infinite at both ends.
  return with_gradient(log(p / (1 - p)), 2 * (log(sqrt(p)) - log(sqrt(1 - p))));
}

Outcome call_logit(Args a) {
  const double margin = a.real(1, -1);
  const auto formula = [margin](const Value& p) {
    return log_odds(margin < 0 ? p : where(p < margin, margin, where(p > 1 - margin, 1 - margin, p)));
  };
  return in_registers(formula, a.value(0));
}

Outcome call_hardshrink(Args a) {
  const Value x = a.value(0);
  require_floating("hardshrink", x);
  return where(abs(x) <= a.value(1, 0.5), 0, x);
}

Outcome call_softshrink(Args a) {
  const Value x = a.value(0);
  const double width = a.real(1, 0.5);
  require_floating("softshrink", x);
  if (!(width >= 0)) throw InvalidArgument(text("softshrink: lambd is {}, and must be at least 0", width));
  return where(abs(x) <= width, 0, where(x > 0, x - width, x + width));
}

Outcome call_gelu(Args a) {
  constexpr std::string_view kForms[] = {"none", "tanh"};
  const bool exact = !a.has(1) || find_name("approximation", a.word(1), kForms) == 0;
  return exact ? gelu(a.value(0)) : gelu_tanh(a.value(0));
}

Outcome call_glu(Args a) {
  const Value x = a.value(0);
  const std::int64_t axis = a.integer(1, -1);
  const Values halves = split(x, {x.size(axis) / 2, x.size(axis) / 2}, axis);
  return halves[0] * sigmoid(halves[1]);
}

Outcome call_dropout(Args a) {
  const bool trains = !a.has(2) || a.flag(2);
  if (a.is<Value>(1)) {
    if (trains) throw Unsupported("dropout needs a constant p");
    return a.value(0);
  }
  const double p = a.real(1, 0.5);
  check_dropout_rate(p);
  if (trains && a.has(3)) return dropout(a.value(0), p, a.value(3));
  if (trains && p != 0) throw InvalidArgument("dropout needs seed=, an int64 tensor of one element");
  return a.value(0);
}

// clang-format off
constexpr Builtin kFunctionTable[] = {
    {"exp", kOne, of_one<exp>},
    {"exp2", kOne, FUSEMM_BUILD(pow(2.0, a.value(0)))},
    {"expm1", kOne, of_one<expm1>},
    {"log", kOne, of_one<log>},
    {"log2", kOne, of_one<binary_log>},
    {"log10", kOne, of_one<log10>},
    {"log1p", kOne, of_one<log1p>},
    {"logaddexp", kTwo, of_two<logaddexp>},
    {"xlogy", kTwo, of_two<xlogy>},
    {"logit", "input|x eps", call_logit},
    {"sinh", kOne, of_one<sinh>},
    {"cosh", kOne, of_one<cosh>},
    {"tanh", kOne, of_one<tanh>},
    {"asinh arcsinh", kOne, of_one<asinh>},
    {"acosh arccosh", kOne, of_one<acosh>},
    {"atanh arctanh", kOne, of_one<atanh>},
    {"erf", kOne, of_one<erf>},
    {"erfc", kOne, of_one<erfc>},
    {"ndtr", kOne, FUSEMM_BUILD(0.5 * erfc(a.value(0) * (-std::numbers::sqrt2 / 2)))},
    {"sin", kOne, of_one<sin>},
    {"cos", kOne, of_one<cos>},
    {"tan", kOne, of_one<tan>},
    {"asin arcsin", kOne, of_one<asin>},
    {"acos arccos", kOne, of_one<acos>},
    {"atan arctan", kOne, of_one<atan>},
    {"atan2 arctan2", kTwo, of_two<atan2>},
    {"hypot", kTwo, of_two<hypot>},
    {"deg2rad radians", kOne, FUSEMM_BUILD(a.value(0) * (std::numbers::pi / 180))},
    {"rad2deg degrees", kOne, FUSEMM_BUILD(a.value(0) * (180 / std::numbers::pi))},
    {"sigmoid expit", kOne, of_one<sigmoid>},
    {"logsigmoid log_sigmoid", kOne, of_one<logsigmoid>},
    {"relu", kOne, of_one<relu>},
    {"relu6", kOne, FUSEMM_BUILD(hardtanh(a.value(0), 0, 6))},
    {"hardtanh", "input min_val max_val", FUSEMM_BUILD(hardtanh(a.value(0), a.value(1, -1), a.value(2, 1)))},
    {"leaky_relu", "input|x negative_slope", FUSEMM_BUILD(leaky_relu(a.value(0), a.value(1, 0.01)))},
    {"elu", "input|x alpha", FUSEMM_BUILD(elu(a.value(0), a.value(1, 1)))},
    {"celu", "input|x alpha", FUSEMM_BUILD(celu(a.value(0), a.real(1, 1)))},
    {"selu", kOne, of_one<selu>},
    {"prelu", "input|x weight", of_two<prelu>},
    {"threshold", "input|x threshold value", FUSEMM_BUILD(threshold(a.value(0), a.value(1), a.value(2)))},
    {"softsign", kOne, of_one<softsign>},
    {"hardshrink", "input|x lambd", call_hardshrink},
    {"softshrink", "input|x lambd", call_softshrink},
    {"tanhshrink", kOne, FUSEMM_BUILD(a.value(0) - tanh(a.value(0)))},
    {"gelu", "input|x approximate", call_gelu},
    {"gelu_tanh", kOne, of_one<gelu_tanh>},
    {"silu", kOne, of_one<silu>},
    {"mish", kOne, of_one<mish>},
    {"hardsigmoid", kOne, of_one<hardsigmoid>},
    {"hardswish", kOne, of_one<hardswish>},
    {"softplus", "input|x beta threshold", FUSEMM_BUILD(softplus(a.value(0), a.value(1, 1), a.value(2, 20)))},
    {"glu", "input|x dim|axis", call_glu},
    {"dropout", "input p training|train * seed", call_dropout},
};
// clang-format on

}  // namespace

Builtins function_builtins() { return kFunctionTable; }

}  // namespace fusemm::ir
