// How a quantized tensor lies in memory, which is the same on every device. One buffer holds, in order:
//
// | Part         | Type          | Layout                                                                  |
// |--------------|---------------|-------------------------------------------------------------------------|
// | codes        | bytes         | [rows][row_bytes]: each row is padded with zero codes to whole runs     |
// | scales       | table_dtype() | [table_lines][padded_rows][groups_per_word]; a block repeats its scale  |
// |              |               | for each of its rows                                                    |
// | zero points  | table_dtype() | as the scales, if there are any                                         |
// | tensor scale | f32           | one. f32 scales already include it.                                     |
// | column order | i32           | [2][padded_k], if there is one: the order, then its inverse             |
//
// 8-bit codes are in their natural order. So are int2 codes, which are held as code + 2, the first in the
// lowest bits. 4-bit codes are in the order of nibble_of(), and int4 is held as code + 8.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "fusemm/quantization.hpp"
#include "fusemm/tensor.hpp"

namespace fusemm {

/// The number of codes in a run.
inline constexpr std::int64_t kCodeRun = 128;

/// Which nibble of its run, lowest first, holds code k = 32w + 8p + 2q + e of the run. In this order, 16
/// adjacent bytes are what one thread feeds to the tensor cores.
constexpr std::int64_t nibble_of(std::int64_t k) {
  const std::int64_t w = k / 32;
  const std::int64_t p = k / 8 % 4;
  const std::int64_t q = k / 2 % 4;
  const std::int64_t e = k % 2;
  return 32 * q + 8 * w + 4 * e + p;
}

constexpr bool is_integer(CodeType type) { return type <= CodeType::int2; }

/// The bits that hold code `k` of a row.
int field_at(const void* row, int bits, std::int64_t k);

/// Code `k` of a row, as a number.
float code_at(const void* row, CodeType type, std::int64_t k);

/// The type of tensor that holds such scales.
DType dtype_of_scales(ScaleType type);
/// Its inverse. Throws InvalidArgument for a type that holds no scales.
ScaleType type_of_scales(DType dtype);

/// An entry of a table. A u8 is a ue8m0.
float table_value(const void* entry, DType dtype);

struct QuantizedForm {
  CodeType type = CodeType::int8;
  Dims shape;  ///< As it was quantized. Blocks and codes run along its last axis.
  BlockShape block;
  ScaleType scale_type = ScaleType::f32;
  bool has_zero_points = false;
  bool has_wide_zero_points = false;  ///< The type of the scales cannot hold them.
  bool has_column_order = false;      ///< Codes and groups lie in that order, not in the tensor's.
  bool transposed = false;            ///< It stands for the tensor with its last two axes swapped.

  [[nodiscard]] std::int64_t k() const { return shape[shape.size() - 1]; }
  /// Through all batches.
  [[nodiscard]] std::int64_t rows() const;
  /// The codes of a row that share a scale. If that is all of them, it is a multiple of kCodeRun.
  [[nodiscard]] std::int64_t group() const;
  [[nodiscard]] std::int64_t groups() const { return ceil_div(k(), group()); }
  /// How many consecutive rows share their scales, counting through all batches.
  [[nodiscard]] std::int64_t block_rows() const;
  /// Whether a row's codes can be multiplied as they are, and the result scaled.
  [[nodiscard]] bool scales_whole_rows() const {
    return groups() == 1 && !has_zero_points && !has_column_order;
  }

  /// The scales' own type, where that saves memory and a shift finds a group in its word. Otherwise f32.
  [[nodiscard]] DType table_dtype() const;
  /// Whether the table's scales are yet to be multiplied by the tensor's.
  [[nodiscard]] bool has_relative_scales() const { return table_dtype() == DType::e4m3; }
  /// A row's neighbouring groups share 32 bits, the least that a GPU's asynchronous copy moves.
  [[nodiscard]] std::int64_t groups_per_word() const { return 32 / bits_of(table_dtype()); }
  [[nodiscard]] std::int64_t table_lines() const { return ceil_div(groups(), groups_per_word()); }
  /// The place of an entry in a table.
  [[nodiscard]] std::int64_t table_entry(std::int64_t row, std::int64_t group) const {
    return (group / groups_per_word() * padded_rows() + row) * groups_per_word() + group % groups_per_word();
  }

  [[nodiscard]] std::int64_t padded_k() const { return round_up(k(), kCodeRun); }
  /// A multiple of 4.
  [[nodiscard]] std::int64_t padded_rows() const;
  [[nodiscard]] std::int64_t row_bytes() const { return padded_k() / 8 * bits_of(type); }

  // In bytes from the start of the buffer, and multiples of 16.
  [[nodiscard]] std::int64_t scales_at() const { return rows() * row_bytes(); }
  [[nodiscard]] std::int64_t zero_points_at() const { return scales_at() + table_bytes(); }
  [[nodiscard]] std::int64_t tensor_scale_at() const {
    return zero_points_at() + (has_zero_points ? table_bytes() : 0);
  }
  [[nodiscard]] std::int64_t column_order_at() const { return tensor_scale_at() + 16; }
  [[nodiscard]] std::int64_t bytes() const {
    return column_order_at() + (has_column_order ? 2 * padded_k() * 4 : 0);
  }

  friend bool operator==(const QuantizedForm&, const QuantizedForm&) = default;

 private:
  [[nodiscard]] std::int64_t table_bytes() const { return table_lines() * padded_rows() * 4; }
};

}  // namespace fusemm
