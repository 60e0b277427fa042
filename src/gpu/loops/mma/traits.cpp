#include <bit>

#include "gpu/plan/decoding.hpp"
#include "gpu/plan/loops.hpp"
#include "gpu/plan/rejection.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

constexpr int kFragmentRows = 16;

void require_mma_types(const Work& work, const Setting& setting) {
  const DType dtype = work.dtype();
  require(setting.gpu.has_mma(), "mma needs compute capability 8.0");
  require(dtype != DType::e4m3 && dtype != DType::e5m2, "mma does not take fp8");
  require_tf32_if_f32(work, setting);
  require(
      dtype != DType::i8 || !(is_transposed(work.left.front().map) || is_transposed(work.right.front().map)),
      "int8 operands must have a contiguous K");
}

/// Halves the warp's longer side until there are four warps or more, and each can hold its sums.
std::array<int, 3> default_mma_warps(const Launch& launch, int rows, int columns) {
  const int sums =
      static_cast<int>(bytes_of(launch.work->accumulator)) / 4 * (launch.shape.chunk_steps > 0 ? 2 : 1);
  const bool spans_rows = lower::reduces_in_program(launch.work->step);
  std::array warps{1, 1, 1};
  for (;;) {
    const int height = rows / warps[0];
    const int width = columns / warps[1];
    const int registers =
        height * width * launch.shape.left_panels * launch.shape.right_panels * sums / tile::kWarpSize;
    const bool can_split_columns = !spans_rows && width > kFragmentRows;
    if (warps[0] * warps[1] >= 4 && registers <= 128) return warps;
    if (height <= kFragmentRows && !can_split_columns) return warps;
    const bool is_wide = width * launch.shape.right_panels > height * launch.shape.left_panels;
    warps[can_split_columns && (is_wide || height <= kFragmentRows) ? 1 : 0] *= 2;
  }
}

Operand mma_operand(Launch& launch, Panels panels, const Memory& memory) {
  // cp.async can cut a copy short, but moves no fewer than four bytes.
  const DType dtype = panels.front().dtype;
  int vector = operand_vector(panels, memory, Tail::partial);
  if (vector * bytes_of(dtype) < 4) vector = operand_vector(panels, memory, Tail::whole);
  return {dtype, add_tensor(launch.tables, panels, vector)};
}

}  // namespace

void fit_mma(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kUsualStages = 4;
  constexpr int kMostStages = 64;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  require_mma_types(work, setting);
  const auto [rows, columns] = start_shape(launch, config);
  const auto is_power_of_two = [](int value) { return std::has_single_bit(static_cast<unsigned>(value)); };
  require(is_power_of_two(rows) && is_power_of_two(columns) && is_power_of_two(shape.tile_k),
          "the sides of its tiles are powers of two");
  require(!work.left_codes.is_decoded() || shape.tile_k == kDecodedDepth, "tiles of codes are {} deep",
          kDecodedDepth);
  shape.chunk_steps = chunk_steps_for(work, config);

  if (!config.warps) config.warps = default_mma_warps(launch, rows, columns);
  const auto [down, across, along_k] = *config.warps;
  const auto element_bytes = static_cast<int>(bytes_of(work.dtype()));
  const int instruction_depth = std::max(32 / element_bytes, 8);
  require(rows / kFragmentRows % down == 0 && rows >= kFragmentRows &&
              columns / kFragmentRows % across == 0 && columns >= kFragmentRows,
          "each warp takes a multiple of 16 x 16 of each panel");
  require(shape.tile_k >= 2 * instruction_depth && shape.tile_k / (2 * instruction_depth) % along_k == 0,
          "each warp takes a multiple of {} of the tile's K", 2 * instruction_depth);
  shape.map = {
      {.lanes = 8, .repeats = 2, .warps = down, .blocks = rows / kFragmentRows / down},
      {.vector = 2, .lanes = 4, .repeats = 2, .warps = across, .blocks = columns / kFragmentRows / across}};
  shape.warps_k = along_k;

  const int stage_bytes = tile::mma_shared_bytes(shape, element_bytes, 0);
  // A second block on the SM fills the gaps at each barrier, and is worth more than a fourth stage.
  const int beside_another = (setting.gpu.sm_shared_bytes() / 2 - Gpu::kReservedSharedBytes) / stage_bytes;
  const int fitting = beside_another >= 3 ? beside_another : setting.gpu.block_shared_bytes / stage_bytes;
  if (!config.stages) config.stages = std::clamp(fitting, 2, kUsualStages);
  require(*config.stages >= 2, "it needs two stages or more");
  require(*config.stages <= kMostStages, "that many stages do not fit in shared memory");
  shape.stages = *config.stages;
  launch.shared_bytes =
      tile::mma_shared_bytes(shape, element_bytes, static_cast<int>(bytes_of(work.accumulator)));
  launch.left = mma_operand(launch, work.left, setting.memory);
  launch.right = mma_operand(launch, work.right, setting.memory);

  const int fragments = (shape.thread_rows() / 2 + shape.thread_columns() / 4) * (element_bytes == 8 ? 8 : 4);
  finish_plain_loop(launch, config, setting, accumulator_registers(launch) + fragments * 3 / 2 + 32);
}

}  // namespace fusemm::gpu
