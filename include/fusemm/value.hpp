// The language. Shapes, broadcasting, axis numbers and result types are PyTorch's.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "fusemm/quantization.hpp"
#include "fusemm/tensor.hpp"

// The library's own type, which is not exported.
namespace fusemm::ir {
struct Expression;
}

#pragma GCC visibility push(default)
namespace fusemm {

/// A tensor or a number in a function that is being traced. It holds no data, never changes, and is cheap
/// to copy. Using it after its trace has ended, or in another trace, throws InvalidArgument.
class Value {
 public:
  /// A number takes the type of the tensors that it meets, so `0.5 * x` has the type of a bf16 `x`.
  Value(std::integral auto number) : Value(from_number(widen(number))) {}
  Value(std::floating_point auto number) : Value(from_number(static_cast<double>(number))) {}

  // There is no move, so that no Value is ever empty.
  Value(const Value&) = default;
  Value& operator=(const Value&) = default;

  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Dims shape() const;
  [[nodiscard]] int rank() const;
  /// The size of one axis. As everywhere, a negative axis counts from the end.
  [[nodiscard]] std::int64_t size(std::int64_t axis) const;

 private:
  friend struct ir::Expression;
  explicit Value(std::shared_ptr<const ir::Expression> expression) : expression_(std::move(expression)) {}

  static bool widen(bool number) { return number; }
  static std::int64_t widen(std::integral auto number) { return static_cast<std::int64_t>(number); }
  static Value from_number(bool number);
  static Value from_number(std::int64_t number);
  static Value from_number(double number);

