// Losses.
#include "core/text.hpp"
#include "ir/builtins/table.hpp"
#include "ir/pointwise_losses.hpp"

namespace fusemm::ir {
namespace {

LossReduction named_reduction(Args a, int reduction) {
  constexpr std::string_view kReductions[] = {"mean", "sum", "none"};
  if (!a.has(reduction)) return LossReduction::mean;
  return static_cast<LossReduction>(find_name("reduction", a.word(reduction), kReductions));
}

/// From `reduction`, unless PyTorch's older `size_average` or `reduce` is given.
LossReduction loss_reduction(Args a, int size_average, int reduce, int reduction) {
  if (a.has(reduce) && !a.flag(reduce)) return LossReduction::none;
  if (a.has(size_average) && !a.flag(size_average)) return LossReduction::sum;
  return a.has(size_average) || a.has(reduce) ? LossReduction::mean : named_reduction(a, reduction);
}

ClassLossOptions class_loss_options(Args a) {
  return {a.optional_value(2), a.integer(4, -100), loss_reduction(a, 3, 5, 6)};
}

BinaryLossOptions binary_loss_options(Args a) {
  return {a.optional_value(2), a.optional_value(6), loss_reduction(a, 3, 4, 5)};
}

constexpr std::string_view kPairedLoss = "input target size_average reduce reduction";

template <Value (*loss)(const Value&, const Value&, LossReduction)>
Outcome of_pairs(Args a) {
  return loss(a.value(0), a.value(1), loss_reduction(a, 2, 3, 4));
}

Outcome call_kl_div(Args a) {
  const Value x = a.value(0);
  const bool by_batch = a.has(4) && a.word(4) == "batchmean";
  const bool sums = by_batch && !a.has(2) && !a.has(3);
  const Value loss = kl_div(x, a.value(1), sums ? LossReduction::sum : loss_reduction(a, 2, 3, 4), a.flag(5));
  return by_batch && x.rank() > 0 ? loss / x.size(0) : loss;
}

// clang-format off
constexpr Builtin kLossTable[] = {
    {"nll_loss", "input target weight size_average ignore_index reduce reduction",
     FUSEMM_BUILD(nll_loss(a.value(0), a.value(1), class_loss_options(a)))},
    {"cross_entropy", "input target weight size_average ignore_index reduce reduction label_smoothing",
     FUSEMM_BUILD(cross_entropy(a.value(0), a.value(1), class_loss_options(a), a.real(7, 0)))},
    {"mse_loss", kPairedLoss, of_pairs<mse_loss>},
    {"l1_loss", kPairedLoss, of_pairs<l1_loss>},
    {"soft_margin_loss", kPairedLoss, of_pairs<soft_margin_loss>},
    {"smooth_l1_loss", "input target size_average reduce reduction beta",
     FUSEMM_BUILD(smooth_l1_loss(a.value(0), a.value(1), loss_reduction(a, 2, 3, 4), a.real(5, 1)))},
    {"huber_loss", "input target reduction delta",
     FUSEMM_BUILD(huber_loss(a.value(0), a.value(1), named_reduction(a, 2), a.real(3, 1)))},
    {"kl_div", "input target size_average reduce reduction log_target", call_kl_div},
    {"binary_cross_entropy", "input target weight size_average reduce reduction",
     FUSEMM_BUILD(binary_cross_entropy(a.value(0), a.value(1), a.optional_value(2), loss_reduction(a, 3, 4, 5)))},
    {"binary_cross_entropy_with_logits", "input target weight size_average reduce reduction pos_weight",
     FUSEMM_BUILD(binary_cross_entropy_with_logits(a.value(0), a.value(1), binary_loss_options(a)))},
};
// clang-format on

}  // namespace

Builtins loss_builtins() { return kLossTable; }

}  // namespace fusemm::ir
