// What the functions that are formulas over the primitives have in common.
#pragma once

#include <string_view>

#include "core/dtype.hpp"
#include "fusemm/value.hpp"
#include "ir/builder.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {

/// Throws InvalidArgument unless `x` has a floating type.
void require_floating(std::string_view function, const Value& x);

/// A function of reals, in the type of the registers: a 16-bit type would round the constants that the
/// formula compares with, and take its large intermediates for infinite. The result has the operands' common
/// type.
template <class Formula, class... Operands>
Value in_registers(Formula formula, const Operands&... operands) {
  if ((is_weak(operands) && ...)) return formula(floating(operands)...);
  const DType common = result_type({operands...});
  const DType dtype = is_floating(common) ? common : DType::f32;
  return promote(formula(promote(operands, register_type(dtype))...), dtype);
}

/// `x`, with no gradient where it is 0. It goes before a function whose slope is infinite there.
Value flat_at_zero(const Value& x);

/// `x`, or a vector of one in place of rank 0.
Value at_least_vector(const Value& x);

}  // namespace fusemm::ir
