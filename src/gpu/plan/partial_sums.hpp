// A sum of rows needs no fold kernel if the epilogues that read it add its partial sums themselves.
#pragma once

#include <cstdint>
#include <map>

#include "core/integers.hpp"
#include "gpu/tile/tensor.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

/// The sums of a temporary that no kernel has folded. Its element at offset i is `factor` times the sum of
/// `slots` values in `buffer`, from i * pitch() on.
struct PartialSums {
  lower::Buffer buffer;
  std::int64_t slots = 1;
  double factor = 1;

  [[nodiscard]] std::int64_t pitch() const { return round_up(slots, tile::kPartialSumVector); }
  /// From an access to the temporary, the access to each element's first partial sum.
  [[nodiscard]] lower::Access of(lower::Access access) const {
    access.buffer = buffer;
    access.map.offset *= pitch();
    for (lower::Digits* axis : {&access.map.batch, &access.map.row, &access.map.column}) {
      for (lower::Digit& digit : *axis) digit.stride *= pitch();
    }
    return access;
  }
};

/// By the temporary's index.
using UnfoldedSums = std::map<int, PartialSums>;

/// Whether the step's reductions are all sums of rows that only the epilogues of later products read.
bool can_leave_sums(const lower::Pipeline& pipeline, const lower::Step& step);

}  // namespace fusemm::gpu
