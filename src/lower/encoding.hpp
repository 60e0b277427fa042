// What quantize() makes of a tensor, as expressions of it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/quantized_form.hpp"
#include "fusemm/value.hpp"
#include "lower/lineage.hpp"

namespace fusemm::lower {

/// One of the tensors in the buffer of a Quantized.
struct BufferPart {
  Value value;
  std::int64_t byte = 0;
  Dims strides;
};

class Encoding {
 public:
  /// Of a `quantize` node whose operand is `x`, which is not empty and has this lineage.
  Encoding(const ir::Node& quantize, const Value& x, const Lineage& lineage,
           const Capabilities& capabilities);

  /// [rows, k], for a type of 8 bits.
  [[nodiscard]] Value codes() const;
  /// [rows, groups], in f32.
  [[nodiscard]] Value scales() const;
  /// In f32, with the shape of `x`.
  [[nodiscard]] Value decoded() const;
  /// What the Quantized's buffer holds, the codes first. Padding that no kernel reads is left unwritten.
  [[nodiscard]] std::vector<BufferPart> parts() const;

 private:
  /// The step that finds the scale of a run also makes its codes.
  void scale_in_one_pass(const Value& matrix, std::int64_t run);
  void scale_in_two_passes(const Value& matrix);
  /// [rows, k] in f32: each code's bits as a number, or for fp8 its value.
  [[nodiscard]] Value fields() const;

  QuantizedForm form_;
  Value ratios_ = 0;   ///< [rows, k]: values over scales. Only integer codes are rounded yet.
  Value spread_ = 0;   ///< [rows, k]: the scale of each element.
  Value blocks_ = 0;   ///< A scale for each block.
  Value entries_ = 0;  ///< The same, as the table holds them.
  std::optional<Value> tensor_scale_;
};

/// `x`, with columns of `filler` added up to that many.
Value padded(const Value& x, std::int64_t columns, int filler);

/// From an entry for each block to [matrices, rows of one, table_lines, groups_per_word].
Value table_of(const QuantizedForm& form, const Value& entries);

/// The bits that stand for a code of 0.
int zero_field(CodeType type);

/// From padded rows with an element for each code under 8 bits to their bytes, as i8.
Value packed_fields(const QuantizedForm& form, const Value& fields);

}  // namespace fusemm::lower
