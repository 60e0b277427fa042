#include <bit>

#include "core/integers.hpp"
#include "gpu/plan/candidates.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

constexpr int kFragmentRows = 16;
/// This loop streams some weights as fast as TMA does, and others 13% more slowly. The fit cannot tell which,
/// so it would let this loop win ties.
constexpr double kStreamingSlowdown = 1.04;

constexpr TileChoice kDecodingMmaTiles[] = {{128, 16, false, true}, {64, 16}, {128, 64}, {128, 128}};
constexpr TileChoice kF64Tiles[] = {{128, 64, false, true}, {128, 128}, {64, 64, false, true}, {32, 32}};
constexpr TileChoice kInt8Tiles[] = {{128, 256}, {128, 128}, {64, 64, false, true}, {16, 64}, {64, 256}};
constexpr TileChoice kMmaTiles[] = {{128, 256}, {256, 128}, {128, 128}, {64, 128}, {64, 64, false, true},
                                    {32, 64},   {16, 64},   {64, 256},  {128, 32}};
constexpr TileChoice kTinyTiles[] = {{16, 16}, {16, 32}, {32, 16}, {32, 32},
                                     {16, 64}, {64, 16}, {32, 64}, {64, 32}};

/// Batches of tiny products run best as many small blocks on each SM.
void offer_tiny_tiles(TileList& list, int line) {
  const auto [rows, columns] = list.extents(false);
  const int k = list.work.k() <= line / 2 ? line / 2 : line;
  const int stages = static_cast<int>(std::clamp<std::int64_t>(ceil_div(list.work.k(), k) + 1, 2, 4));
  for (TileChoice tile : kTinyTiles) {
    tile.stages = stages;
    if (tile.rows < 2 * std::max<std::int64_t>(rows, kFragmentRows) && rows <= 2 * tile.rows &&
        tile.columns < 2 * std::max<std::int64_t>(columns, kFragmentRows))
      list.offer(tile, k, false);
  }
}

void list_mma_tiles(TileList& list) {
  const DType dtype = list.work.dtype();
  const int k = line_k(list.work);
  if (list.decodes()) return list.offer(kDecodingMmaTiles, k, list.swaps_codes());
  if (dtype == DType::f64) return list.offer(kF64Tiles, k, false);
  if (dtype == DType::i8) return list.offer(kInt8Tiles, k, false);
  if (bytes_of(dtype) == 1 || !allows_tensor_cores(list.work, list.setting))
    return list.offer(kF64Tiles[0], 32, false);
  list.offer(kMmaTiles, k, false);
  list.offer(std::span(kMmaTiles).first(3), k / 2, false);
  if (list.work.step.batches >= list.setting.sms()) offer_tiny_tiles(list, k);
}

std::vector<Config> mma_catalog(DType dtype, int level) {
  const bool is_listed = dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32;
  return is_listed ? configs(dtype, level) : std::vector<Config>{};
}

bool is_transposed_int8(const lower::Operand& operand) {
  return operand.dtype() == DType::i8 && is_transposed(operand.map());
}

bool mma_wants_pack(const lower::Operand& operand, std::int64_t /*rows*/, RaggedAxis ragged,
                    const Memory& memory) {
  return is_transposed_int8(operand) ||
         operand_vector(operand.panels, memory, Tail::partial, ragged) * bytes_of(operand.dtype()) < 8;
}

void require_mma_types(const Work& work, const Setting& setting) {
  const DType dtype = work.dtype();
  require(setting.gpu.has_mma(), "mma needs compute capability 8.0");
  require(dtype != DType::e4m3 && dtype != DType::e5m2, "mma does not take fp8");
  require_tf32_if_f32(work, setting);
  for (const lower::Segment& segment : work.segments()) {
    require(!is_transposed_int8(segment.left) && !is_transposed_int8(segment.right),
            "int8 operands must have a contiguous K");
  }
}

/// Halves the warp's longer side until there are four warps or more, and each can hold its accumulators.
std::array<int, 3> default_mma_warps(const Launch& launch, int rows, int columns) {
  const int words =
      static_cast<int>(bytes_of(launch.work->accumulator)) / 4 * (launch.shape.chunk_steps > 0 ? 2 : 1);
  // An f64 multiply is long, and its operands are loaded word by word: it takes more warps to hide them.
  const bool is_f64 = launch.work->accumulator == DType::f64;
  const bool spans_rows = lower::reduces_in_program(launch.work->step);
  std::array warps{1, 1, 1};
  for (;;) {
    const int height = rows / warps[0];
    const int width = columns / warps[1];
    const int registers =
        height * width * launch.shape.left_panels * launch.shape.right_panels * words / tile::kWarpSize;
    const bool can_split_columns = !spans_rows && width > kFragmentRows;
    const int count = warps[0] * warps[1];
    if (count >= 4 && registers <= (is_f64 && count < 8 ? 64 : 128)) return warps;
    if (height <= kFragmentRows && !can_split_columns) return warps;
    const bool is_wide = width * launch.shape.right_panels > height * launch.shape.left_panels;
    warps[can_split_columns && (is_wide || height <= kFragmentRows) ? 1 : 0] *= 2;
  }
}

/// The stages of the left operand come first, then its tables, then those of the right.
tile::VectorLoader mma_loader(Launch& launch, const lower::Operand& operand, bool is_left, int right_start,
                              const Memory& memory) {
  const RaggedAxis ragged = launch.work->ragged(is_left);
  // Only cp.async can cut a copy short.
  int vector = operand_vector(operand.panels, memory, Tail::partial, ragged);
  if (vector * bytes_of(operand.dtype()) < 4)
    vector = operand_vector(operand.panels, memory, Tail::whole, ragged);
  tile::VectorLoader loader = vector_loader(launch, operand, is_left, vector);
  loader.start = is_left ? 0 : right_start;
  // ldmatrix moves 32-bit words, and can transpose only 16-bit elements.
  const bool is_by_matrices = loader.element_bytes == 2 || (loader.element_bytes <= 4 && !loader.transposed);
  loader.swizzle_bytes = is_by_matrices ? 16 : 32;
  return loader;
}

