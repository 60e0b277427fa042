// What the vocabulary needs of the reductions, beyond the public ones.
#pragma once

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// The primitive sum(exp(x - amax(x))).
Value sumexp(const Value& x, const Dims& axes, bool keepdim);

/// `extreme`, whose whole gradient goes to the element of `x` at `position`. Both keep the axis, at size 1.
Value chosen_at(const Value& extreme, const Value& position, const Value& x, std::int64_t axis);

}  // namespace fusemm::ir
