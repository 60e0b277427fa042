// Nodes that tell differentiation what the arithmetic alone does not. None of them reaches a kernel.
#pragma once

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// `value`, whose gradient goes to `model` instead. The two have one type and shape.
Value with_gradient(const Value& value, const Value& model);

/// `value`, whose gradient with respect to `origin` is zero and not missing. It keeps the trace of an operand
/// that a simplification has dropped.
Value with_zero_gradient(const Value& value, const Value& origin);

}  // namespace fusemm::ir
