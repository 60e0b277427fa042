// What the planner knows of an Ascend 910B.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "fusemm/tensor.hpp"

namespace fusemm::npu {

/// The buffers of one cube core, in bytes.
struct CubeBuffers {
  std::int64_t l1 = 0;
  std::int64_t l0a = 0;
  std::int64_t l0b = 0;
  std::int64_t l0c = 0;
  std::int64_t bias_table = 0;
};

struct Chip {
  std::string_view name;
  std::int64_t cores = 0;
  CubeBuffers buffers;
};

inline constexpr std::string_view kNpuPlatforms[] = {"ascend910b1", "ascend910b2", "ascend910b3",
                                                     "ascend910b4"};

/// Nothing, unless `platform` is one of kNpuPlatforms.
std::optional<Chip> find_chip(std::string_view platform);

/// The sides of a base block are multiples of this.
inline constexpr std::int64_t kCubeSide = 16;
/// Accumulators and biases are f32 or int32.
inline constexpr std::int64_t kAccumulatorBytes = 4;

/// How A and B lie in memory.
struct OperandLayout {
  DType dtype = DType::f16;
  bool trans_a = false;
  bool trans_b = false;
};

/// Throws Unsupported for a type that the cube cannot multiply.
void check_cube_type(DType dtype);

}  // namespace fusemm::npu
