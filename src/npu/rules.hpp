// What makes a tiling valid, and what it takes of a core.
#pragma once

#include <array>
#include <string>

#include "core/integers.hpp"
#include "fusemm/tiling.hpp"
#include "npu/chip.hpp"

namespace fusemm::npu {

/// Positions in a Tiling's arrays. A's rows run along M and B's along N, so an operand shares its axis's.
inline constexpr int kM = 0;
inline constexpr int kN = 1;
inline constexpr int kK = 2;
inline constexpr std::array<int, 2> kOperandAxes = {kM, kN};

inline std::int64_t core_blocks(const Tiling& tiling, int axis) {
  return ceil_div(tiling.shape[axis], tiling.core_shape[axis]);
}
inline std::int64_t base_blocks(const Tiling& tiling, int axis) {
  return ceil_div(tiling.core_shape[axis], tiling.base_shape[axis]);
}
/// The base blocks in one load to L1 of the operand of `axis`.
inline std::int64_t blocks_per_load(const Tiling& tiling, int axis) {
  return tiling.steps[axis] * tiling.steps[kK + axis];
}

/// Of one base block of the operand of `axis`.
std::int64_t block_bytes(const Tiling& tiling, const OperandLayout& operands, int axis);

/// The elements in the 32 bytes to which the lines of a block are padded: the vendor's C0.
std::int64_t line_unit(DType dtype);

/// What the cube needs the base block's K to be a multiple of.
std::int64_t k_unit(const OperandLayout& operands);
/// Says that `base_k` is no multiple of that.
std::string describe_misalignment(std::int64_t base_k, const OperandLayout& operands);

CubeBuffers footprint(const Tiling& tiling, const OperandLayout& operands);

bool fits(const CubeBuffers& needed, const CubeBuffers& available);
/// Names each buffer that does not fit, with its sizes.
std::string describe_overflow(const CubeBuffers& needed, const CubeBuffers& available);

/// Throws InvalidArgument for a record that no chip could run.
void check_record(const Tiling& tiling);
void check_base_shape(const std::array<std::int64_t, 3>& base_shape);

}  // namespace fusemm::npu
