// The losses that only the vocabulary has. The others are in value.hpp.
#pragma once

#include <optional>

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// Each logarithm stops at -100. A probability outside [0, 1] gives NaN.
Value binary_cross_entropy(const Value& probabilities, const Value& target,
                           const std::optional<Value>& weight, LossReduction reduction);

/// `target` holds 1 or -1.
Value soft_margin_loss(const Value& x, const Value& target, LossReduction reduction);

}  // namespace fusemm::ir
