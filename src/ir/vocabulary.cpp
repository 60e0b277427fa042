#include "ir/vocabulary.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/arguments.hpp"
#include "ir/builder.hpp"
#include "ir/clamps.hpp"
#include "ir/dropout.hpp"
#include "ir/indexing.hpp"
#include "ir/roundings.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

using Args = const BoundArguments&;

// Each of these fits one shape of function to the table.

template <Value (*function)(const Value&)>
Outcome of_one(Args a) {
  return function(a.value(0));
}

template <Value (*function)(const Value&, const Value&)>
Outcome of_two(Args a) {
  return function(a.value(0), a.value(1));
}

template <Value (*function)(const Value&, const Value&)>
Outcome of_truths(Args a) {
  return function(cast(a.value(0), DType::boolean), cast(a.value(1), DType::boolean));
}

template <DType dtype>
Outcome cast_to(Args a) {
  return cast(a.value(0), dtype);
}

using ReduceFunction = Value (*)(const Value&, const Dims&, bool);

Value operand_as(Args a, int dtype) { return a.has(dtype) ? cast(a.value(0), a.dtype(dtype)) : a.value(0); }

template <ReduceFunction reducer>
Outcome over_axes(Args a) {
  return reducer(a.value(0), a.axes(1), a.flag(2));
}

template <ReduceFunction reducer>
Outcome over_axes_as(Args a) {
  const Value reduced = reducer(operand_as(a, 3), a.axes(1), a.flag(2));
  return converted(reduced, a.dtype(3, reduced.dtype()));
}

