// The arithmetic of quantize(): from a block's largest magnitude to its scale, and from values to codes.
#pragma once

#include <optional>

#include "fusemm/quantization.hpp"
#include "fusemm/value.hpp"

namespace fusemm::lower {

struct ChosenScales {
  Value of_blocks;  ///< As f32. They include the tensor's.
  std::optional<Value> of_tensor;
};

/// `largest` is f32. A scale is zero only if its block is, and not finite if its block is not.
ChosenScales scales_for(const Value& largest, CodeType type, ScaleType scale_type);

/// Whether a block with this largest magnitude needs a scale that the type cannot hold.
bool overflows_scale(double largest, CodeType type, ScaleType scale_type);

/// All three are f32, of one shape. Integer codes are rounded and clamped, and the others are left for their
/// conversion to round. NaN stays.
Value codes_for(const Value& values, const Value& scales, CodeType type, ScaleType scale_type);

}  // namespace fusemm::lower
