// The product of a tensor's elements, which no primitive gives.
#include <optional>

#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/formulas.hpp"
#include "ir/shapes.hpp"

namespace fusemm {
namespace {

/// Multiplies half by half until one element is left. With no division, zeros get the right gradient.
Value prod_along(Value x, int axis) {
  if (x.size(axis) == 0)
    return ir::with_zero_gradient(full(ir::spliced(x.shape(), axis, 1, {1}), 1, x.dtype()), x);
  std::optional<Value> unpaired;
  for (std::int64_t size = x.size(axis); size > 1; size /= 2) {
    if (size % 2 != 0) unpaired = slice(x, axis, -1, {}) * unpaired.value_or(1);
    x = slice(x, axis, 0, size / 2) * slice(x, axis, size / 2, size / 2 * 2);
  }
  return x * unpaired.value_or(1);
}

}  // namespace

Value prod(const Value& x, const Dims& axes, bool keepdim) {
  const DType dtype = is_floating(x.dtype()) ? ir::settled(x).dtype() : DType::i64;
  // The backward pass keeps partial products, which must not be rounded to 16 bits.
  Value factors = ir::at_least_vector(ir::promote(x, register_type(dtype)));
  const Dims chosen = axes.empty() ? ir::all_axes(factors.rank()) : ir::axes_in(factors.shape(), axes);
  for (const std::int64_t axis : chosen) factors = prod_along(factors, static_cast<int>(axis));
  return ir::promote(keepdim && x.rank() > 0 ? factors : squeeze(factors, chosen), dtype);
}

}  // namespace fusemm
