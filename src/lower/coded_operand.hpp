// A quantized argument as an operand that a main loop decodes.
#pragma once

#include "core/quantized_form.hpp"
#include "lower/product.hpp"

namespace fusemm::lower {

/// Thrown where a step would take only parts of rows of codes. Codes are packed and reordered within a row,
/// so no index map can address such a part.
struct BrokenRows {};

/// Whether the map's columns run through exactly one row of codes, for every batch and row.
/// Its offsets count codes.
bool takes_whole_rows(const QuantizedForm& form, const IndexMap& codes);

/// Whether the scales are the same all along K. K runs down the rows of a transposed operand.
inline bool leaves_scales_to_program(const QuantizedForm& form, bool is_transposed) {
  return form.scales_whole_rows() && (!is_transposed || form.block.kind == BlockShape::Kind::tensor);
}

/// The offsets of `codes` count codes. Scales that are the same all along K are left to the program, unless
/// `keeps_row_scales` is set.
Operand coded_operand(Buffer buffer, DType dtype, const QuantizedForm& form, IndexMap codes,
                      bool keeps_row_scales);

}  // namespace fusemm::lower
