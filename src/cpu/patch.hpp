// Parts of a step, and where they lie in memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/simd/routines.hpp"
#include "lower/step.hpp"

namespace fusemm::cpu {

using simd::Extent;

/// Of numbers that are not negative. Many processors take three times as long to divide 64 bits as 32.
inline std::int64_t quotient(std::int64_t dividend, std::int64_t divisor) {
  if (((dividend | divisor) >> 32) != 0) return dividend / divisor;
  return static_cast<std::uint32_t>(dividend) / static_cast<std::uint32_t>(divisor);
}

struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t end() const { return first + count; }
  /// At most `limit` of it, from its element `skipped` on.
  [[nodiscard]] Range part(std::int64_t skipped, std::int64_t limit) const {
    return {first + skipped, std::min(limit, count - skipped)};
  }
  /// Share `index` of it, when it is cut into `shares` nearly equal ranges.
  [[nodiscard]] Range share(std::int64_t shares, std::int64_t index) const {
    if (shares == 1) return *this;
    const std::int64_t size = quotient(count, shares);
    const std::int64_t longer = count - size * shares;
    return {first + index * size + std::min(index, longer), size + (index < longer ? 1 : 0)};
  }
  friend bool operator==(const Range&, const Range&) = default;
};

inline Range share_of(std::int64_t count, std::int64_t shares, std::int64_t index) {
  return Range{0, count}.share(shares, index);
}

/// The part of `other` elements that is the same share of them as `part` is of `whole`.
inline Range same_share(Range part, std::int64_t whole, std::int64_t other) {
  const auto scaled = [&](std::int64_t at) {
    return static_cast<std::int64_t>(__int128_t{at} * other / whole);
  };
  return {scaled(part.first), scaled(part.end()) - scaled(part.first)};
}

/// Some rows and columns of one batch.
struct Block {
  std::int64_t batch = 0;
  Range rows;
  Range columns;

  [[nodiscard]] Extent extent() const { return {rows.count, columns.count}; }
  friend bool operator==(const Block&, const Block&) = default;
};

/// A part of a block whose elements are evenly spaced in memory.
struct Patch {
  std::int64_t row = 0;  ///< Within the block.
  std::int64_t column = 0;
  Extent extent;
  std::int64_t offset = 0;  ///< These three count elements.
  std::int64_t pitch = 0;
  std::int64_t stride = 0;
};

/// The stride of the least significant digit.
inline std::int64_t inner_stride(const lower::Digits& digits) {
  return digits.empty() ? 0 : digits.back().stride;
}

/// As lower::offset_of, with no division for the leading digit, which is usually the only one.
inline std::int64_t offset_at(const lower::Digits& digits, std::int64_t index) {
  if (digits.size() <= 1) return index * inner_stride(digits);
  std::int64_t offset = 0;
  for (std::size_t digit = digits.size() - 1; digit > 0; --digit) {
    const std::int64_t above = quotient(index, digits[digit].extent);
    offset += (index - above * digits[digit].extent) * digits[digit].stride;
    index = above;
  }
  return offset + index * digits[0].stride;
}

/// The offset of column 0 in that row of that batch.
inline std::int64_t row_offset(const lower::IndexMap& map, std::int64_t batch, std::int64_t row) {
  return map.offset + offset_at(map.batch, batch) + offset_at(map.row, row);
}

/// How many indices from `index` on are evenly spaced, up to `limit`.
inline std::int64_t run_at(const lower::Digits& digits, std::int64_t index, std::int64_t limit) {
  if (digits.size() <= 1) return limit;
  const std::int64_t extent = digits.back().extent;
  return std::min(limit, (quotient(index, extent) + 1) * extent - index);
}

template <class Visit>
void for_each_patch(const lower::IndexMap& map, const Block& block, const Visit& visit) {
  Patch patch{.pitch = inner_stride(map.row), .stride = inner_stride(map.column)};
  for (; patch.row < block.rows.count; patch.row += patch.extent.rows) {
    const std::int64_t row = block.rows.first + patch.row;
    const std::int64_t row_start = row_offset(map, block.batch, row);
    patch.extent.rows = run_at(map.row, row, block.rows.count - patch.row);
    for (patch.column = 0; patch.column < block.columns.count; patch.column += patch.extent.columns) {
      const std::int64_t column = block.columns.first + patch.column;
      patch.extent.columns = run_at(map.column, column, block.columns.count - patch.column);
      patch.offset = row_start + offset_at(map.column, column);
      visit(patch);
    }
  }
}

}  // namespace fusemm::cpu
