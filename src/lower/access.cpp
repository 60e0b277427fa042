#include "lower/access.hpp"

namespace fusemm::lower {

std::pair<std::int64_t, std::int64_t> reach_of(const Access& access) {
  std::pair reach{access.map.offset, access.map.offset};
  const Digits places = access.lookup ? access.lookup->digits : Digits{};
  for (const Digits* axis : {&access.map.batch, &access.map.row, &access.map.column, &places}) {
    for (const auto [extent, stride] : *axis)
      (stride < 0 ? reach.first : reach.second) += (extent - 1) * stride;
  }
  return reach;
}

}  // namespace fusemm::lower