template <ReduceFunction reducer>
Outcome over_truths(Args a) {
  const Value truth = reducer(cast(a.value(0), DType::boolean), a.axes(1), a.flag(2));
  // PyTorch's masks were once bytes.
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

template <Op op, Value (*function)(const Value&, const Value&)>
Outcome with_tie(Args a) {
  if (!a.has(2)) return function(a.value(0), a.value(1));
  return extreme_of(op, a.value(0), a.value(1), static_cast<Tie>(find_name("tie", a.word(2), kTieNames)));
}

template <int number>
Outcome filled_with(Args a) {
  return full(a.dims(0), number, a.dtype(1, DType::f32));
}

Value full_like(Args a, const Value& number, int dtype) {
  return full(a.value(0).shape(), number, a.dtype(dtype, settled(a.value(0)).dtype()));
}

// Functions that only the vocabulary has.

Value itself(const Value& x) { return x; }
Value log_sigmoid(const Value& x) {
  const Value real = floating(x);
  // Unlike minimum and abs, these choices have the right gradient at 0.
  return where(real > 0, 0, real) - log1p(exp(where(real > 0, -real, real)));
}
Value mish(const Value& x) { return x * tanh(softplus(x)); }
Value outer(const Value& a, const Value& b) { return unsqueeze(flatten(a), 1) * flatten(b); }

/// The nearest power of two is divided out first. So a power gives exactly its exponent, and floor and ceil
/// of the result are right.
Value binary_log(const Value& x) {
  const Value real = floating(x);
  // The power stays well within the normal numbers. What is left beyond it is too small to spoil the sum.
  const int largest = real.dtype() == DType::f64 ? 1000 : 120;
  const Value whole = clamp(round(log(real) * std::numbers::log2e), -largest, largest);
  const Value exact = whole + log(real / pow(2.0, whole)) * std::numbers::log2e;
  return with_gradient(exact, log(real) * std::numbers::log2e);
}

Value reversed_axes(const Value& x) {
  Dims order = all_axes(x.rank());
  std::reverse(order.begin(), order.end());
  return permute(x, order);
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

Outcome call_arange(Args a) {
  const Value indices = a.has(1) ? arange(a.integer(0, 0), a.integer(1), a.integer(2, 1))
                                 : arange(0, a.integer(0), a.integer(2, 1));
  return cast(indices, a.dtype(3, DType::i64));
}

Value variance(Args a) {
  // PyTorch reads a bool in second place as `unbiased`.
  if (a.is<bool>(1)) return var(a.value(0), {}, a.flag(3), a.flag(1) ? 1 : 0);
  return var(a.value(0), a.axes(1), a.flag(3), a.real(4, !a.has(2) || a.flag(2) ? 1 : 0));
}

/// Where nothing varies the gradient is 0, although that of the root is infinite.
Outcome call_std(Args a) {
  const Value squared = variance(a);
  return sqrt(where(squared == 0, 0, squared));
}

Dims normalized_axes(Args a) {
  const Dims shape = a.value(0).shape();
  const Dims sizes = a.dims(1);
  const int first = shape.size() - sizes.size();
  if (sizes.empty() || first < 0 || spliced(shape, 0, first) != sizes) {
    throw InvalidArgument(
        text("normalized_shape {} must be the last sizes of shape {}", to_string(sizes), to_string(shape)));
  }
  return spliced(all_axes(shape.size()), 0, first);
}

Outcome call_rms_norm(Args a) {
  const Value x = floating(a.value(0));
  const double epsilon = x.dtype() == DType::f64 ? std::numeric_limits<double>::epsilon()
                                                 : std::numeric_limits<float>::epsilon();
  return promote(rms_norm(x, normalized_axes(a), a.value(3, epsilon)) * a.value(2, 1), x.dtype());
}

Outcome call_layer_norm(Args a) {
  const Value x = floating(a.value(0));
  const Value scaled = layer_norm(x, normalized_axes(a), a.value(4, 1e-5)) * a.value(2, 1);
  return promote(a.has(3) ? scaled + a.value(3) : scaled, x.dtype());
}

Outcome call_product(Args a) {
  const Value product = matmul(a.value(0), a.value(1));
  return a.has(2) ? cast(product, a.dtype(2)) : product;
}

Outcome call_transpose(Args a) {
  const Value x = a.value(0);
  if (a.is<Integers>(1) && !a.has(2)) return permute(x, a.dims(1));
  if (a.has(1) || a.has(2)) return transpose(x, a.integer(1), a.integer(2));
  if (x.rank() <= 2) return reversed_axes(x);
  throw InvalidArgument(text("transpose of shape {} needs its two axes, or use mT", to_string(x.shape())));
}

Outcome call_unsqueeze(Args a) {
  Value x = a.value(0);
  Dims places = axes_in(with_rank(x.shape(), x.rank() + a.dims(1).size()), a.dims(1));
  std::sort(places.begin(), places.end());
  for (const std::int64_t place : places) x = unsqueeze(x, place);
  return x;
}

Outcome call_flip(Args a) {
  Value x = a.value(0);
  for (const std::int64_t axis : a.has(1) ? axes_in(x.shape(), a.dims(1)) : all_axes(x.rank())) {
    x = slice(x, axis, std::nullopt, std::nullopt, -1);
  }
  return x;
}

Outcome call_narrow(Args a) {
  const std::int64_t size = a.value(0).size(a.integer(1));
  const std::int64_t start = a.integer(2) == size ? size : index_in(size, a.integer(2));
  const std::int64_t length = a.integer(3);
  if (length < 0 || length > size - start) {
    throw InvalidArgument(
        text("narrow: {} elements from {} on do not fit a size of {}", length, start, size));
  }
  return slice(a.value(0), a.integer(1), start, start + length);
}

Integers repeated(std::int64_t count, std::int64_t size) {
  check_piece_count(count);
  Integers sizes(count, size);
  return sizes;
}

Outcome call_split(Args a) {
  const Value x = a.value(0);
  const std::int64_t axis = a.integer(2, 0);
  if (!a.is<std::int64_t>(1)) return split(x, a.integers(1), axis);
  const std::int64_t each = a.integer(1);
  if (each < 1) throw InvalidArgument(text("split: the size is {}, and must be at least 1", each));
  Integers sizes = repeated(x.size(axis) / each, each);
  if (sizes.empty() || x.size(axis) % each != 0) sizes.push_back(x.size(axis) % each);
  return split(x, sizes, axis);
}

Outcome call_tensor_split(Args a) {
  const Value x = a.value(0);
  const std::int64_t axis = a.integer(2, 0);
  if (a.is<std::int64_t>(1)) {
    const std::int64_t count = a.integer(1);
    if (count < 1)
      throw InvalidArgument(text("tensor_split: the count is {}, and must be at least 1", count));
    Integers sizes = repeated(count, x.size(axis) / count);
    for (std::int64_t longer = 0; longer < x.size(axis) % count; ++longer) ++sizes[longer];
    return split(x, sizes, axis);
  }
  Values pieces;
  std::int64_t start = 0;
  for (const std::int64_t stop : a.integers(1))
    pieces.push_back(slice(x, axis, std::exchange(start, stop), stop));
  pieces.push_back(slice(x, axis, start, std::nullopt));
  return pieces;
}

/// Of a primitive whose index is its second parameter, and whose last two are `axis` and `wraps`.
AxisIndex axis_index(Args a, int axis) { return {a.integer(axis), a.value(1), a.flag(axis + 1)}; }

/// From `indices`, which is the second parameter, and `axes` and `position`.
TensorSubscript subscript_of(Args a, int axes) {
  const Values indices = a.values(1);
  return {a.has(axes) ? a.dims(axes) : all_axes(static_cast<int>(indices.size())), indices,
          a.optional_integer(axes + 1)};
}

Outcome call_take_along_dim(Args a) {
  if (a.has(2)) return take_along_dim(a.value(0), a.value(1), a.integer(2));
  return take_along_dim(flatten(a.value(0)), flatten(a.value(1)), 0);
}

Outcome call_take(Args a) {
  return index(a.has(2) ? a.value(0) : flatten(a.value(0)), TensorSubscript{{a.integer(2, 0)}, {a.value(1)}});
}

Outcome call_embedding(Args a) {
  if (a.has(3) || a.flag(5) || a.flag(6))
    throw Unsupported("embedding takes no max_norm, scale_grad_by_freq or sparse");
  const Value rows = embedding(a.value(0), a.value(1));
  if (!a.has(2)) return rows;
  const Value is_padding = unsqueeze(a.value(0), -1) == index_in(a.value(1).size(0), a.integer(2));
  return with_gradient(rows, where(is_padding, 0, rows));
}

Outcome call_index_fill(Args a) {
  const Value x = a.value(0);
  const TensorSubscript places{{a.integer(1)}, {flatten(a.value(2))}};
  Value filled = index_put(x, places, a.value(3), false);
  if (!is_floating(x.dtype()) || literal_of(a.value(3))) return filled;
  // Unlike in index_put, a repeated index gives the value its gradient only once.
  const Value is_filled = index_put(full(x.shape(), false, DType::boolean), places, true, false);
  return with_gradient(filled, where(is_filled, assignable(a.value(3), x.dtype(), x.shape()), x));
}

Outcome call_grouped_mm(Args a) {
  if (a.has(3)) throw Unsupported("grouped_mm takes no bias: add it to the product");
  const bool is_batched = !a.has(2) && a.value(0).rank() == 3 && a.value(1).rank() == 3;
  const Value product =
      is_batched ? matmul(a.value(0), a.value(1)) : grouped_mm(a.value(0), a.value(1), a.value(2));
  return a.has(4) ? cast(product, a.dtype(4)) : product;
}

/// From `reduction`, unless PyTorch's older `size_average` or `reduce` is given.
LossReduction loss_reduction(Args a, int size_average, int reduce, int reduction) {
  constexpr std::string_view kReductions[] = {"mean", "sum", "none"};
  if (a.has(reduce) && !a.flag(reduce)) return LossReduction::none;
  if (a.has(size_average) && !a.flag(size_average)) return LossReduction::sum;
  if (a.has(size_average) || a.has(reduce) || !a.has(reduction)) return LossReduction::mean;
  return static_cast<LossReduction>(find_name("reduction", a.word(reduction), kReductions));
}

ClassLossOptions class_loss_options(Args a) {
  return {a.optional_value(2), a.integer(4, -100), loss_reduction(a, 3, 5, 6)};
}

Outcome call_topk(Args a) {
  const auto [values, positions] = topk(a.value(0), a.integer(1), a.integer(2, -1), !a.has(3) || a.flag(3));
  return Values{values, positions};
}

struct Builtin {
  std::string_view names;
  std::string_view parameters;  ///< See BoundArguments.
  Outcome (*build)(Args);
};

constexpr std::string_view kOne = "input|x";
constexpr std::string_view kTwo = "input|x1 other|x2";
constexpr std::string_view kScaled = "input|x1 other|x2 * alpha";
constexpr std::string_view kAxes = "input|a|x dim|axis keepdim|keepdims";
constexpr std::string_view kAxesAs = "input|a|x dim|axis keepdim|keepdims * dtype";
constexpr std::string_view kVariance = "input|a|x dim|axis unbiased keepdim|keepdims * correction|ddof";
constexpr std::string_view kSoftmax = "input|x dim|axis dtype";

// clang-format off
#define FUSEMM_BUILD(...) [](Args a) -> Outcome { return __VA_ARGS__; }

constexpr Builtin kBuiltins[] = {
    // Sources
    {"arange", "start end|stop step dtype", call_arange},
    {"full", "size|shape fill_value dtype", FUSEMM_BUILD(full(a.dims(0), a.value(1), a.dtype(2, settled(a.value(1)).dtype())))},
    {"zeros", "size|shape... * dtype", filled_with<0>},
    {"ones", "size|shape... * dtype", filled_with<1>},
    {"full_like", "input|a fill_value dtype", FUSEMM_BUILD(full_like(a, a.value(1), 2))},
    {"zeros_like", "input|a dtype", FUSEMM_BUILD(full_like(a, 0, 1))},
    {"ones_like", "input|a dtype", FUSEMM_BUILD(full_like(a, 1, 1))},

    // Products
    {"matmul mm bmm mv dot", "input|x1 other|mat2|vec|x2 out_dtype", call_product},
    {"linear", "input weight bias", FUSEMM_BUILD(linear(a.value(0), a.value(1), a.optional_value(2)))},
    {"addmm baddbmm addmv", "input mat1|batch1|mat mat2|batch2|vec * alpha beta",
     FUSEMM_BUILD(addmm(a.value(0), a.value(1), a.value(2), a.value(3, 1), a.value(4, 1)))},
    {"outer", "input|a vec2|b", of_two<outer>},
    {"grouped_mm _grouped_mm", "a|mat_a|input b|mat_b|mat2 offsets|offs bias out_dtype", call_grouped_mm},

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
    {"round rint", "input|a decimals", call_round},
    {"maximum", "input|x1 other|x2 * tie", with_tie<Op::maximum, maximum>},
    {"minimum", "input|x1 other|x2 * tie", with_tie<Op::minimum, minimum>},
    {"clamp clip", "input|a min|a_min max|a_max * bounds",
     FUSEMM_BUILD(clamp(a.value(0), a.optional_value(1), a.optional_value(2), bounds_at(a, 3)))},
    {"clamp_min", "input min * bounds", FUSEMM_BUILD(clamp(a.value(0), a.value(1), {}, bounds_at(a, 2)))},
    {"clamp_max", "input max * bounds", FUSEMM_BUILD(clamp(a.value(0), {}, a.value(1), bounds_at(a, 2)))},
    {"addcmul", "input tensor1 tensor2 * value", call_addcmul},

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

    // Functions
    {"exp", kOne, of_one<exp>},
    {"exp2", kOne, FUSEMM_BUILD(pow(2.0, a.value(0)))},
    {"expm1", kOne, of_one<expm1>},
    {"log", kOne, of_one<log>},
    {"log2", kOne, of_one<binary_log>},
    {"log10", kOne, of_one<log10>},
    {"log1p", kOne, of_one<log1p>},
    {"tanh", kOne, of_one<tanh>},
    {"erf", kOne, of_one<erf>},
    {"erfc", kOne, of_one<erfc>},
    {"sin", kOne, of_one<sin>},
    {"cos", kOne, of_one<cos>},
    {"sigmoid expit", kOne, of_one<sigmoid>},
    {"logsigmoid log_sigmoid", kOne, of_one<log_sigmoid>},
    {"relu", kOne, of_one<relu>},
    {"relu6", kOne, FUSEMM_BUILD(hardtanh(a.value(0), 0, 6))},
    {"hardtanh", "input min_val max_val", FUSEMM_BUILD(hardtanh(a.value(0), a.value(1, -1), a.value(2, 1)))},
    {"leaky_relu", "input|x negative_slope", FUSEMM_BUILD(leaky_relu(a.value(0), a.value(1, 0.01)))},
    {"elu", "input|x alpha", FUSEMM_BUILD(elu(a.value(0), a.value(1, 1)))},
    {"gelu", "input|x approximate", call_gelu},
    {"gelu_tanh", kOne, of_one<gelu_tanh>},
    {"silu", kOne, of_one<silu>},
    {"mish", kOne, of_one<mish>},
    {"hardsigmoid", kOne, of_one<hardsigmoid>},
    {"hardswish", kOne, of_one<hardswish>},
    {"softplus", "input|x beta threshold", FUSEMM_BUILD(softplus(a.value(0), a.value(1, 1), a.value(2, 20)))},
    {"glu", "input|x dim|axis", call_glu},
    {"dropout", "input p training|train * seed", call_dropout},

    // Reductions
    {"sum", kAxesAs, over_axes_as<sum>},
    {"mean", kAxesAs, over_axes_as<mean>},
    {"amax", kAxes, over_axes<amax>},
    {"amin", kAxes, over_axes<amin>},
    {"argmax", kAxes, over_axes<argmax>},
    {"argmin", kAxes, over_axes<argmin>},
    {"logsumexp", kAxes, over_axes<logsumexp>},
    {"sumexp", kAxes, over_axes<sumexp>},
    {"any", kAxes, over_truths<amax>},
    {"all", kAxes, over_truths<amin>},
    {"max", "input dim|axis|other keepdim|keepdims", max_or_min<maximum, amax, argmax>},
    {"min", "input dim|axis|other keepdim|keepdims", max_or_min<minimum, amin, argmin>},
    {"var", kVariance, FUSEMM_BUILD(variance(a))},
    {"std", kVariance, call_std},
    {"softmax", kSoftmax, FUSEMM_BUILD(softmax(operand_as(a, 2), a.integer(1)))},
    {"log_softmax", kSoftmax, FUSEMM_BUILD(log_softmax(operand_as(a, 2), a.integer(1)))},
    {"rms_norm", "input|x normalized_shape weight eps", call_rms_norm},
    {"layer_norm", "input|x normalized_shape weight bias eps", call_layer_norm},

    // Losses and search
    {"nll_loss", "input target weight size_average ignore_index reduce reduction",
     FUSEMM_BUILD(nll_loss(a.value(0), a.value(1), class_loss_options(a)))},
    {"cross_entropy", "input target weight size_average ignore_index reduce reduction label_smoothing",
     FUSEMM_BUILD(cross_entropy(a.value(0), a.value(1), class_loss_options(a), a.value(7, 0.0)))},
    {"topk", "input|x k dim|axis largest sorted", call_topk},

    // Indexing
    {"index", "input indices * axes position", FUSEMM_BUILD(index(a.value(0), subscript_of(a, 2)))},
    {"index_put", "input indices values accumulate * axes position",
     FUSEMM_BUILD(index_put(a.value(0), subscript_of(a, 4), a.value(2), a.flag(3)))},
    {"index_select", "input dim|axis index", FUSEMM_BUILD(index_select(a.value(0), a.integer(1), a.value(2)))},
    {"gather", "input dim|axis index", FUSEMM_BUILD(gather(a.value(0), a.integer(1), a.value(2)))},
    {"take_along_dim take_along_axis", "input|arr indices dim|axis", call_take_along_dim},
    {"take", "input|a index|indices axis", call_take},
    {"embedding", "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse", call_embedding},
    {"one_hot", "input|tensor num_classes", FUSEMM_BUILD(one_hot(a.value(0), a.integer(1, -1)))},
    {"index_copy", "input dim|axis index source|tensor", FUSEMM_BUILD(index_copy(a.value(0), a.integer(1), a.value(2), a.value(3)))},
    {"index_add", "input dim|axis index source|tensor * alpha",
     FUSEMM_BUILD(index_add(a.value(0), a.integer(1), a.value(2), a.value(3) * a.value(4, true)))},
    {"index_fill", "input dim|axis index value", call_index_fill},
    {"scatter", "input dim|axis index src|value", FUSEMM_BUILD(scatter(a.value(0), a.integer(1), a.value(2), a.value(3)))},
    {"scatter_add", "input dim|axis index src", FUSEMM_BUILD(scatter_add(a.value(0), a.integer(1), a.value(2), a.value(3)))},
    {"gather_along", "x index axis wraps", FUSEMM_BUILD(gather_along(a.value(0), axis_index(a, 2)))},
    {"scatter_along", "x index values axis wraps", FUSEMM_BUILD(scatter_along(a.value(0), axis_index(a, 3), a.value(2)))},
    {"sum_along", "values index size axis wraps", FUSEMM_BUILD(sum_along(a.value(0), axis_index(a, 3), a.integer(2)))},
    {"assign", "input values", FUSEMM_BUILD(with_zero_gradient(assignable(a.value(1), a.value(0).dtype(), a.value(0).shape()), a.value(0)))},
    {"update", "argument value", of_two<update>},

    // Gradients
    {"detach", kOne, of_one<detach>},
    {"with_gradient", "value model", of_two<with_gradient>},
    {"with_zero_gradient", "value origin", of_two<with_zero_gradient>},

    // Layout
    {"contiguous clone copy ascontiguousarray", "input|a", of_one<itself>},
    {"reshape view", "input|a shape|size|newshape...", FUSEMM_BUILD(reshape(a.value(0), a.dims(1)))},
    {"reshape_as view_as", "input other", FUSEMM_BUILD(reshape(a.value(0), a.value(1).shape()))},
    {"flatten", "input start_dim end_dim", FUSEMM_BUILD(flatten(a.value(0), a.integer(1, 0), a.integer(2, -1)))},
    {"ravel", "input|a", FUSEMM_BUILD(flatten(a.value(0)))},
    {"unflatten", "input dim|axis sizes", FUSEMM_BUILD(unflatten(a.value(0), a.integer(1), a.dims(2)))},
    {"unsqueeze expand_dims", "input|a dim|axis", call_unsqueeze},
    {"squeeze", "input|a dim|axis...", FUSEMM_BUILD(squeeze(a.value(0), a.axes(1)))},
    {"permute permute_dims", "input|a dims|axes...", FUSEMM_BUILD(permute(a.value(0), a.dims(1)))},
    {"transpose swapdims", "input|a dim0|axes dim1", call_transpose},
    {"swapaxes", "input|a axis1 axis2", FUSEMM_BUILD(transpose(a.value(0), a.integer(1), a.integer(2)))},
    {"T t", kOne, of_one<reversed_axes>},
    {"mT matrix_transpose", kOne, FUSEMM_BUILD(transpose(a.value(0)))},
    {"movedim moveaxis", "input|a source destination", FUSEMM_BUILD(movedim(a.value(0), a.dims(1), a.dims(2)))},
    {"expand broadcast_to", "input|array size|shape...", FUSEMM_BUILD(expand(a.value(0), a.dims(1)))},
    {"expand_as", "input other", FUSEMM_BUILD(expand(a.value(0), a.value(1).shape()))},
    {"slice", "input|x dim|axis start stop|end step",
     FUSEMM_BUILD(slice(a.value(0), a.integer(1), a.optional_integer(2), a.optional_integer(3), a.integer(4, 1)))},
    {"select", "input|x dim|axis index", FUSEMM_BUILD(select(a.value(0), a.integer(1), a.integer(2)))},
    {"narrow", "input dim|axis start length", call_narrow},
    {"flip", "input|m dims|axis...", call_flip},
    {"chunk", "input chunks dim|axis", FUSEMM_BUILD(chunk(a.value(0), a.integer(1), a.integer(2, 0)))},
    {"split split_with_sizes", "tensor|input split_size_or_sections|split_size|split_sizes dim|axis", call_split},
    {"tensor_split array_split", "input|ary indices_or_sections|sections|indices dim|axis", call_tensor_split},
    {"unbind unstack", "input|x dim|axis", FUSEMM_BUILD(unbind(a.value(0), a.integer(1, 0)))},
    {"cat concat concatenate", "tensors|arrays dim|axis", FUSEMM_BUILD(cat(a.values(0), a.integer(1, 0)))},
    {"stack", "tensors|arrays dim|axis", FUSEMM_BUILD(stack(a.values(0), a.integer(1, 0)))},
};

#undef FUSEMM_BUILD
// clang-format on

const std::map<std::string_view, const Builtin*>& builtins_by_name() {
  static const auto kIndex = [] {
    std::map<std::string_view, const Builtin*> index;
    for (const Builtin& builtin : kBuiltins) {
      for (const std::string_view name : split(builtin.names, " ")) index.emplace(name, &builtin);
    }
    return index;
  }();
  return kIndex;
}

}  // namespace

Outcome call(std::string_view name, const std::vector<Term>& positional, const Keywords& keywords) {
  if (!is_known(name)) throw Unsupported(text("'{}' is not in fusemm's language", name));
  const Builtin& builtin = *builtins_by_name().at(name);
  return builtin.build(BoundArguments(name, builtin.parameters, positional, keywords));
}

bool is_known(std::string_view name) { return builtins_by_name().contains(name); }

std::vector<std::string_view> known_names() {
  std::vector<std::string_view> names;
  for (const auto& entry : builtins_by_name()) names.push_back(entry.first);
  return names;
}

}  // namespace fusemm::ir
