// The parts of a quantized argument, as expressions over its buffer.
#pragma once

#include <cstdint>
#include <optional>

#include "core/quantized_form.hpp"
#include "fusemm/value.hpp"

namespace fusemm::lower {

/// Each value has the shape that the argument has in the graph. Their inputs are all of the buffer, as
/// vectors of one type or another.
class StoredValues {
 public:
  StoredValues(const QuantizedForm& form, int position) : form_(form), position_(position) {}

  /// 8-bit codes in their own type, and others as f32.
  [[nodiscard]] Value codes() const { return shaped(code_matrix()); }
  /// For a form with one group in a row. With one block in all, it has rank 0.
  [[nodiscard]] Value row_scales() const;
  /// Of rank 0. Nothing, unless the table's scales are relative to it.
  [[nodiscard]] std::optional<Value> tensor_scale() const;
  /// For a form that has one: a vector of the tensor's columns in the order of the codes, or its inverse.
  [[nodiscard]] Value column_order(bool is_inverse) const;
  /// In f32.
  [[nodiscard]] Value decoded() const;

 private:
  [[nodiscard]] Value matrix_at(std::int64_t byte, DType dtype, std::int64_t rows,
                                std::int64_t columns) const;
  [[nodiscard]] Value code_matrix() const;
  [[nodiscard]] Value table_at(std::int64_t byte, const std::optional<Value>& factor = {}) const;
  [[nodiscard]] Value shaped(const Value& matrix) const;

  QuantizedForm form_;
  int position_;
};

/// The most int8 products whose sum always fits an int32.
inline constexpr std::int64_t kLongestIntegerSum = (std::int64_t{1} << 17) - 1;

/// i8, e4m3 or e5m2, for a type of 8 bits.
DType dtype_of_codes(CodeType type);

/// From the four bits of a code, as f32, to its number.
Value e2m1_value(const Value& field);

/// The entries of a table, of any shape, as f32.
Value table_values(const Value& entries, const std::optional<Value>& tensor_scale);

/// The entries that give these f32 scales, which include the tensor's.
Value table_entries(const QuantizedForm& form, const Value& scales, const std::optional<Value>& tensor_scale);

/// The fields of each byte, lowest first, as f32 along a new last axis.
Value bit_fields(const Value& bytes, int bits);

/// Each element `times` times along the axis, up to `size` elements in all.
Value repeated(const Value& x, int axis, std::int64_t times, std::int64_t size);

}  // namespace fusemm::lower
