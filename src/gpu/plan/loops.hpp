// Each function fits one kind of kernel to `launch.work`: its shape, operands, ports and resources. It takes
// a config whose axes are the kernel's, fills in what is open, and throws a Rejection if it cannot be met.
#pragma once

#include <cstdint>

#include "fusemm/options.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"
#include "gpu/plan/memory.hpp"

namespace fusemm::gpu {

struct Setting {
  const Gpu& gpu;
  Memory& memory;
  Precision precision = Precision::strict;
  int max_sms = 0;

  [[nodiscard]] int sms() const { return max_sms > 0 ? std::min(max_sms, gpu.sms) : gpu.sms; }
};

void fit_wgmma(Launch& launch, Config& config, const Setting& setting);
void fit_mma(Launch& launch, Config& config, const Setting& setting);
void fit_simt(Launch& launch, Config& config, const Setting& setting);
void fit_gemv(Launch& launch, Config& config, const Setting& setting);
void fit_naive(Launch& launch, const Setting& setting);
void fit_pointwise(Launch& launch, const Setting& setting);
void fit_sum_of_parts(Launch& launch, const Setting& setting);

// What those share.

/// Tensor cores add no more of K than this before an f32 sum takes over.
inline constexpr std::int64_t kLongestTensorSum = 16'384;

/// Sets the panels and tile_k, and gives the rows and columns of one panel.
std::array<int, 2> start_shape(Launch& launch, const Config& config);
/// The Shape::chunk_steps that keep a tensor core's sums accurate.
int chunk_steps_for(const Work& work, const Config& config);
/// Of a thread's accumulators, with the second set that chunks need.
int accumulator_registers(const Launch& launch);
void require_tf32_if_f32(const Work& work, const Setting& setting);
void require_shared_memory(int bytes, const Gpu& gpu);
/// For the loops without TMA: checks the config's remaining fields, and adds the ports and resources.
void finish_plain_loop(Launch& launch, Config& config, const Setting& setting, int registers);

}  // namespace fusemm::gpu
