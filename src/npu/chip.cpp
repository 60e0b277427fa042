#include "npu/chip.hpp"

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::npu {

std::optional<Chip> find_chip(std::string_view platform) {
  constexpr std::int64_t kKiB = 1024;
  constexpr CubeBuffers kBuffers{512 * kKiB, 64 * kKiB, 64 * kKiB, 128 * kKiB, kKiB};
  constexpr std::int64_t kCores[std::size(kNpuPlatforms)] = {24, 24, 20, 20};
  for (std::size_t i = 0; i < std::size(kNpuPlatforms); ++i) {
    if (platform == kNpuPlatforms[i]) return Chip{kNpuPlatforms[i], kCores[i], kBuffers};
  }
  return std::nullopt;
}

void check_cube_type(DType dtype) {
  if (dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::i8) return;
  throw Unsupported(
      text("an Ascend 910B's cube cannot multiply {}: it takes f16, bf16, f32 and int8", to_string(dtype)));
}

}  // namespace fusemm::npu
