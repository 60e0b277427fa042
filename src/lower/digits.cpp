#include "lower/digits.hpp"

#include <algorithm>
#include <utility>

namespace fusemm::lower {

Digits normalized(const Digits& digits) {
  Digits merged;
  for (const Digit& digit : digits) {
    if (digit.extent == 1) continue;
    std::int64_t next_stride = 0;
    if (!merged.empty() && !__builtin_mul_overflow(digit.extent, digit.stride, &next_stride) &&
        merged.back().stride == next_stride) {
      merged.back() = {merged.back().extent * digit.extent, digit.stride};
    } else {
      merged.push_back(digit);
    }
  }
  return merged;
}

Digits joined(Digits outer, const Digits& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return normalized(outer);
}

IndexMap with_pitch(IndexMap map, std::int64_t old_pitch, std::int64_t pitch) {
  map.offset = map.offset / old_pitch * pitch;
  for (Digits* axis : {&map.batch, &map.row}) {
    for (Digit& digit : *axis) digit.stride = digit.stride / old_pitch * pitch;
  }
  return map;
}

std::optional<SplitDigits> split_digits(Digits digits, std::int64_t inner_extent) {
  Digits inner;
  while (inner_extent > 1) {
    if (digits.empty()) return std::nullopt;
    Digit& last = digits.back();
    const std::int64_t taken = std::min(last.extent, inner_extent);
    if (std::max(last.extent, inner_extent) % taken != 0) return std::nullopt;
    inner.insert(inner.begin(), {taken, last.stride});
    inner_extent /= taken;
    if (taken == last.extent) {
      digits.pop_back();
    } else {
      last = {last.extent / taken, last.stride * taken};
    }
  }
  return SplitDigits{std::move(digits), std::move(inner)};
}

}  // namespace fusemm::lower
