#include "core/integers.hpp"
#include "gpu/plan/decoding.hpp"
#include "gpu/plan/loops.hpp"
#include "gpu/plan/rejection.hpp"
#include "gpu/plan/staging.hpp"
#include "gpu/plan/tma.hpp"

namespace fusemm::gpu {
namespace {

constexpr int kWarpgroupRows = 64;
constexpr int kWidestInstruction = 256;

void require_wgmma_types(const Work& work, const Setting& setting) {
  require(setting.gpu.has_wgmma(), "wgmma needs compute capability 9.0");
  require(work.accumulator != DType::f64, "wgmma does not take f64");
  require_tf32_if_f32(work, setting);
}

/// Decoding takes warps rather than registers, when the tile is narrow.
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
  require(warpgroups <= (*config.pingpong ? 1 : 4), "it has up to 16 warps, or two teams of 4");
  return {.lanes = 8, .repeats = 2, .warps = warps, .blocks = slabs / warpgroups};
}

/// Scaling sums is exact, and takes a second set of them. A tile too large for that scales its codes, if bf16
/// can hold the scales and no code is infinite.
bool scales_sums(const Launch& launch) {
  constexpr int kMostDoubledSums = 80;
  const tile::Shape& shape = launch.shape;
  const bool can_scale_codes = launch.work->dtype() == DType::bf16 && shape.decoding.code != tile::Code::e5m2;
  return shape.table_bytes() > 0 && (shape.accumulators() <= kMostDoubledSums || !can_scale_codes);
}

/// The producer gives the consumers what it can spare.
void share_registers(Launch& launch) {
  struct Share {
    int producer;
    int consumer;
    int sums;
  };
  constexpr Share kByConsumers[] = {{0, 0, 208}, {40, 232, 208}, {32, 160, 128}, {32, 112, 64}};
  constexpr Share kTight = {24, 240, 208};
  const tile::Shape& shape = launch.shape;
  const int fragments = launch.work->left_codes.is_decoded() ? 20 * shape.thread_rows() : 0;
  const int needed = accumulator_registers(launch) + fragments;
  const int consumers = shape.warps() / tile::kWarpgroupWarps;
  const auto reducers = 32 * std::ssize(launch.work->step.reductions);
  const bool is_tight = consumers == 2 && needed + reducers > 160 && shape.table_bytes() == 0;
  const Share share = is_tight ? kTight : kByConsumers[consumers - 1];
  const int room = share.sums + (fragments > 0 && consumers > 2 ? 16 : 0);
  require(needed <= room, "a thread would hold {} sums and codes in registers, and has room for {}", needed,
          room);
  launch.threads = (consumers + 1) * tile::kWarpgroupWarps * tile::kWarpSize;
  launch.producer_registers = share.producer;
  launch.consumer_registers = share.consumer;
}

/// `others` counts the tiles along the other axis, which all read the operand.
Operand wgmma_operand(Launch& launch, Panels panels, int rows, int line_bytes, int sharers,
                      std::int64_t others, const Setting& setting) {
  const lower::Access& access = panels.front();
  const bool transposed = is_transposed(access.map);
  const auto depth = static_cast<int>(line_bytes / bytes_of(access.dtype));
  require(!transposed || bytes_of(access.dtype) == 2,
          "only 16-bit operands may have a K that is not contiguous");
  require(!transposed || rows % tile::BoxCut::kSlabRows == 0,
          "an operand whose K is not contiguous needs a multiple of 64 of the tile");
  require(rows % (8 * sharers) == 0, "the tile does not divide among the cluster");

  // The largest box that the blocks can share evenly and that the layout has room for.
  int lines = transposed ? depth : rows / sharers;
  const auto box = [&] { return transposed ? Box{tile::BoxCut::kSlabRows, lines} : Box{lines, depth}; };
  const auto fits = [&] {
    return lines <= 256 && rows / sharers % lines == 0 && (!transposed || depth % lines == 0) &&
           (transposed || access.map.row.size() <= 1 || access.map.row.back().extent % lines == 0);
  };
  while (lines > 8 && !fits()) lines -= 8;
  const std::string_view obstacle = tma_obstacle(panels, setting.memory, box());
  require(obstacle.empty(), "TMA cannot load an operand: {}", obstacle);

  Operand operand{access.dtype,
                  add_tma_tensor(launch.tables, panels, box()),
                  {{rows, depth, transposed}, lines, sharers, line_bytes}};
  std::vector<TensorMapPlan>& maps = launch.tables.maps;
  for (std::size_t panel = 0; panel < panels.size(); ++panel) {
    TensorMapPlan& map = maps[operand.ref.slot + panel];
    map.rounds_to_tf32 = access.dtype == DType::f32;
    if (transposed) continue;
    TensorMapPlan shorter = map;
    shorter.box[1] = static_cast<int>((shorter.extents[1] - 1) % lines + 1);
    maps.push_back(shorter);
  }
  operand.ref.used_once = others <= sharers && distinct(access.map.batch) == launch.work->step.batches &&
                          distinct_bytes(access) > static_cast<double>(setting.gpu.l2_bytes) / 4;
  return operand;
}

}  // namespace

void fit_wgmma(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kLargestCluster = 4;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  require_wgmma_types(work, setting);
  const auto [rows, columns] = start_shape(launch, config);
  const bool decodes = work.left_codes.is_decoded();
  const auto depth = decodes ? kDecodedDepth : static_cast<int>(tile::kLineBytes / bytes_of(work.dtype()));
  const int width = columns * shape.right_panels;
  require(shape.tile_k == depth, "its tiles are {} deep for this type", depth);
  require(columns % 8 == 0 && width <= kWidestInstruction, "its other side is a multiple of 8, up to 256");
  require(work.accumulator != DType::i32 || width <= 24 || width % 16 == 0,
          "int8 has no instruction that wide");

  shape.map = {wgmma_rows(rows, decodes && width <= 32, config),
               {.vector = 2, .lanes = 4, .blocks = columns / 8}};
  shape.teams = *config.pingpong ? 2 : 1;
  shape.chunk_steps = chunk_steps_for(work, config);
  if (decodes) shape.chunk_steps = shape.chunk_steps > 0 || scales_sums(launch) ? 1 : 0;
  shape.cluster_rows = (*config.cluster)[0];
  shape.cluster_columns = (*config.cluster)[1];
  require(std::max(shape.cluster_rows, shape.cluster_columns) <= kLargestCluster &&
              kLargestCluster % shape.cluster_size() == 0,
          "a cluster has 1, 2 or 4 blocks");
  share_registers(launch);
  launch.left = wgmma_operand(launch, work.left, rows, decodes ? shape.code_bytes() : tile::kLineBytes,
                              shape.cluster_columns, ceil_div(work.step.columns, columns), setting);
  launch.right = wgmma_operand(launch, work.right, columns, tile::kLineBytes, shape.cluster_rows,
                               work.classes * ceil_div(work.step.rows, rows), setting);
  fit_staging(launch, config, setting);
}

}  // namespace fusemm::gpu
