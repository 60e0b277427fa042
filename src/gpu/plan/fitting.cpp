#include "gpu/plan/fitting.hpp"

#include <algorithm>

#include "core/integers.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/ports.hpp"

namespace fusemm::gpu {

std::array<int, 2> start_shape(Launch& launch, const Config& config, const Setting& setting) {
  constexpr int kLargestTile = 1024;
  const auto [rows, columns, k] = *config.tile;
  tile::Shape& shape = launch.shape;
  shape.left_panels = static_cast<int>(launch.work->first().left.panels.size());
  shape.right_panels = static_cast<int>(launch.work->first().right.panels.size());
  shape.tile_k = k;
  require(std::max({rows, columns, k}) <= kLargestTile, "no side of a tile may pass {}", kLargestTile);
  require(rows % shape.left_panels == 0 && columns % shape.right_panels == 0,
          "the tile does not divide between two panels");
  const std::array panel{rows / shape.left_panels, columns / shape.right_panels};
  start_segments(launch, panel, setting.memory);
  return panel;
}

std::int64_t longest_tensor_sum(const Work& work, const Setting& setting) {
  // Eight times as long still drifts by less than a rounding to bf16. That serves where one group may have
  // all of K, which is far from likely, and where the terms have just had such a rounding.
  const auto is_bf16 = [](const lower::Access& access) { return access.dtype == DType::bf16; };
  const bool has_reason =
      work.group_axis() == tile::GroupAxis::k || (work.has_rounded_terms && !setting.is_batch_invariant);
  return kLongestTensorSum * (has_reason && std::ranges::all_of(writes_of(work.step), is_bf16) ? 8 : 1);
}

int chunk_steps_for(const Work& work, const Config& config, const Setting& setting) {
  if (work.accumulator != DType::f32) return 0;
  if (bytes_of(work.dtype()) == 1) return 1;
  if (work.step.product->is_split) return std::max(kSplitChunkK / (*config.tile)[2], 1);
  const int parts = setting.is_batch_invariant ? 1 : *config.split_k;
  const bool is_long = ceil_div(work.k(), parts) > longest_tensor_sum(work, setting);
  return is_long ? kChunkK / (*config.tile)[2] : 0;
}

int accumulator_registers(const Launch& launch) {
  const int words = static_cast<int>(bytes_of(launch.work->accumulator)) / 4;
  const tile::Shape& shape = launch.shape;
  return words *
         (shape.accumulators() + (shape.chunk_steps > 0 ? shape.accumulators() / shape.chunk_pieces : 0));
}

bool allows_tensor_cores(const Work& work, const Setting& setting) {
  return work.dtype() != DType::f32 || setting.precision == Precision::tf32;
}

void require_tf32_if_f32(const Work& work, const Setting& setting) {
  require(allows_tensor_cores(work, setting),
          "tensor cores would narrow f32 operands, which needs precision=tf32");
}

void require_shared_memory(int bytes, const Gpu& gpu) {
  require(bytes <= gpu.block_shared_bytes, "it needs {} bytes of shared memory, and a block has {}", bytes,
          gpu.block_shared_bytes);
}

void require_stages(std::optional<int>& stages, int only) {
  require(stages.value_or(only) == only, "its number of stages is {}", only);
  stages = only;
}

void finish_loop_without_tma(Launch& launch, Config& config, const Setting& setting, int registers) {
  constexpr int kThreadRegisters = 255;
  constexpr int kMostThreads = 1024;
  require(!*config.pingpong, "only wgmma has a ping-pong schedule");
  require(*config.cluster == std::array{1, 1} && launch.shape.split != tile::Split::cluster,
          "only wgmma runs in clusters");
  launch.threads = launch.shape.warps() * tile::kWarpSize;
  require(launch.threads <= kMostThreads, "a block has at most {} threads", kMostThreads);
  require_shared_memory(launch.shared_bytes, setting.gpu);
  const int available = std::min(kSmRegisters / launch.threads, kThreadRegisters);
  require(registers <= available, "a thread needs about {} registers, and has {}", registers, available);
  launch.resident_blocks =
      std::min(setting.gpu.sm_shared_bytes() / (launch.shared_bytes + Gpu::kReservedSharedBytes),
               kSmRegisters / launch.threads / registers);

  add_direct_ports(launch, setting.memory);
  if (!config.epilogue_stages) config.epilogue_stages = has_direct_loads(launch) ? 2 : 1;
  require(*config.epilogue_stages == 1 || *config.epilogue_stages == 2, "its epilogue has one or two stages");
  launch.shape.look_ahead = *config.epilogue_stages == 2;
}

}  // namespace fusemm::gpu
