// Chooses a tiling from the outside in: the split among cores, the base block, then what stays in L1.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "fusemm/tiling.hpp"
#include "npu/chip.hpp"

namespace fusemm::npu {

struct Request {
  std::array<std::int64_t, 3> shape{};
  Chip chip;  ///< As much of it as may be used.
  OperandLayout operands;
  bool bias = false;
  std::optional<std::array<std::int64_t, 3>> base_shape;
};

struct TilingChoice {
  Tiling tiling;
  std::vector<std::string> rejections;  ///< The next best splits, and why each lost.
};

/// Throws InvalidArgument if no base block fits.
TilingChoice choose(const Request& request);

}  // namespace fusemm::npu
