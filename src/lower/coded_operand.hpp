// A quantized argument as an operand that a main loop decodes.
#pragma once

#include "core/quantized_form.hpp"
#include "lower/product.hpp"

namespace fusemm::lower {

/// Thrown where a step would take only parts of rows of codes, which has no addresses.
struct BrokenRows {};

/// Whether the columns of `codes`, which counts codes, run through exactly one row, wherever they start.
bool takes_whole_rows(const QuantizedForm& form, const IndexMap& codes);

/// Whether the scales are the same all along K. K runs down the rows of a transposed operand.
inline bool leaves_scales_to_program(const QuantizedForm& form, bool is_transposed) {
  return form.scales_whole_rows() && (!is_transposed || form.block.kind == BlockShape::Kind::tensor);
}

/// `codes` counts codes. With `keeps_row_scales`, even scales of whole rows stay with the operand.
Operand coded_operand(Buffer buffer, DType dtype, const QuantizedForm& form, IndexMap codes,
                      bool keeps_row_scales);

}  // namespace fusemm::lower
