// What the main loops' `fit` functions share.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// The longest row that a product's epilogue can reduce and then use again, as softmax does.
inline constexpr std::int64_t kWidestTile = 256;

/// Tensor cores truncate as they accumulate, so they sum no longer a K than this at once.
inline constexpr std::int64_t kLongestTensorSum = 16'384;

/// A longer K is summed in chunks of this length, which are then added in f32 registers.
inline constexpr int kChunkK = 2048;

/// The chunk for precision=split, at any K. The error then stays within a few roundings of f32.
inline constexpr int kSplitChunkK = 64;

/// Sets the shape's panels, code type and tile_k, and starts the segments. Returns the rows and columns of
/// one panel.
std::array<int, 2> start_shape(Launch& launch, const Config& config, const Setting& setting);
/// kLongestTensorSum, or more where rounding the results to bf16 hides the error.
std::int64_t longest_tensor_sum(const Work& work, const Setting& setting);
/// The Shape::chunk_steps that keep a tensor core's sums accurate.
int chunk_steps_for(const Work& work, const Config& config, const Setting& setting);
/// The registers of a thread's accumulators, with the second set that chunks need.
int accumulator_registers(const Launch& launch);
/// Whether the operands may go to tensor cores, which would narrow f32.
bool allows_tensor_cores(const Work& work, const Setting& setting);
void require_tf32_if_f32(const Work& work, const Setting& setting);
void require_shared_memory(int bytes, const Gpu& gpu);
void require_stages(std::optional<int>& stages, int only);
/// For the loops without TMA: checks the config's remaining fields, and adds the ports and resources.
void finish_loop_without_tma(Launch& launch, Config& config, const Setting& setting, int registers);
/// Shares out the shared memory of a kernel with TMA between operand stages and the epilogue, and adds its
/// ports. The fragment map's columns come in as blocks of 8, and leave as the subtiles that the ports move.
void fit_staging(Launch& launch, Config& config, const Setting& setting);

}  // namespace fusemm::gpu
