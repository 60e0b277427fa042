#include "core/quantized_form.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/convert.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"

namespace fusemm {
namespace {

constexpr std::array<std::string_view, 6> kCodeTypes = {"int8", "int4", "int2", "e4m3", "e5m2", "e2m1"};
constexpr std::array<int, 6> kCodeBits = {8, 4, 2, 8, 8, 4};
constexpr std::array<std::string_view, 5> kScaleTypes = {"f32", "f16", "bf16", "ue8m0", "ue4m3"};
constexpr std::array kScaleDTypes = {DType::f32, DType::f16, DType::bf16, DType::u8, DType::e4m3};
constexpr std::array<float, 8> kE2m1Magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

std::int64_t read_block_size(std::string_view digits) { return to_number<std::int64_t>(digits).value_or(0); }

}  // namespace

int bits_of(CodeType type) { return kCodeBits.at(static_cast<int>(type)); }

std::string_view to_string(CodeType type) { return kCodeTypes.at(static_cast<int>(type)); }
std::string_view to_string(ScaleType type) { return kScaleTypes.at(static_cast<int>(type)); }

std::string to_string(const BlockShape& block) {
  if (block.kind != BlockShape::Kind::tile) return block.kind == BlockShape::Kind::row ? "row" : "tensor";
  return block.rows == 1 ? text("{}", block.columns) : text("{}x{}", block.rows, block.columns);
}

CodeType parse_code_type(std::string_view name) {
  return static_cast<CodeType>(find_name("quantized type", name, kCodeTypes));
}

ScaleType parse_scale_type(std::string_view name) {
  return static_cast<ScaleType>(find_name("scale type", name, kScaleTypes));
}

BlockShape parse_block_shape(std::string_view name) {
  if (name == "tensor") return BlockShape::tensor();
  if (name == "row") return BlockShape::row();
  const std::size_t cross = name.find('x');
  const BlockShape block =
      cross == std::string_view::npos
          ? BlockShape::group(read_block_size(name))
          : BlockShape::tile(read_block_size(name.substr(0, cross)), read_block_size(name.substr(cross + 1)));
  if (block.rows > 0 && block.columns > 0) return block;
  throw InvalidArgument(
      text("unknown block '{}': it is tensor, row, or sizes of at least 1 such as 32 and 128x128", name));
}

int field_at(const void* row, int bits, std::int64_t k) {
  const std::int64_t first_bit = bits * (bits == 4 ? k - k % kCodeRun + nibble_of(k % kCodeRun) : k);
  return static_cast<const std::uint8_t*>(row)[first_bit / 8] >> first_bit % 8 & ((1 << bits) - 1);
}

float code_at(const void* row, CodeType type, std::int64_t k) {
  const int bits = bits_of(type);
  const int field = field_at(row, bits, k);
  switch (type) {
    case CodeType::int8: return static_cast<std::int8_t>(field);
    case CodeType::e4m3: return decode_float(field, DType::e4m3);
    case CodeType::e5m2: return decode_float(field, DType::e5m2);
    case CodeType::e2m1: return field < 8 ? kE2m1Magnitudes[field] : -kE2m1Magnitudes[field - 8];
    default: return static_cast<float>(field - (1 << (bits - 1)));
  }
}

DType dtype_of_scales(ScaleType type) { return kScaleDTypes.at(static_cast<int>(type)); }

ScaleType type_of_scales(DType dtype) {
  const auto* const found = std::ranges::find(kScaleDTypes, dtype);
  if (found != kScaleDTypes.end()) return static_cast<ScaleType>(found - kScaleDTypes.begin());
  throw InvalidArgument(
      text("scales is {}, but it must be f32, f16, bf16, uint8 (ue8m0) or e4m3 (ue4m3)", to_string(dtype)));
}

float table_value(const void* entry, DType dtype) {
  if (dtype != DType::u8) return static_cast<float>(load_element(entry, dtype).real);
  const int exponent = *static_cast<const std::uint8_t*>(entry);
  return exponent == 255 ? NAN : std::ldexp(1.F, exponent - 127);
}

std::int64_t QuantizedForm::rows() const {
  std::int64_t count = 1;
  for (int axis = 0; axis + 1 < shape.size(); ++axis) count *= shape[axis];
  return count;
}

std::int64_t QuantizedForm::padded_rows() const {
  const std::int64_t padded = round_up(rows(), 4);
  // At a pitch that is a multiple of 256, all the scales of a row would compete for a few cache sets.
  return padded % 256 == 0 && table_lines() > 1 ? padded + 32 : padded;
}

std::int64_t QuantizedForm::group() const {
  const bool divides_rows = block.kind == BlockShape::Kind::tile && block.columns < k();
  return divides_rows ? block.columns : std::max(padded_k(), kCodeRun);
}

std::int64_t QuantizedForm::block_rows() const {
  if (block.kind != BlockShape::Kind::tile || shape.size() < 2) return 1;
  const std::int64_t height = shape[shape.size() - 2];
  return rows() > height ? std::gcd(height, block.rows) : block.rows;
}

DType QuantizedForm::table_dtype() const {
  constexpr std::int64_t kLongestGroup = 1 << 16;
  const bool is_narrow = groups() > 1 && group() <= kLongestGroup &&
                         std::has_single_bit<std::uint64_t>(group()) && !has_wide_zero_points;
  return is_narrow ? dtype_of_scales(scale_type) : DType::f32;
}

}  // namespace fusemm
