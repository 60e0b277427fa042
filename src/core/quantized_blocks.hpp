// The blocks of a quantized tensor, and the forms that a tensor can have.
#pragma once

#include <cstdint>

#include "core/quantized_form.hpp"

namespace fusemm::quantization {

/// A tensor as matrices, and its blocks as a grid over each.
struct BlockGrid {
  explicit BlockGrid(const QuantizedForm& form);

  /// Of one scale for each block, with the rank of the tensor; with one block in all, of rank 0.
  Dims shape;
  std::int64_t matrices = 1;
  std::int64_t rows = 1;        ///< Of one matrix.
  std::int64_t block_rows = 1;  ///< At most `rows`, and at least 1.
};

/// Throws InvalidArgument unless a tensor can have this form and act as this type.
void check_form(const QuantizedForm& form, DType dtype);

}  // namespace fusemm::quantization
