#include "lower/computed_codes.hpp"

#include "ir/builder.hpp"
#include "ir/expression.hpp"

namespace fusemm::lower {
namespace {

constexpr double kLargestCode = 448;
/// Smaller magnitudes are raised to this, so that a scale and its inverse are both normal numbers.
constexpr double kLeastMagnitude = kLargestCode * 0x1p-125;

Value largest_in_rows(const Value& x) {
  const Value sizes =
      ir::make({.op = ir::Op::abs, .dtype = DType::f32, .shape = x.shape(), .attributes = {ir::mark::kRough}},
               {ir::promote(x, DType::f32)});
  return amax(sizes, {-1}, true);
}

Value fp8_scale(const Value& largest) { return maximum(largest, kLeastMagnitude) * (1 / kLargestCode); }

Value fp8_codes(const Value& x, const Value& largest) {
  return cast(ir::promote(x, DType::f32) * (kLargestCode / maximum(largest, kLeastMagnitude)), DType::e4m3);
}

}  // namespace

Value as_row_reduction(const Value& rows, const Value& scale) {
  return amax(expand(scale, rows.shape()), {-1});
}

CodeMatrix fp8_in_one_pass(const Value& matrix, std::int64_t group) {
  const Value runs = unflatten(matrix, 1, {-1, group});
  const Value largest = largest_in_rows(runs);
  return {reshape(fp8_codes(runs, largest), matrix.shape()), as_row_reduction(runs, fp8_scale(largest))};
}

CodeMatrix fp8_in_two_passes(const Value& measured, const Value& loaded) {
  const Value largest = ir::kept(largest_in_rows(measured));
  return {fp8_codes(loaded, largest), fp8_scale(largest)};
}

}  // namespace fusemm::lower
