// Arithmetic on the digits of index maps.
#pragma once

#include <cstdint>
#include <optional>

#include "lower/access.hpp"

namespace fusemm::lower {

/// The same offsets, with no digit of extent 1 and no neighbours that could be one digit.
Digits normalized(const Digits& digits);

/// The axis whose index is `outer`'s times the extent of `inner`, plus `inner`'s.
Digits joined(Digits outer, const Digits& inner);

inline std::int64_t extent_of(const Digits& digits) {
  std::int64_t extent = 1;
  for (const Digit& digit : digits) extent *= digit.extent;
  return extent;
}

inline Digits broadcast_digits(std::int64_t extent) { return normalized({{extent, 0}}); }

/// For a map that starts at whole rows: the same rows of a buffer with another pitch.
/// Its columns are unchanged.
IndexMap with_pitch(IndexMap map, std::int64_t old_pitch, std::int64_t pitch);

struct SplitDigits {
  Digits outer;
  Digits inner;
};

/// The reverse of joined(). Nothing, if `inner_extent` does not end at a digit or at a factor of one.
std::optional<SplitDigits> split_digits(Digits digits, std::int64_t inner_extent);

}  // namespace fusemm::lower