  std::shared_ptr<const ir::Expression> expression_;
};

// Sources

/// start, start + step and so on, short of stop, as int64.
Value arange(std::int64_t start, std::int64_t stop, std::int64_t step = 1);
Value arange(std::int64_t stop);
/// The same in a floating type, where the ends and the step need not be whole.
Value arange(double start, double stop, double step, DType dtype);
Value full(const Dims& shape, const Value& number, DType dtype);
Value eye(std::int64_t rows, std::int64_t columns, DType dtype);

// Products

/// Batch axes broadcast, and either operand may be a vector. An int8 product is int32, an fp8 product f32.
Value matmul(const Value& a, const Value& b);
/// x @ transpose(weight) + bias.
Value linear(const Value& x, const Value& weight, const std::optional<Value>& bias = {});
/// beta * c + alpha * (a @ b). Where beta is 0, nothing in c reaches the result, not even NaN.
Value addmm(const Value& c, const Value& a, const Value& b, const Value& alpha = 1, const Value& beta = 1);
/// As in einsum("bsd,hkd->bhsk", {x, w}). Operands are paired in the order with the fewest multiplications.
Value einsum(std::string_view equation, const std::vector<Value>& operands);
/// Sums over pairs of axes. The result has the other axes of `a`, and then those of `b`.
Value tensordot(const Value& a, const Value& b, const Dims& axes_of_a, const Dims& axes_of_b);

/// `offsets` holds each group's end. With [m, k] and [groups, k, n] the groups split the rows, and with
/// [groups, m, k] and [k, n] the columns. With two matrices they split K, and give [groups, m, n]. Past the
/// last end the product is zero.
Value grouped_mm(const Value& a, const Value& b, const Value& offsets);

// Arithmetic

Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
Value operator-(const Value& x);
/// These four take integers. Division rounds down, as Python's does, and an element of 0 in `b` gives 0.
Value floor_divide(const Value& a, const Value& b);
Value operator%(const Value& a, const Value& b);
Value operator<<(const Value& a, const Value& b);
Value operator>>(const Value& a, const Value& b);
Value abs(const Value& x);
Value sign(const Value& x);
Value pow(const Value& base, const Value& exponent);
Value square(const Value& x);
Value sqrt(const Value& x);
Value rsqrt(const Value& x);
Value reciprocal(const Value& x);
Value floor(const Value& x);
Value ceil(const Value& x);
Value trunc(const Value& x);
/// Ties go to the even neighbour.
Value round(const Value& x);
/// Tensors that tie share the gradient. A tie with a number gives none, as in relu.
Value maximum(const Value& a, const Value& b);
Value minimum(const Value& a, const Value& b);
/// At a bound, the gradient goes to x.
Value clamp(const Value& x, const std::optional<Value>& low, const std::optional<Value>& high);
/// start + weight * (end - start), which is exact at a weight of 0 and of 1.
Value lerp(const Value& start, const Value& end, const Value& weight);
/// Rounds to nearest even. To fp8 it saturates. From floating point to an integer it truncates and saturates,
/// and NaN gives 0. Between integers it wraps.
Value cast(const Value& x, DType dtype);
/// Acts as the Quantized that `x` would become, and as a result is the memory of one: see
/// Function::quantized_types. A block whose scale overflows its type becomes NaN. It has no gradient.
Value quantize(const Value& x, CodeType type, const BlockShape& block, ScaleType scale_type = ScaleType::f32);
/// Of that or of a quantized argument, transposed or not: its values, as f32.
Value dequantize(const Value& quantized);

// Conditions

Value operator<(const Value& a, const Value& b);
Value operator<=(const Value& a, const Value& b);
Value operator>(const Value& a, const Value& b);
Value operator>=(const Value& a, const Value& b);
Value operator==(const Value& a, const Value& b);
Value operator!=(const Value& a, const Value& b);
/// These four take bools or integers.
Value operator&(const Value& a, const Value& b);
Value operator|(const Value& a, const Value& b);
Value operator^(const Value& a, const Value& b);
Value operator~(const Value& x);
Value isnan(const Value& x);
/// These three see the range of the type of x: a sum of 70,000 is infinite in f16.
Value isinf(const Value& x);
Value isfinite(const Value& x);
/// Unless they are given, the type's finite extremes stand for the infinities.
Value nan_to_num(const Value& x, const Value& nan = 0.0, const std::optional<Value>& positive_infinity = {},
                 const std::optional<Value>& negative_infinity = {});
Value where(const Value& condition, const Value& if_true, const Value& if_false);
Value masked_fill(const Value& x, const Value& mask, const Value& number);
/// Zeros above, or below, a diagonal of the last two axes.
Value tril(const Value& x, std::int64_t diagonal = 0);
Value triu(const Value& x, std::int64_t diagonal = 0);

// Functions

Value exp(const Value& x);
Value expm1(const Value& x);
Value log(const Value& x);
Value log10(const Value& x);
Value log1p(const Value& x);
Value logaddexp(const Value& a, const Value& b);
/// x * log(y), or 0 where x is 0 and y is not NaN.
Value xlogy(const Value& x, const Value& y);
Value sinh(const Value& x);
Value cosh(const Value& x);
Value tanh(const Value& x);
Value asinh(const Value& x);
Value acosh(const Value& x);
Value atanh(const Value& x);
Value erf(const Value& x);
Value erfc(const Value& x);
Value sin(const Value& x);
Value cos(const Value& x);
Value tan(const Value& x);
Value asin(const Value& x);
Value acos(const Value& x);
Value atan(const Value& x);
Value atan2(const Value& y, const Value& x);
Value hypot(const Value& a, const Value& b);
Value sigmoid(const Value& x);
Value logsigmoid(const Value& x);
Value relu(const Value& x);
Value leaky_relu(const Value& x, const Value& negative_slope = 0.01);
Value elu(const Value& x, const Value& alpha = 1.0);
Value celu(const Value& x, double alpha = 1);
Value selu(const Value& x);
/// `slopes` has one element, or one for each place along axis 1.
Value prelu(const Value& x, const Value& slopes);
Value softsign(const Value& x);
/// `replacement` where x is at most `limit`.
Value threshold(const Value& x, const Value& limit, const Value& replacement);
Value gelu(const Value& x);
/// The tanh approximation of GELU.
Value gelu_tanh(const Value& x);
Value silu(const Value& x);
Value hardsigmoid(const Value& x);
Value hardswish(const Value& x);
Value softplus(const Value& x, const Value& beta = 1.0, const Value& threshold = 20.0);
/// Multiplies each element by 0 with probability `p`, and else by 1 / (1 - p). `seed` is an int64 tensor of
/// one element: give each call a new one. The dropouts of a function may share it, and are still independent.
Value dropout(const Value& x, double p, const Value& seed);

// Reductions. No axes means all of them.

Value sum(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value prod(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value mean(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value amax(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value amin(const Value& x, const Dims& axes = {}, bool keepdim = false);
/// The row-major position among the reduced axes: the lowest on a tie.
Value argmax(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value argmin(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value logsumexp(const Value& x, const Dims& axes = {}, bool keepdim = false);
Value var(const Value& x, const Dims& axes = {}, bool keepdim = false, double correction = 1);
Value softmax(const Value& x, std::int64_t axis);
Value log_softmax(const Value& x, std::int64_t axis);
/// These two have no gain or bias: multiply and add afterwards.
Value rms_norm(const Value& x, const Dims& axes, const Value& epsilon);
Value layer_norm(const Value& x, const Dims& axes, const Value& epsilon);

// Norms and distances. `p` may be 0, which counts what is not zero, or infinite. At 0 their gradient is 0.

Value vector_norm(const Value& x, double p = 2, const Dims& axes = {}, bool keepdim = false);
/// x over its norm, or over `epsilon` if that is larger.
Value normalize(const Value& x, const Dims& axes, double p = 2, const Value& epsilon = 1e-12);
Value cosine_similarity(const Value& a, const Value& b, std::int64_t axis, const Value& epsilon = 1e-8);

/// How Euclidean distances are computed. Others are always made from differences.
enum class DistanceMethod {
  automatic,    ///< From differences if both sets have at most 25 rows.
  product,      ///< From |a|^2 + |b|^2 - 2 a.b, which is fast, and inexact for points that are close.
  differences,  ///< From a - b.
};

/// The distances between the rows of [..., m, k] and those of [..., n, k], as [..., m, n].
Value cdist(const Value& a, const Value& b, double p = 2, DistanceMethod method = DistanceMethod::automatic);

// Losses and search

enum class LossReduction { mean, sum, none };

struct ClassLossOptions {
  std::optional<Value> weight;  ///< A vector with a factor for each class.
  std::int64_t ignore_index = -100;
  LossReduction reduction = LossReduction::mean;
};

/// The classes lie along axis 1, or along a vector's only axis. `labels` has the other axes.
Value nll_loss(const Value& log_probabilities, const Value& labels, const ClassLossOptions& options = {});
/// `target` holds labels, or else probabilities in the shape of `logits`.
Value cross_entropy(const Value& logits, const Value& target, const ClassLossOptions& options = {},
                    double label_smoothing = 0);

/// In these four, `x` and `target` broadcast.
Value mse_loss(const Value& x, const Value& target, LossReduction reduction = LossReduction::mean);
Value l1_loss(const Value& x, const Value& target, LossReduction reduction = LossReduction::mean);
Value smooth_l1_loss(const Value& x, const Value& target, LossReduction reduction = LossReduction::mean,
                     double beta = 1);
Value huber_loss(const Value& x, const Value& target, LossReduction reduction = LossReduction::mean,
                 double delta = 1);
/// `target` holds probabilities or, with `log_target`, their logarithms. The mean is over all elements.
Value kl_div(const Value& log_probabilities, const Value& target,
             LossReduction reduction = LossReduction::mean, bool log_target = false);

struct BinaryLossOptions {
  std::optional<Value> weight;           ///< A factor for each loss, broadcast.
  std::optional<Value> positive_weight;  ///< A factor for the part that a target of 1 gives, broadcast.
  LossReduction reduction = LossReduction::mean;
};

Value binary_cross_entropy_with_logits(const Value& logits, const Value& target,
                                       const BinaryLossOptions& options = {});

/// The `k` largest or smallest along an axis, best first, and their positions. `k` is at most 32. NaN counts
/// as the largest, and of a tie the lowest position comes first.
std::pair<Value, Value> topk(const Value& x, std::int64_t k, std::int64_t axis = -1, bool largest = true);

// Layout

/// The same value, through which no gradient flows.
Value detach(const Value& x);
/// One size may be -1.
Value reshape(const Value& x, const Dims& shape);
Value flatten(const Value& x, std::int64_t first_axis = 0, std::int64_t last_axis = -1);
Value unflatten(const Value& x, std::int64_t axis, const Dims& sizes);
Value unsqueeze(const Value& x, std::int64_t axis);
/// Drops those of `axes` that have size 1. No axes means all of them.
Value squeeze(const Value& x, const Dims& axes = {});
Value permute(const Value& x, const Dims& axes);
Value transpose(const Value& x, std::int64_t axis0 = -2, std::int64_t axis1 = -1);
Value movedim(const Value& x, const Dims& sources, const Dims& destinations);
/// A size of -1 keeps the axis as it is.
Value expand(const Value& x, const Dims& shape);
/// Python's x[start:stop:step], along one axis.
Value slice(const Value& x, std::int64_t axis, std::optional<std::int64_t> start,
            std::optional<std::int64_t> stop, std::int64_t step = 1);
/// Python's x[index], along one axis.
Value select(const Value& x, std::int64_t axis, std::int64_t index);
std::vector<Value> split(const Value& x, const std::vector<std::int64_t>& sizes, std::int64_t axis = 0);
/// At most `count` pieces of one size, but for a shorter last one.
std::vector<Value> chunk(const Value& x, std::int64_t count, std::int64_t axis = 0);
std::vector<Value> unbind(const Value& x, std::int64_t axis = 0);
Value cat(const std::vector<Value>& pieces, std::int64_t axis = 0);
Value stack(const std::vector<Value>& pieces, std::int64_t axis = 0);
/// The whole of `x` so many times along each of its last axes. More counts than axes add axes in front.
Value repeat(const Value& x, const Dims& counts);
/// Each element `count` times in a row.
Value repeat_interleave(const Value& x, std::int64_t count, std::int64_t axis);
/// Moves the elements `shift` places on. Those that pass the end come in at the start.
Value roll(const Value& x, std::int64_t shift, std::int64_t axis);

enum class Padding { constant, reflect, replicate, circular };

/// Adds elements at both ends of an axis, or drops them where a count is negative.
Value pad(const Value& x, std::int64_t axis, std::int64_t before, std::int64_t after,
          Padding mode = Padding::constant, const Value& constant = 0);
/// A diagonal of two axes, as the last axis. A positive `offset` goes along `axis1`.
Value diagonal(const Value& x, std::int64_t offset = 0, std::int64_t axis0 = 0, std::int64_t axis1 = 1);

// Indexing. Indices are int32 or int64. One that is out of range fails the call.

/// An index for each of the first axes, or nothing to take the whole axis.
using Subscripts = std::vector<std::optional<Value>>;

/// Python's x[i, :, j]. Here, in index_put and in take_along_dim, negative indices count from the end.
Value index(const Value& x, const Subscripts& indices);
Value index_select(const Value& x, std::int64_t axis, const Value& indices);
Value gather(const Value& x, std::int64_t axis, const Value& indices);
Value take_along_dim(const Value& x, const Value& indices, std::int64_t axis);
Value embedding(const Value& indices, const Value& table);
Value one_hot(const Value& indices, std::int64_t classes);
/// These give `x` with other elements. Repeated indices add in their order, and of repeated copies the last
/// wins.
Value index_put(const Value& x, const Subscripts& indices, const Value& values, bool accumulate = false);
Value index_copy(const Value& x, std::int64_t axis, const Value& indices, const Value& values);
Value index_add(const Value& x, std::int64_t axis, const Value& indices, const Value& values);
Value scatter(const Value& x, std::int64_t axis, const Value& indices, const Value& values);
Value scatter_add(const Value& x, std::int64_t axis, const Value& indices, const Value& values);

// Updates

/// A result that overwrites a tensor argument: a call passes that tensor as the result's output. All else in
/// the function sees the argument's old contents. Elements that `value` leaves as they are cost nothing.
Value update(const Value& argument, const Value& value);
/// `x`, with `values` in the part that `view` takes of it by slices, permutations and reshapes.
Value assign(const Value& x, const std::function<Value(const Value&)>& view, const Value& values);

}  // namespace fusemm
#pragma GCC visibility pop
