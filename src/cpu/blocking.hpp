// Block sizes, from the sizes of the caches.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/machine.hpp"
#include "cpu/roles.hpp"
#include "lower/step.hpp"

namespace fusemm::cpu {

/// For one choice of roles and packing. Keeps references to the step and the machine.
class Blocking {
 public:
  Blocking(const lower::Step& step, const Machine& machine, bool swapped, bool packs_resident,
           SumOrder order);

  /// Tiles for a K of `k`, from the largest to those that give each of `threads` the same number.
  [[nodiscard]] std::vector<std::array<int, 3>> tiles(std::int64_t k, int threads) const;

 private:
  /// Bounds on the resident block, and its preferred shape.
  struct BlockLimits {
    std::int64_t elements;  ///< Of each resident operand.
    std::int64_t lines;
    std::int64_t usual_k;  ///< The block has few enough lines to take this much of K.
    std::int64_t longest_k;
  };

  [[nodiscard]] BlockLimits find_limits(bool packs_resident) const;
  [[nodiscard]] std::vector<std::int64_t> sizes(bool of_columns, std::int64_t limit, std::int64_t granule,
                                                int threads) const;
  [[nodiscard]] std::vector<std::int64_t> resident_sizes(std::int64_t k, int threads) const;
  [[nodiscard]] std::int64_t k_granule() const;
  [[nodiscard]] std::int64_t streamed_limit(std::int64_t resident) const;

  const lower::Step& step_;
  const Machine& machine_;
  Roles roles_;
  bool swapped_;
  SumOrder order_;
  BlockLimits limits_;
};

}  // namespace fusemm::cpu
