// The gradients of maximum, minimum and clamp, which differ only where operands are equal or NaN.
#pragma once

#include <array>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::grad {

/// One operand of a `maximum` or a `minimum`.
struct Contender {
  ir::Op op;
  ir::Tie tie;
  int side;
  Value own;
  Value rival;
};

/// Whether an operand that ties gets no more than one that loses.
bool gives_nothing(ir::Tie tie);

Value extreme_gradient(const Contender& contender, const Value& g);

/// Those of `x`, `low` and `high`. Two clamps in a row would give others where the bounds meet.
std::array<Value, 3> clamp_gradients(const Value& x, const Value& low, const Value& high, const Value& g,
                                     ir::Tie tie);

}  // namespace fusemm::grad
