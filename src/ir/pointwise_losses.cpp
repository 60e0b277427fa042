// Losses that compare each element with its own target.
#include "ir/pointwise_losses.hpp"

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/formulas.hpp"
#include "ir/shapes.hpp"

namespace fusemm {
namespace {

Value over_elements(const Value& losses, LossReduction reduction) {
  if (reduction == LossReduction::none) return losses;
  return reduction == LossReduction::sum ? sum(losses) : mean(losses);
}

/// `formula` gives each element's loss from its two operands, one of which must be floating.
template <class Formula>
Value loss_of(std::string_view function, const Value& x, const Value& target, LossReduction reduction,
              Formula formula) {
  ir::require_floating(function, is_floating(target.dtype()) ? target : x);
  ir::broadcast(function, x.shape(), target.shape());
  return over_elements(ir::in_registers(formula, x, target), reduction);
}

/// For the losses that PyTorch broadcasts first, so that a tensor of rank 0 counts towards the result's type.
template <class Formula>
Value loss_of_broadcast(std::string_view function, const Value& x, const Value& target,
                        LossReduction reduction, Formula formula) {
  const Dims shape = ir::broadcast(function, x.shape(), target.shape());
  const auto whole = [&](const Value& part) { return ir::is_weak(part) ? part : expand(part, shape); };
  return loss_of(function, whole(x), whole(target), reduction, formula);
}

/// Half the square of an error up to `limit`, and a straight line from there on.
Value huber_curve(const Value& error, double limit) {
  const Value is_far = abs(error) >= limit;
  // An infinity in the branch that is not taken would make the gradient NaN.
  return where(is_far, limit * (where(is_far, abs(error), 0) - 0.5 * limit),
               0.5 * square(where(is_far, 0, error)));
}

void check_binary_operands(std::string_view function, const Value& x, const Value& target,
                           const BinaryLossOptions& options) {
  ir::require_floating(function, x);
  ir::require_floating(function, target);
  if (x.shape() != target.shape()) {
    throw InvalidArgument(text("{}: the target has shape {}, and must have the input's, {}", function,
                               to_string(target.shape()), to_string(x.shape())));
  }
  for (const std::optional<Value>& weight : {options.weight, options.positive_weight}) {
    if (!weight || ir::try_broadcast(weight->shape(), x.shape()) == x.shape()) continue;
    throw InvalidArgument(text("{}: a weight has shape {}, and must broadcast to the input's, {}", function,
                               to_string(weight->shape()), to_string(x.shape())));
  }
}

Value surprise_at(const Value& probability, const Value& target) {
  constexpr int kLeastLog = -100;
  return (target - 1) * maximum(log1p(-probability), kLeastLog) -
         target * maximum(log(probability), kLeastLog);
}

/// PyTorch's slope is (p - target) / max(p (1 - p), 1e-12), whether or not a logarithm has stopped.
Value surprise_with_bounded_slope(const Value& probability, const Value& target) {
  constexpr double kLeastVariance = 1e-12;
  const Value is_edge = probability * (1 - probability) < kLeastVariance;
  const Value at_edge = square(probability - detach(target)) * (0.5 / kLeastVariance) +
                        surprise_at(detach(probability), target);
  const Value model = where(is_edge, at_edge, surprise_at(where(is_edge, 0.5, probability), target));
  return ir::with_gradient(surprise_at(probability, target), model);
}

}  // namespace

Value mse_loss(const Value& x, const Value& target, LossReduction reduction) {
  return loss_of_broadcast("mse_loss", x, target, reduction,
                           [](const Value& a, const Value& b) { return square(a - b); });
}

Value l1_loss(const Value& x, const Value& target, LossReduction reduction) {
  return loss_of_broadcast("l1_loss", x, target, reduction,
                           [](const Value& a, const Value& b) { return abs(a - b); });
}

Value smooth_l1_loss(const Value& x, const Value& target, LossReduction reduction, double beta) {
  if (!(beta >= 0)) throw InvalidArgument(text("smooth_l1_loss: beta is {}, and must be at least 0", beta));
  return loss_of_broadcast("smooth_l1_loss", x, target, reduction, [beta](const Value& a, const Value& b) {
    return beta == 0 ? abs(a - b) : huber_curve(a - b, beta) / beta;
  });
}

Value huber_loss(const Value& x, const Value& target, LossReduction reduction, double delta) {
  if (!(delta > 0)) throw InvalidArgument(text("huber_loss: delta is {}, and must be above 0", delta));
  return loss_of("huber_loss", x, target, reduction,
                 [delta](const Value& a, const Value& b) { return huber_curve(a - b, delta); });
}

Value kl_div(const Value& log_probabilities, const Value& target, LossReduction reduction, bool log_target) {
  ir::require_floating("kl_div", log_probabilities);
  ir::require_floating("kl_div", target);
  return loss_of("kl_div", log_probabilities, target, reduction,
                 [log_target](const Value& x, const Value& y) {
                   return log_target ? exp(y) * (y - x) : xlogy(y, y) - y * x;
                 });
}

Value binary_cross_entropy_with_logits(const Value& logits, const Value& target,
                                       const BinaryLossOptions& options) {
  check_binary_operands("binary_cross_entropy_with_logits", logits, target, options);
  const auto formula = [&](const Value& x, const Value& y) {
    // Both labels' losses share this part. Neither is a difference, so neither cancels in its tail.
    const Value tail = log1p(exp(where(x > 0, -x, x)));
    const Value if_false = where(x > 0, x, 0) + tail;
    const Value if_true = where(x > 0, 0, -x) + tail;
    return ((1 - y) * if_false + y * options.positive_weight.value_or(1) * if_true) *
           options.weight.value_or(1);
  };
  // As in PyTorch, the target alone gives the type.
  return ir::promote(over_elements(ir::in_registers(formula, logits, target), options.reduction),
                     target.dtype());
}

Value ir::binary_cross_entropy(const Value& probabilities, const Value& target,
                               const std::optional<Value>& weight, LossReduction reduction) {
  check_binary_operands("binary_cross_entropy", probabilities, target, {.weight = weight});
  const Value losses = in_registers(surprise_with_bounded_slope, probabilities, target) * weight.value_or(1);
  return promote(over_elements(losses, reduction), probabilities.dtype());
}

Value ir::soft_margin_loss(const Value& x, const Value& target, LossReduction reduction) {
  require_floating("soft_margin_loss", x);
  const auto formula = [](const Value& score, const Value& label) { return -logsigmoid(score * label); };
  return promote(loss_of("soft_margin_loss", x, target, reduction, formula), x.dtype());
}

}  // namespace fusemm
