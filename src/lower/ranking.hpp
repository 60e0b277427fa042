// The order of `topk`, for the targets that run on the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/convert.hpp"

namespace fusemm::lower {

struct RankedElement {
  Element value;
  std::int64_t position = -1;  ///< Negative for a place in a list that is still empty.
};

inline bool ranks_before(const RankedElement& a, const RankedElement& b, bool largest) {
  if (a.position < 0 || b.position < 0) return a.position >= 0;
  const auto exceeds = [](const Element& x, const Element& y) {
    return x.real > y.real || x.integer > y.integer || (std::isnan(x.real) && !std::isnan(y.real));
  };
  if (exceeds(a.value, b.value)) return largest;
  return exceeds(b.value, a.value) ? !largest : a.position < b.position;
}

/// Into a list that is in order, whose last entry may drop out.
inline void insert_ranked(std::span<RankedElement> list, const RankedElement& element, bool largest) {
  if (!ranks_before(element, list.back(), largest)) return;
  std::size_t place = list.size() - 1;
  for (; place > 0 && ranks_before(element, list[place - 1], largest); --place) list[place] = list[place - 1];
  list[place] = element;
}

}  // namespace fusemm::lower
