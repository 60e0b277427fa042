#include "core/integers.hpp"
#include "gpu/loops/wgmma/instruction.hpp"
#include "gpu/loops/wgmma/tiles.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tma.hpp"

namespace fusemm::gpu {
namespace {

constexpr int kWidestInstruction = 256;

bool wgmma_wants_pack(const lower::Operand& operand, std::int64_t rows, RaggedAxis ragged,
                      const Memory& memory) {
  const bool transposed = is_transposed(operand.map());
  const bool is_gathered = operand.panels.front().lookup.has_value();
  const bool fills_slabs = rows >= tile::kSlabRows || (!is_gathered && rows % tile::kNarrowestSlab == 0);
  if (transposed && (bytes_of(operand.dtype()) != 2 || !fills_slabs)) return true;
  if (is_gathered) return !is_gathered_in_chunks(operand, ragged, memory);
  return !tma_obstacle(operand.panels, memory, {transposed ? tile::kSlabRows : 8, line_k(operand.dtype())},
                       ragged)
              .empty();
}

void require_wgmma_types(const Work& work, const Setting& setting) {
  require(setting.gpu.has_wgmma(), "wgmma needs compute capability 9.0");
  require(work.accumulator != DType::f64, "wgmma does not take f64");
  require_tf32_if_f32(work, setting);
}

/// A narrow decoding tile wants a warpgroup for each 64 rows, to decode in parallel.
tile::AxisMap wgmma_rows(int rows, bool wants_warps, Config& config) {
  require(rows % kWarpgroupRows == 0, "each panel's rows must be a multiple of {}", kWarpgroupRows);
  const int slabs = rows / kWarpgroupRows;
  if (!config.warps) {
    const int warpgroups = *config.pingpong            ? 1
                           : wants_warps && slabs <= 4 ? slabs
                           : slabs % 2 == 0            ? 2
                           : slabs == 3                ? 3
                                                       : 1;
    config.warps = {warpgroups * tile::kWarpgroupWarps, 1, 1};
  }
  const auto [warps, across, along_k] = *config.warps;
  const int warpgroups = warps / tile::kWarpgroupWarps;
  require(warps % tile::kWarpgroupWarps == 0 && across == 1 && along_k == 1 && slabs % warpgroups == 0,
          "its warps stand in groups of 4 along the side of 64s, and share it evenly");
  require(warpgroups <= (*config.pingpong ? 1 : 4),
          "it has up to 16 warps, or two consumers of 4 in ping-pong");
  return {.lanes = 8, .repeats = 2, .warps = warps, .blocks = slabs / warpgroups};
}

/// Whether the operand's type holds each code times its scale.
bool has_exact_values(const Launch& launch) {
  const OperandLoaders& left = launch.segments.front().left;
  const bool is_bf16 = launch.work->dtype() == DType::bf16;
  return !left.zero_points.exists() &&
         (left.scales.type == tile::TableType::ue8m0
              ? is_bf16
              : left.scales.type == tile::TableType::ue4m3 && bits_of(launch.shape.code) == 4);
}

/// Scaling accumulators is exact, and takes a second set of them. A tile too large for that scales its codes,
/// if bf16 can hold the scales and no code is infinite. Transposed codes have no scale for a whole chunk.
bool scales_accumulators(const Launch& launch, const Setting& setting) {
  constexpr int kMostDoubled = 80;
  const tile::Shape& shape = launch.shape;
  if (shape.table_bytes == 0 || has_exact_values(launch) || has_transposed_codes(launch.work->first().left))
    return false;
  const bool can_scale_codes =
      !setting.is_batch_invariant && launch.work->dtype() == DType::bf16 && shape.code != tile::Code::e5m2;
  return shape.accumulators() <= kMostDoubled || !can_scale_codes;
}

/// The producer gives the consumers what it can spare.
void share_registers(Launch& launch) {
  struct Share {
    int producer;
    int consumer;
    int accumulators;
  };
  constexpr Share kByConsumers[] = {{0, 0, 208}, {40, 232, 208}, {32, 160, 128}, {32, 112, 64}};
  constexpr Share kTight = {24, 240, 208};
  constexpr Share kGathering[] = {{0, 0, 208}, {56, 224, 192}, {56, 152, 112}, {56, 104, 64}};
  const tile::Shape& shape = launch.shape;
  const int fragments = shape.code != tile::Code::none ? 20 * shape.thread_rows() : 0;
  const int needed = accumulator_registers(launch) + fragments;
  const int consumers = shape.warps() / tile::kWarpgroupWarps;
  const auto reducers = 32 * std::ssize(launch.work->step.reductions);
  const bool is_tight = consumers == 2 && needed + reducers > 160 && shape.table_bytes == 0 &&
                        shape.groups == tile::GroupAxis::none;
  const Share share = shape.gathers ? kGathering[consumers - 1]
                      : is_tight    ? kTight
                                    : kByConsumers[consumers - 1];
  const int room = share.accumulators + (fragments > 0 && consumers > 2 ? 16 : 0);
  require(needed <= room, "a thread would hold {} accumulators and codes in registers, and has room for {}",
          needed, room);
  launch.threads = (consumers + 1) * tile::kWarpgroupWarps * tile::kWarpSize;
  // The assembler fits each instruction into the registers that a thread starts with.
  constexpr int kBesideAnInstruction = 26;
  require(shape.tile_columns() / 2 + kBesideAnInstruction <= kSmRegisters / launch.threads / 8 * 8,
          "the tile is too wide for {} warpgroups", consumers);
  launch.producer_registers = share.producer;
  launch.consumer_registers = share.consumer;
}

void fit_wgmma(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kLargestCluster = 4;
  constexpr int kMostInClusterSum = 64;
  constexpr int kHalvedAccumulators = 128;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  require_wgmma_types(work, setting);
  const auto [rows, columns] = start_shape(launch, config, setting);
  const bool decodes = shape.code != tile::Code::none;
  const int k = line_k(work);
  const int width = columns * shape.right_panels;
  require(shape.tile_k == k, "its tiles have a K of {} for this type", k);
  require(columns % 8 == 0 && width <= kWidestInstruction, "its other side is a multiple of 8, up to 256");
  require(work.accumulator != DType::i32 || width <= 24 || width % 16 == 0,
          "int8 has no instruction that wide");

  shape.map = {wgmma_rows(rows, decodes && width <= 32, config),
               {.vector = 2, .lanes = 4, .blocks = columns / 8}};
  shape.consumers = *config.pingpong ? 2 : 1;
  shape.chunk_steps = chunk_steps_for(work, config, setting);
  if (decodes) shape.chunk_steps = shape.chunk_steps > 0 || scales_accumulators(launch, setting) ? 1 : 0;
  if (!decodes && shape.chunk_steps == 1 && shape.accumulators() == kHalvedAccumulators)
    shape.chunk_pieces = 2;
  shape.cluster_rows = (*config.cluster)[0];
  shape.cluster_columns = (*config.cluster)[1];
  require(std::max(shape.cluster_rows, shape.cluster_columns) <= kLargestCluster &&
              kLargestCluster % shape.cluster_size() == 0,
          "a cluster has 1, 2 or 4 blocks");
  require(shape.split != tile::Split::cluster || (shape.cluster_size() == 1 && shape.consumers == 1 &&
                                                  shape.accumulators() <= kMostInClusterSum),
          "a split inside a cluster takes no multicast or ping-pong, and up to {} accumulators in a thread",
          kMostInClusterSum);
  for_each_access(*work.step.product,
                  [&](const lower::Access& access, bool) { shape.gathers |= access.lookup.has_value(); });
  share_registers(launch);
  add_loaders(launch, [&](const lower::Operand& operand, bool is_left) -> decltype(OperandLoaders::values) {
    if (operand.panels.front().lookup) return gather_loader(launch, operand, is_left, setting.memory);
    return box_loader(launch, operand, is_left, setting);
  });
  fit_staging(launch, config, setting);
}

double gathering_cycles(const OperandLoaders& operand, const CostConstants& costs) {
  // An index along K sends the producer to new lines at every step. This was measured on an H200, and is not
  // part of the fit.
  constexpr double kCyclesPerNewLine = 8;
  const auto* const loader = std::get_if<tile::GatherLoader>(&operand.values);
  if (loader == nullptr) return 0;
  const double lines = 1.0 * loader->panel_bytes() * loader->panels / tile::kLineBytes;
  return loader->transposed ? kCyclesPerNewLine * lines
                            : costs.wgmma_gather + costs.wgmma_gathered_line * lines;
}

/// One of a chunk's sums. This was measured on an H200, and is not part of the fit.
double cycles_to_add(const SegmentPlan& segment) {
  constexpr double kWithColumnScales = 6;
  const tile::TableLoader& right = segment.right.scales;
  return !right.exists() || right.is_in_few_blocks() ? 1 : kWithColumnScales;
}

double wgmma_step_cycles(const Launch& launch, const SegmentPlan& segment, const Gpu& gpu,
                         double neighbours) {
  const CostConstants& costs = gpu.costs;
  const tile::Shape& shape = launch.shape;
  const bool decodes = shape.code != tile::Code::none;
  const double busy =
      std::max({multiply_cycles(launch, gpu) + costs.wgmma_step_row * shape.tile_rows(),
                gathering_cycles(segment.left, costs), gathering_cycles(segment.right, costs)});
  if (!decodes && shape.chunk_steps != 1) return busy;
  // A warpgroup that waits for its chunk leaves the tensor cores to the others, unless it is their turn
  // alone.
  const double adding =
      shape.chunk_steps > 0 ? shape.tile_rows() * shape.tile_columns() / kLanes * cycles_to_add(segment) : 0;
  const double decoding =
      decodes ? costs.wgmma_scaled_sum * adding + costs.wgmma_decoded_row * shape.tile_rows() : adding;
  const double warpgroups = neighbours * shape.map.warps() / tile::kWarpgroupWarps;
  return blend(blend(busy, decoding), (busy + decoding) / warpgroups + costs.wgmma_chunk_wait / neighbours);
}

}  // namespace

extern constexpr MainLoop kWgmmaLoop{.name = "wgmma",
                                     .folder = "wgmma",
                                     .kernel = "WgmmaKernel",
                                     .choice = Mainloop::wgmma,
                                     .runs_on = [](const Gpu& gpu) { return gpu.has_wgmma(); },
                                     .uses_tma = true,
                                     .uses_tensor_cores = true,
                                     .scales_chunks = true,
                                     .list_tiles = list_wgmma_tiles,
                                     .wants_pack = wgmma_wants_pack,
                                     .fit = fit_wgmma,
                                     .step_cycles = wgmma_step_cycles,
                                     .instructions = wgmma_wrapper};

}  // namespace fusemm::gpu
