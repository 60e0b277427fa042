// The loops that use no tensor cores.
#include <bit>

#include "gpu/plan/loops.hpp"
#include "gpu/plan/ports.hpp"
#include "gpu/plan/rejection.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

/// No wider than `most`.
Operand plain_operand(Launch& launch, Panels panels, const Memory& memory, int most) {
  const int vector = std::min(operand_vector(panels, memory, Tail::whole), most);
  return {panels.front().dtype, add_tensor(launch.tables, panels, vector)};
}

void require_pinned(std::optional<int>& stages, int wanted) {
  require(stages.value_or(wanted) == wanted, "its number of stages is {}", wanted);
  stages = wanted;
}

}  // namespace

void fit_simt(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kWarpRows = 16;
  constexpr int kWarpColumns = 32;
  constexpr int kRun = 4;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  require(work.left_codes.is_plain() && work.right_codes.is_plain(), "simt does not decode");
  const auto [rows, columns] = start_shape(launch, config);
  require(std::has_single_bit<unsigned>(rows) && std::has_single_bit<unsigned>(columns) &&
              std::has_single_bit<unsigned>(shape.tile_k) && rows >= kWarpRows && columns >= kWarpColumns &&
              shape.tile_k >= kRun && shape.tile_k <= 64,
          "the sides of its tiles are powers of two: from 16, from 32, and from 4 to 64");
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
  require_pinned(config.stages, 2);
  shape.stages = 2;

  const auto sum_bytes = static_cast<int>(bytes_of(work.accumulator));
  launch.shared_bytes = tile::simt_shared_bytes(shape, sum_bytes);
  launch.left = plain_operand(launch, work.left, setting.memory, kRun);
  launch.right = plain_operand(launch, work.right, setting.memory, kRun);
  const int operands = (shape.thread_rows() + shape.thread_columns()) * sum_bytes / 4;
  finish_plain_loop(launch, config, setting, accumulator_registers(launch) + 2 * operands + 40);
}

void fit_gemv(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kWarps = 8;
  constexpr int kMostColumns = 8;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  const auto [rows, columns] = start_shape(launch, config);
  require(shape.right_panels == 1, "two panels must be on its long side");
  require(rows == tile::kWarpSize && columns <= kMostColumns && std::has_single_bit<unsigned>(columns),
          "its tiles are 32 of each panel by 1, 2, 4 or 8");
  const int widest = operand_vector(work.left, setting.memory, Tail::whole);
  const bool decodes = work.left_codes.is_decoded();
  const int vector = (decodes ? shape.code_bytes() : shape.tile_k) / tile::kWarpSize;
  require(decodes || shape.decoding.part_depth == 0, "gemv does not scale fp8 along K");
  require(!decodes || (vector == lower::kMaxAlignment && columns <= 2),
          "it decodes 512 bytes deep, for 1 or 2 columns");
  require(std::has_single_bit<unsigned>(shape.tile_k) && vector >= 1 && vector <= widest,
          "its tiles are 32 vectors deep, and this operand's have up to {} elements", widest);
  require(config.warps.value_or(std::array{1, 1, kWarps}) == std::array{1, 1, kWarps},
          "it has 8 warps along K");
  config.warps = {1, 1, kWarps};
  require_pinned(config.stages, 1);
  shape.map = {{.lanes = tile::kWarpSize}, {.vector = columns}};
  shape.warps_k = kWarps;

  const auto sum_bytes = static_cast<int>(bytes_of(work.accumulator));
  launch.shared_bytes = tile::gemv_shared_bytes(shape, sum_bytes);
  launch.left = plain_operand(launch, work.left, setting.memory, vector);
  const bool runs_along_k = !launch.left.ref.transposed() && !is_transposed(work.right.front().map);
  launch.right = plain_operand(launch, work.right, setting.memory,
                               !runs_along_k                                ? 1
                               : decodes && shape.decoding.code_bits() == 4 ? 2
                                                                            : vector);
  const int sums = shape.accumulators() * (launch.left.ref.transposed() ? vector : 4) * sum_bytes / 4;
  finish_plain_loop(launch, config, setting, sums + 8 * columns + 96);
}

void fit_naive(Launch& launch, const Setting& setting) {
  const Work& work = *launch.work;
  launch.shape = {.map = {{.warps = 8}, {.lanes = tile::kWarpSize}},
                  .right_panels = static_cast<int>(work.right.size())};
  launch.threads = launch.shape.warps() * tile::kWarpSize;
  launch.resident_blocks = 8;
  launch.left = plain_operand(launch, work.left, setting.memory, 1);
  launch.right = plain_operand(launch, work.right, setting.memory, 1);
  add_direct_ports(launch, setting.memory);
}

}  // namespace fusemm::gpu
