#include "lower/scaling.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "core/quantized_form.hpp"
#include "ir/expression.hpp"

namespace fusemm::lower {
namespace {

constexpr double kLargestFloat = std::numeric_limits<float>::max();

struct CodeRange {
  double largest;
  double clipped_above;  ///< Half a step past the largest.
  double last_mantissa;  ///< The largest, of a floating-point code.
};

/// In the order of CodeType.
constexpr std::array<CodeRange, 6> kCodeRanges = {
    {{127, 127.5}, {7, 7.5}, {1, 1.5}, {448, 464, 1.875}, {57344, 61440, 1.75}, {6, 7, 1.5}}};

struct ScaleRange {
  double smallest;  ///< Also the step between the subnormal ones.
  double smallest_normal;
  double overflows_from;
};

/// In the order of ScaleType. The range of ue4m3 is relative to the tensor's scale, an f32.
constexpr std::array<ScaleRange, 5> kScaleRanges = {{{0x1p-149, 0x1p-126, HUGE_VAL},
                                                     {0x1p-24, 0x1p-14, 65520},
                                                     {0x1p-133, 0x1p-126, HUGE_VAL},
                                                     {0x1p-127, 0x1p-127, 0x1.8p127},
                                                     {0x1p-9, 0x1p-6, HUGE_VAL}}};

const CodeRange& range_of(CodeType type) { return kCodeRanges.at(static_cast<int>(type)); }
const ScaleRange& range_of(ScaleType type) { return kScaleRanges.at(static_cast<int>(type)); }

/// Adding x to 2^53 x in f64 rounds x up to a power of two. If it is one already, it is rounded away to 0.
Value power_of_two_above(const Value& x) {
  const Value wide = cast(x, DType::f64);
  const Value large = wide * 0x1p53;
  const Value above = (large + wide) - large;
  const ScaleRange& range = range_of(ScaleType::ue8m0);
  const Value power = clamp(where(above == 0, wide, above), range.smallest, 0x1p127);
  return cast(where(wide < range.overflows_from, power, NAN), DType::f32);
}

/// Subnormal scales lie so far apart that the nearest may clip the block, or be zero.
/// The next one up is then used.
Value nearest_scale(const Value& exact, const Value& largest, CodeType type, ScaleType scale_type) {
  const Value nearest = cast(cast(exact, dtype_of_scales(scale_type)), DType::f32);
  const Value clips = largest / nearest > range_of(type).clipped_above;
  const ScaleRange& range = range_of(scale_type);
  return where(clips & (nearest < range.smallest_normal), nearest + range.smallest, nearest);
}

}  // namespace

ChosenScales scales_for(const Value& largest, CodeType type, ScaleType scale_type) {
  const Value exact = largest / range_of(type).largest;
  if (scale_type == ScaleType::ue8m0) return {power_of_two_above(exact)};
  const Value is_finite = exact < HUGE_VAL;
  // Rounding must not lift a scale so far that the largest code decodes to infinity.
  const double margin = scale_type == ScaleType::bf16 ? 0x1p-8 : 0x1p-21;
  const Value capped = minimum(exact, kLargestFloat / range_of(type).largest * (1 - margin));
  // A block that is not finite must not spoil the others. e4m3 has no infinity, so NaN stands for it.
  const Value wanted = where(is_finite, capped, NAN);
  if (scale_type != ScaleType::ue4m3) return {nearest_scale(wanted, largest, type, scale_type)};
  const double least = range_of(ScaleType::f32).smallest / range_of(ScaleType::ue4m3).smallest;
  const Value of_tensor =
      maximum(amax(where(is_finite, wanted, 0)) / range_of(CodeType::e4m3).largest, least);
  // The least scale is zero where the caller has subnormals flushed.
  const Value relative = where(is_finite & (of_tensor == 0), 0, wanted / of_tensor);
  return {nearest_scale(relative, largest / of_tensor, type, scale_type) * of_tensor, of_tensor};
}

bool overflows_scale(double largest, CodeType type, ScaleType scale_type) {
  const float exact = static_cast<float>(largest) / static_cast<float>(range_of(type).largest);
  return exact >= range_of(scale_type).overflows_from;
}

Value codes_for(const Value& values, const Value& scales, CodeType type, ScaleType scale_type) {
  const CodeRange& range = range_of(type);
  Value kept = values;
  if (scale_type == ScaleType::ue8m0) {
    // No value may round up to 2^128.
    const Value ceiling =
        is_integer(type) ? 2 * (0x1p127 - scales / 2) : Value(range.last_mantissa * 0x1p127);
    kept = maximum(minimum(values, ceiling), -ceiling);
  }
  // Many quotients lie next to a tie between two codes, where an approximate one could fall on either side.
  const Value quotient = ir::make(
      {.op = ir::Op::div, .dtype = DType::f32, .shape = values.shape(), .attributes = {ir::mark::kExact}},
      {kept, scales});
  const Value ratio = where(scales == 0, 0, quotient);
  return is_integer(type) ? clamp(round(ratio), -range.largest, range.largest) : ratio;
}

}  // namespace fusemm::lower
