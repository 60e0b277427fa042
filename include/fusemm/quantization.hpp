// The ways to quantize a tensor. An element's value is scale * (code - zero point).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#pragma GCC visibility push(default)
namespace fusemm {

enum class CodeType : std::uint8_t { int8, int4, int2, e4m3, e5m2, e2m1 };

enum class ScaleType : std::uint8_t {
  f32,
  f16,
  bf16,
  ue8m0,  ///< A power of two, held as a uint8: the exponent plus 127. 255 is NaN.
  ue4m3,  ///< Held as an e4m3, and multiplied by one f32 for the whole tensor.
};

/// The elements that share a scale. The last block along an axis may be short.
struct BlockShape {
  enum class Kind : std::uint8_t { tensor, row, tile };
  Kind kind = Kind::tensor;
  std::int64_t rows = 1;     ///< Of a tile, along the last axis but one.
  std::int64_t columns = 1;  ///< Of a tile, along the last axis.

  static constexpr BlockShape tensor() { return {}; }
  static constexpr BlockShape row() { return {Kind::row}; }
  static constexpr BlockShape group(std::int64_t length) { return tile(1, length); }
  static constexpr BlockShape tile(std::int64_t rows, std::int64_t columns) {
    return {Kind::tile, rows, columns};
  }
  friend bool operator==(const BlockShape&, const BlockShape&) = default;
};

int bits_of(CodeType type);

std::string_view to_string(CodeType type);
std::string_view to_string(ScaleType type);
/// "tensor", "row", or sizes such as "32" and "128x128".
std::string to_string(const BlockShape& block);

/// Each reads what to_string() gives, or throws an InvalidArgument that says what it takes.
CodeType parse_code_type(std::string_view name);
ScaleType parse_scale_type(std::string_view name);
BlockShape parse_block_shape(std::string_view name);

}  // namespace fusemm
#pragma GCC visibility pop
