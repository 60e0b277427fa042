#pragma once

#include <cstdint>
#include <cstdlib>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "lower/problem.hpp"

namespace fusemm::tune {

/// The bytes that a tensor spans.
struct Footprint {
  std::int64_t below = 0;  ///< Before its address.
  std::int64_t above = 0;  ///< From its address on.
  std::int64_t dense = 0;  ///< Of its elements alone.
  /// The offset of its address in a copy of `origin + above` bytes, which gives the copy the same alignment.
  std::int64_t origin = 0;

  Footprint(const ir::Node& node, const lower::Layout& layout) {
    const std::int64_t size = bytes_of(node.dtype);
    dense = layout.quantized ? layout.quantized->bytes() : element_count(node.shape) * size;
    above = layout.quantized || dense == 0 ? dense : size;
    for (int axis = 0; !layout.quantized && dense > 0 && axis < node.shape.size(); ++axis) {
      const std::int64_t reach = layout.strides[axis] * (node.shape[axis] - 1) * size;
      (reach < 0 ? below : above) += std::abs(reach);
    }
    origin = round_up(below, lower::kWorkspaceAlignment) + layout.alignment % lower::kMaxAlignment;
  }

  [[nodiscard]] std::int64_t span() const { return below + above; }
};

}  // namespace fusemm::tune
