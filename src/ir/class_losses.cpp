// Losses over classes: the negative log-likelihood, and cross entropy.

#include <functional>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/builder.hpp"
#include "ir/indexing.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

/// The scores with their classes along the last axis.
Value classes_last(std::string_view function, const Value& scores, const ClassLossOptions& options) {
  if (scores.rank() == 0 || !is_floating(scores.dtype())) {
    throw InvalidArgument(text("{}: the input is {} {}, and must be floating and have an axis of classes",
                               function, to_string(scores.dtype()), to_string(scores.shape())));
  }
  const Value moved = movedim(scores, {scores.rank() == 1 ? 0 : 1}, {-1});
  if (options.weight && options.weight->shape() != Dims{moved.size(-1)}) {
    throw InvalidArgument(
        text("{}: the weight has shape {}, and must have one element for each of {} classes", function,
             to_string(options.weight->shape()), moved.size(-1)));
  }
  return moved;
}

Value weighted(const Value& by_class, const ClassLossOptions& options) {
  return options.weight ? by_class * *options.weight : by_class;
}

/// `losses` has one for each sample, and `count` is what their mean divides by.
Value reduced(const Value& losses, const Value& count, LossReduction reduction) {
  if (reduction == LossReduction::none) return losses;
  return reduction == LossReduction::sum ? sum(losses) : sum(losses) / count;
}

/// The mean loss over all classes. It takes no log-probabilities, which would need a second pass.
Value uniform_loss(const Value& scores, const ClassLossOptions& options) {
  const Value mean_weight = options.weight ? mean(*options.weight) : 1;
  // These are the softmax's own two reductions. Large logits cancel before the small logarithm is added.
  const Value below_largest =
      detach(amax(scores, {-1})) * mean_weight - mean(weighted(scores, options), {-1});
  return below_largest + log(ir::sumexp(scores, {-1}, false)) * mean_weight;
}

/// The classes lie along the last axis.
/// `smoothed` gives each sample's loss from that of its label.
Value loss_of_labels(std::string_view function, const Value& log_probabilities, const Value& target,
                     const ClassLossOptions& options, const std::function<Value(const Value&)>& smoothed) {
  const Dims samples = ir::spliced(log_probabilities.shape(), log_probabilities.rank() - 1, 1);
  if (target.shape() != samples && !(samples.empty() && target.shape() == Dims{1})) {
    throw InvalidArgument(text("{}: the labels have shape {}, and must have that of the samples, {}",
                               function, to_string(target.shape()), to_string(samples)));
  }
  const Value given = target.dtype() == DType::u8 ? cast(target, DType::i32) : target;
  const Value labels = ir::as_index(function, reshape(given, samples));
  const Value is_ignored = ir::promote(labels, DType::i64) == options.ignore_index;
  const Value places = where(is_ignored, 0, labels);
  const DType dtype = log_probabilities.dtype();

  Value losses = -squeeze(gather(log_probabilities, -1, unsqueeze(places, -1)), {-1});
  Value shares = full(samples, 1, register_type(dtype));
  if (options.weight) {
    shares = reshape(index_select(*options.weight, 0, flatten(places)), samples);
    losses = losses * shares;
  }
  // The `where` comes last, so that an ignored sample has a gradient of 0, even if all are ignored.
  const Value count = sum(where(is_ignored, 0, shares));
  return ir::promote(reduced(where(is_ignored, 0, smoothed(losses)), count, options.reduction), dtype);
}

}  // namespace

Value nll_loss(const Value& log_probabilities, const Value& labels, const ClassLossOptions& options) {
  return loss_of_labels("nll_loss", classes_last("nll_loss", log_probabilities, options), labels, options,
                        std::identity());
}

Value cross_entropy(const Value& logits, const Value& target, const ClassLossOptions& options,
                    double label_smoothing) {
  if (!(label_smoothing >= 0 && label_smoothing <= 1))
    throw InvalidArgument(
        text("cross_entropy: label_smoothing is {}, and must be from 0 to 1", label_smoothing));
  const Value scores = classes_last("cross_entropy", logits, options);
  const Value log_probabilities = log_softmax(scores, -1);
  if (!is_floating(target.dtype())) {
    return loss_of_labels("cross_entropy", log_probabilities, target, options, [&](const Value& losses) {
      return label_smoothing == 0
                 ? losses
                 : (1 - label_smoothing) * losses + label_smoothing * uniform_loss(scores, options);
    });
  }
  if (target.shape() != logits.shape() || options.ignore_index >= 0) {
    throw InvalidArgument(
        text("cross_entropy: probabilities of shape {} must have the input's shape, {}, and no ignore_index",
             to_string(target.shape()), to_string(logits.shape())));
  }
  Value probabilities = classes_last("cross_entropy", target, options);
  if (label_smoothing != 0)
    probabilities =
        probabilities * (1 - label_smoothing) + label_smoothing / static_cast<double>(probabilities.size(-1));
  const Value losses = -sum(weighted(log_probabilities * probabilities, options), {-1});
  return reduced(losses, element_count(losses.shape()), options.reduction);
}

}  // namespace fusemm
