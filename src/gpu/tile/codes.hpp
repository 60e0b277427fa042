// Where the codes and scales of a quantized tensor lie, as core/quantized_form.hpp lays them out.
#pragma once

#include "gpu/tile/tensor.hpp"

namespace fusemm::tile {

enum class Code : int { none, int8, int4, int2, e4m3, e5m2, e2m1 };

constexpr int bits_of(Code code) {
  return code == Code::int2 ? 2 : code == Code::int4 || code == Code::e2m1 ? 4 : 8;
}

/// A "table" holds the scales or the zero points. This is what its 32-bit words hold: one f32, or the scales
/// of neighbouring groups.
enum class TableType : int { f32, f16, bf16, ue8m0, ue4m3 };

constexpr int bits_of(TableType type) {
  return type == TableType::f32 ? 32 : type == TableType::f16 || type == TableType::bf16 ? 16 : 8;
}

/// Some bits of a 32-bit word.
struct Field {
  i64 word = 0;
  u32 shift = 0;
};

/// Where the code at `offset` lies. The offset counts codes.
constexpr Field field_of(Code code, i64 offset) {
  const auto k = static_cast<u32>(offset) % 128;
  const u32 bit =
      bits_of(code) == 4 ? k / 2 % 4 * 128 + k / 32 * 32 + k % 2 * 16 + k / 8 % 4 * 4 : k * bits_of(code);
  return {(offset >> 7) * 4 * bits_of(code) + bit / 32, bit % 32};
}

/// How a port decodes a tensor. Its words are the addresses of the codes, the scales, the zero points and the
/// tensor's scale, and then the offset of its first code.
struct CodedRef {
  Code code = Code::none;
  TableType table = TableType::f32;
  bool has_zero_points = false;
  /// The index of two FastDigits. The first's extent is the 128-code runs in a row. The second's is the codes
  /// in a group, and its stride is the pitch of the scales, in words.
  int digits = 0;

  /// Where the scale or zero point of the code at `offset` lies.
  [[nodiscard]] constexpr Field entry_of(const FastDigit* all, i64 offset) const {
    const u32 entries = 32 / bits_of(table);
    const auto run = static_cast<int>(offset >> 7);
    const int row = all[digits].extent.quotient(run);
    const int k =
        (run - row * static_cast<int>(all[digits].extent.value)) * 128 + static_cast<int>(offset & 127);
    const u32 group = all[digits + 1].extent.quotient(k);
    return {group / entries * all[digits + 1].stride + row, group % entries * bits_of(table)};
  }
};

}  // namespace fusemm::tile
