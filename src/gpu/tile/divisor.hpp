#pragma once

#include "gpu/tile/base.hpp"

namespace fusemm::tile {

/// A positive number, prepared on the host so that dividing by it takes a multiply and a shift.
struct Divisor {
  i64 value = 1;
  u32 magic = 0;
  u32 shift = 0;

  static constexpr Divisor of(i64 value) {
    if (value >> 31 != 0) return {value, 0, 31};  // No int reaches it: every quotient is 0.
    u32 shift = 0;
    while (i64{1} << shift < value) ++shift;
    return {value, static_cast<u32>((((i64{1} << shift) - value) << 32) / value + 1), shift};
  }

  /// `number` is not negative.
  [[nodiscard]] constexpr int quotient(int number) const {
    const auto bits = static_cast<u32>(number);
    return static_cast<int>((static_cast<u32>(u64{bits} * magic >> 32) + bits) >> shift);
  }
  [[nodiscard]] constexpr i64 quotient(i64 number) const { return number / value; }

  template <class Index>
  [[nodiscard]] constexpr Index remainder(Index number) const {
    return number - quotient(number) * static_cast<Index>(value);
  }
};

}  // namespace fusemm::tile
