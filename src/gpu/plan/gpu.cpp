#include "gpu/plan/gpu.hpp"

namespace fusemm::gpu {

Gpu typical_gpu(int capability) {
  constexpr std::int64_t kMiB = 1 << 20;
  if (capability < 80) return {"t4", capability, 40, 65'536, 4 * kMiB, 260, 1.2, 0, 64, 2, 0};
  if (capability == 80) return {"a100", capability, 108, 166'912, 40 * kMiB, 1750, 1.35, 1024, 64, 32, 64};
  if (capability < 90) return {"l40s", capability, 142, 101'376, 96 * kMiB, 750, 2.0, 512, 128, 2, 2};
  if (capability == 90) return {"h100", capability, 132, 232'448, 50 * kMiB, 3000, 1.7, 2048, 128, 64, 128};
  if (capability < 120) return {"b200", capability, 148, 232'448, 126 * kMiB, 7000, 1.8, 1024, 128, 64, 64};
  return {"rtx5090", capability, 170, 101'376, 96 * kMiB, 1550, 2.4, 256, 128, 2, 2};
}

std::optional<Gpu> find_gpu(std::string_view platform) {
  if (platform == "h100") return typical_gpu(90);
  if (platform == "a100") return typical_gpu(80);
  return std::nullopt;
}

}  // namespace fusemm::gpu
