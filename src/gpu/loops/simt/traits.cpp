#include <bit>

#include "gpu/plan/candidates.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/invariance.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

constexpr TileChoice kSimtTiles[] = {{128, 256}, {128, 128}, {64, 64, false, true}, {32, 64}, {64, 128},
                                     {16, 64},   {16, 256}};

void list_simt_tiles(TileList& list) {
  // The largest tile's loop would otherwise outgrow the instruction cache.
  list.offer(std::span(kSimtTiles).first(1), 8, false);
  list.offer(std::span(kSimtTiles).subspan(1),
             list.work.dtype() == DType::f64 || list.setting.is_batch_invariant ? kInvariantSimtK : 16,
             false);
}

void fit_simt(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kWarpRows = 16;
  constexpr int kWarpColumns = 32;
  constexpr int kRun = 4;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  require(is_plain(work.first().left) && is_plain(work.first().right), "simt does not decode");
  const auto [rows, columns] = start_shape(launch, config, setting);
  require(std::has_single_bit<unsigned>(rows) && std::has_single_bit<unsigned>(columns) &&
              std::has_single_bit<unsigned>(shape.tile_k) && rows >= kWarpRows && columns >= kWarpColumns &&
              shape.tile_k >= kRun && shape.tile_k <= 64,
          "the sides of its tiles are powers of two: from 16, from 32, and from 4 to 64");
  require(!setting.is_batch_invariant || shape.tile_k == kInvariantSimtK,
          "batch_invariant takes a tile's K of {}", kInvariantSimtK);
  if (!config.warps) {
    const int across =
        lower::reduces_in_program(work.step) ? 1 : std::min(columns / kWarpColumns, columns > rows ? 4 : 2);
    config.warps = {std::min(rows / kWarpRows, 8 / across), across, 1};
  }
  const auto [down, across, along_k] = *config.warps;
  require(rows / kWarpRows % down == 0 && columns / kWarpColumns % across == 0 && along_k == 1,
          "each warp takes a multiple of 16 x 32 of each panel, and all of K");
  shape.map = {{.vector = kRun, .lanes = 4, .warps = down, .blocks = rows / kWarpRows / down},
               {.vector = kRun, .lanes = 8, .warps = across, .blocks = columns / kWarpColumns / across}};
  require_stages(config.stages, 2);
  shape.stages = 2;

  const auto accumulator_bytes = static_cast<int>(bytes_of(work.accumulator));
  const int line = shape.tile_rows() + shape.tile_columns() + 2 * tile::kTransposePadding;
  launch.shared_bytes = shape.stages * shape.tile_k * line * accumulator_bytes;
  add_loaders(launch, [&](const lower::Operand& operand, bool is_left) {
    return vector_loader(
        launch, operand, is_left,
        std::min(operand_vector(operand.panels, setting.memory, Tail::whole, work.ragged(is_left)), kRun));
  });
  const int operands = (shape.thread_rows() + shape.thread_columns()) * accumulator_bytes / 4;
  finish_loop_without_tma(launch, config, setting, accumulator_registers(launch) + 2 * operands + 40);
}

double simt_step_cycles(const Launch& launch, const SegmentPlan& segment, const Gpu& gpu,
                        double /*neighbours*/) {
  const CostConstants& costs = gpu.costs;
  return multiply_cycles(launch, gpu) * costs.simt_math +
         costs.simt_copy * (copy_cycles(segment.left) + copy_cycles(segment.right));
}

}  // namespace

extern constexpr MainLoop kSimtLoop{.name = "simt",
                                    .folder = "simt",
                                    .kernel = "SimtKernel",
                                    .choice = Mainloop::simt,
                                    .list_tiles = list_simt_tiles,
                                    .fit = fit_simt,
                                    .step_cycles = simt_step_cycles};

}  // namespace fusemm::gpu
