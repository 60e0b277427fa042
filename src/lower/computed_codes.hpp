// The codes and scales of an operand, as expressions of its values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fusemm/value.hpp"
#include "lower/lower.hpp"

namespace fusemm::lower {

/// The K that fp8 tensor cores sum before a scale can apply.
inline constexpr std::int64_t kFp8Group = 128;

/// A matrix whose rows run along K.
struct CodeMatrix {
  Value codes;   ///< [rows, k]
  Value scales;  ///< [rows, groups], in f32.
};

/// `scale`, which has one value for each row of `rows`, written as a reduction of those rows. The step that
/// computes it can then store it, where a plain store would need a second step.
Value as_row_reduction(const Value& rows, const Value& scale);

/// Whether one step can reduce runs of this length, and then use the result.
inline bool spans(const Capabilities& capabilities, std::int64_t length) {
  return length > 1 && length <= std::max(capabilities.row_span, capabilities.long_row_span);
}

// The next two give e4m3 codes, scaled so that the largest magnitude becomes the largest code. They are
// cheaper than quantize(), and need not round as it does.

/// One step finds the scale of each run of `group` elements, and makes its codes.
CodeMatrix fp8_in_one_pass(const Value& matrix, std::int64_t group);

/// One step finds each row's magnitude in `measured`, and a later one the codes of `loaded`. The two are the
/// same matrix except for rounding.
CodeMatrix fp8_in_two_passes(const Value& measured, const Value& loaded);

}  // namespace fusemm::lower
