// Reductions, and the search for the best few.
#include "ir/builder.hpp"
#include "ir/builtins/table.hpp"
#include "ir/formulas.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

using ReduceFunction = Value (*)(const Value&, const Dims&, bool);

template <ReduceFunction reducer>
Outcome over_axes(Args a) {
  return reducer(a.value(0), a.axes(1), a.flag(2));
}

template <ReduceFunction reducer>
Outcome over_axes_as(Args a) {
  const Value reduced = reducer(operand_as(a, 3), a.axes(1), a.flag(2));
  return converted(reduced, a.dtype(3, reduced.dtype()));
}

template <ReduceFunction reducer, bool kIfEmpty>
Outcome over_truths(Args a) {
  const Value truths = cast(a.value(0), DType::boolean);
  const Value truth = element_count(truths.shape()) > 0
                          ? reducer(truths, a.axes(1), a.flag(2))
                          : full(sum(truths, a.axes(1), a.flag(2)).shape(), kIfEmpty, DType::boolean);
  // As in PyTorch, `any` and `all` of uint8 give uint8.
  return a.value(0).dtype() == DType::u8 ? promote(truth, DType::u8) : truth;
}

/// PyTorch's `max` and `min` are three functions each.
template <Value (*pairwise)(const Value&, const Value&), ReduceFunction extreme, ReduceFunction position>
Outcome max_or_min(Args a) {
  const Value x = a.value(0);
  if (!a.has(1)) return extreme(x, {}, a.flag(2));
  if (!a.is<std::int64_t>(1) || is_weak(x)) return pairwise(x, a.value(1));
  const Dims axes = a.axes(1);
  const Value place = position(x, axes, true);
  const Value found = chosen_at(extreme(x, axes, true), place, x, axes[0]);
  return a.flag(2) ? Values{found, place} : Values{squeeze(found, axes), squeeze(place, axes)};
}

Value variance(Args a) {
  // PyTorch reads a bool in second place as `unbiased`.
  if (a.is<bool>(1)) return var(a.value(0), {}, a.flag(3), a.flag(1) ? 1 : 0);
  return var(a.value(0), a.axes(1), a.flag(3), a.real(4, !a.has(2) || a.flag(2) ? 1 : 0));
}

/// Where nothing varies the gradient is 0, although that of the root is infinite.
Value deviation(Args a) { return sqrt(flat_at_zero(variance(a))); }

template <Value (*spread)(Args)>
Outcome with_mean(Args a) {
  return Values{spread(a), mean(a.value(0), a.is<bool>(1) ? Dims() : a.axes(1), a.flag(3))};
}

Outcome call_aminmax(Args a) {
  return Values{amin(a.value(0), a.axes(1), a.flag(2)), amax(a.value(0), a.axes(1), a.flag(2))};
}

Value nansum(const Value& x, const Dims& axes, bool keepdim) {
  return sum(masked_fill(x, isnan(x), false), axes, keepdim);
}

Value nanmean(const Value& x, const Dims& axes, bool keepdim) {
  return nansum(x, axes, keepdim) / sum(~isnan(x), axes, keepdim);
}

Outcome call_topk(Args a) {
  const auto [values, positions] = topk(a.value(0), a.integer(1), a.integer(2, -1), !a.has(3) || a.flag(3));
  return Values{values, positions};
}

constexpr std::string_view kAxes = "input|a|x dim|axis keepdim|keepdims";
constexpr std::string_view kAxesAs = "input|a|x dim|axis keepdim|keepdims * dtype";
constexpr std::string_view kVariance = "input|a|x dim|axis unbiased keepdim|keepdims * correction|ddof";

// clang-format off
constexpr Builtin kReductionTable[] = {
    {"sum", kAxesAs, over_axes_as<sum>},
    {"nansum", kAxesAs, over_axes_as<nansum>},
    {"prod", kAxesAs, over_axes_as<prod>},
    {"mean", kAxesAs, over_axes_as<mean>},
    {"nanmean", kAxesAs, over_axes_as<nanmean>},
    {"count_nonzero", kAxes, FUSEMM_BUILD(sum(cast(a.value(0), DType::boolean), a.axes(1), a.flag(2)))},
    {"amax", kAxes, over_axes<amax>},
    {"amin", kAxes, over_axes<amin>},
    {"aminmax", "input|a|x * dim|axis keepdim|keepdims", call_aminmax},
    {"argmax", kAxes, over_axes<argmax>},
    {"argmin", kAxes, over_axes<argmin>},
    {"logsumexp", kAxes, over_axes<logsumexp>},
    {"sumexp", kAxes, over_axes<sumexp>},
    {"any", kAxes, over_truths<amax, false>},
    {"all", kAxes, over_truths<amin, true>},
    {"max", "input dim|axis|other keepdim|keepdims", max_or_min<maximum, amax, argmax>},
    {"min", "input dim|axis|other keepdim|keepdims", max_or_min<minimum, amin, argmin>},
    {"var", kVariance, FUSEMM_BUILD(variance(a))},
    {"std", kVariance, FUSEMM_BUILD(deviation(a))},
    {"var_mean", kVariance, with_mean<variance>},
    {"std_mean", kVariance, with_mean<deviation>},
    {"topk", "input|x k dim|axis largest sorted", call_topk},
};
// clang-format on

}  // namespace

Builtins reduction_builtins() { return kReductionTable; }

}  // namespace fusemm::ir
