// Arithmetic on the numbers of a program, as Python would do it before any tensor is involved.
#pragma once

#include <array>
#include <optional>

#include "ir/graph.hpp"

namespace fusemm::ir {

/// A pointwise `op` from reals to a real. One of a single operand does not read `b`.
double real_arithmetic(Op op, double a, double b);

/// A pointwise `op` on doubles or, unless `floating`, on int64. Integer overflow throws InvalidArgument.
Literal fold(Op op, bool floating, const std::array<Literal, 3>& operands);

/// Nothing, if the operation is no comparison.
template <class Number>
std::optional<bool> fold_comparison(Op op, Number a, Number b) {
  switch (op) {
    case Op::less: return a < b;
    case Op::less_equal: return a <= b;
    case Op::equal: return a == b;
    case Op::not_equal: return a != b;
    default: return std::nullopt;
  }
}

}  // namespace fusemm::ir