void fit_mma(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kUsualStages = 4;
  constexpr int kMostStages = 64;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  require_mma_types(work, setting);
  const auto [rows, columns] = start_shape(launch, config, setting);
  const auto is_power_of_two = [](int value) { return std::has_single_bit(static_cast<unsigned>(value)); };
  require(is_power_of_two(rows) && is_power_of_two(columns) && is_power_of_two(shape.tile_k),
          "the sides of its tiles are powers of two");
  const bool decodes = shape.code != tile::Code::none;
  require(!decodes || shape.tile_k == kDecodedK, "tiles of codes have a K of {}", kDecodedK);
  shape.chunk_steps = chunk_steps_for(work, config, setting);

  if (!config.warps) {
    config.warps = default_mma_warps(launch, rows, columns);
    if (setting.is_batch_invariant) (*config.warps)[2] = 1;
  }
  const auto [down, across, along_k] = *config.warps;
  require(!setting.is_batch_invariant || (shape.tile_k == line_k(work) && along_k == 1),
          "batch_invariant takes a tile's K of {}, in one warp", line_k(work));
  const auto element_bytes = static_cast<int>(bytes_of(work.dtype()));
  const int instruction_k = std::max(32 / element_bytes, 8);
  require(rows / kFragmentRows % down == 0 && rows >= kFragmentRows &&
              columns / kFragmentRows % across == 0 && columns >= kFragmentRows,
          "each warp takes a multiple of 16 x 16 of each panel");
  require(shape.tile_k >= 2 * instruction_k && shape.tile_k / (2 * instruction_k) % along_k == 0,
          "each warp takes a multiple of {} of the tile's K", 2 * instruction_k);
  shape.map = {
      {.lanes = 8, .repeats = 2, .warps = down, .blocks = rows / kFragmentRows / down},
      {.vector = 2, .lanes = 4, .repeats = 2, .warps = across, .blocks = columns / kFragmentRows / across}};
  shape.warps_k = along_k;

  const int left_bytes =
      shape.tile_rows() * (decodes ? shape.code_bytes() : shape.tile_k * element_bytes) + shape.table_bytes;
  const int stage_bytes = left_bytes + shape.tile_columns() * shape.tile_k * element_bytes;
  // A second block on the SM fills the gaps at each barrier, and is worth more than a fourth stage.
  const int beside_another = (setting.gpu.sm_shared_bytes() / 2 - Gpu::kReservedSharedBytes) / stage_bytes;
  const int fitting = beside_another >= 3 ? beside_another : setting.gpu.block_shared_bytes / stage_bytes;
  if (!config.stages) config.stages = std::clamp(fitting, 2, kUsualStages);
  require(*config.stages >= 2, "it needs two stages or more");
  require(*config.stages <= kMostStages, "that many stages do not fit in shared memory");
  shape.stages = *config.stages;
  launch.steps_in_flight = shape.stages - 1;
  // The warps along K reuse the stages to add up their accumulators.
  const auto tile_bytes =
      static_cast<int>(bytes_of(work.accumulator)) * shape.tile_rows() * shape.tile_columns();
  launch.shared_bytes = std::max(shape.stages * stage_bytes, (along_k - 1) * tile_bytes);
  add_loaders(launch, [&](const lower::Operand& operand, bool is_left) {
    const tile::VectorLoader loader =
        mma_loader(launch, operand, is_left, shape.stages * left_bytes, setting.memory);
    if (!loader.is_async()) launch.steps_in_flight = 1;
    return loader;
  });

  const int fragments = (shape.thread_rows() / 2 + shape.thread_columns() / 4) * (element_bytes == 8 ? 8 : 4);
  finish_loop_without_tma(launch, config, setting, accumulator_registers(launch) + fragments * 3 / 2 + 32);
}

double mma_step_cycles(const Launch& launch, const SegmentPlan& segment, const Gpu& gpu, double neighbours) {
  const CostConstants& costs = gpu.costs;
  const tile::Shape& shape = launch.shape;
  const double math = multiply_cycles(launch, gpu);
  if (launch.work->accumulator == DType::f64) return math * (costs.f64_math + costs.f64_alone / neighbours);
  // Hopper gives its full rate to wgmma alone.
  return math * (gpu.has_wgmma() ? 1.5 : 1) * (costs.mma_math + costs.mma_alone / neighbours) +
         costs.mma_copy * (copy_cycles(segment.left) + copy_cycles(segment.right)) +
         decoding_cycles(shape, gpu) * shape.map.columns.warps;
}

}  // namespace

extern constexpr MainLoop kMmaLoop{.name = "mma",
                                   .folder = "mma",
                                   .kernel = "MmaKernel",
                                   .choice = Mainloop::mma,
                                   .runs_on = [](const Gpu& gpu) { return gpu.has_mma(); },
                                   .uses_tensor_cores = true,
                                   .rounds_to_tf32 = true,
                                   .largest_streamed_tile = 128 * 128 - 1,
                                   .streaming_slowdown = kStreamingSlowdown,
                                   .list_tiles = list_mma_tiles,
                                   .catalog = mma_catalog,
                                   .wants_pack = mma_wants_pack,
                                   .fit = fit_mma,
                                   .step_cycles = mma_step_cycles};

}  // namespace fusemm::gpu
