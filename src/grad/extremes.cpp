#include "grad/extremes.hpp"

namespace fusemm::grad {

bool gives_nothing(ir::Tie tie) { return tie == ir::Tie::flat || tie == ir::Tie::open; }

// Where an operand is NaN no comparison holds. A clamp then stops the gradient, and the others pass it on.
Value extreme_gradient(const Contender& contender, const Value& g) {
  const auto& [op, tie, side, own, rival] = contender;
  const Value winner = op == ir::Op::maximum ? own : rival;
  const Value loser = op == ir::Op::maximum ? rival : own;
  if (tie == ir::Tie::flat) return where(winner <= loser, 0, g);
  if (tie == ir::Tie::open) return where(winner > loser, g, 0);
  if (tie == ir::Tie::shared) return where(winner <= loser, where(own == rival, 0.5 * g, 0), g);
  return where(side == 0 ? winner >= loser : winner > loser, g, 0);
}

std::array<Value, 3> clamp_gradients(const Value& x, const Value& low, const Value& high, const Value& g,
                                     ir::Tie tie) {
  const Value is_inside = (x >= low) & (x <= high);
  const Value to_high = where((x > high) | (high < low), g, 0);
  if (tie == ir::Tie::closed_range)
    return {where(is_inside, g, 0), where((x < low) & (low < high), g, 0), to_high};
  const Value shares_low = (x == low) & (low < high);
  const Value shares_high = (x == high) & (low < high);
  return {where(shares_low | shares_high, 0.5 * g, where(is_inside, g, 0)),
          where(shares_low, 0.5 * g, where((x < low) & (low <= high), g, 0)),
          where(shares_high, 0.5 * g, to_high)};
}

}  // namespace fusemm::grad
