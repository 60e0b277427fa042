#include <bit>

#include "gpu/plan/candidates.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

constexpr int kMostGemvColumns = 8;

/// That all segments allow, of the operands on one side.
int widest_vector(const Work& work, bool is_left, const Memory& memory) {
  int widest = lower::kMaxAlignment;
  for (const lower::Segment& segment : work.segments())
    widest = std::min(widest, operand_vector((is_left ? segment.left : segment.right).panels, memory,
                                             Tail::whole, work.ragged(is_left)));
  return widest;
}

void list_gemv_tile(TileList& list) {
  const Work& work = list.work;
  const bool swaps = list.pinned.swap_operands.value_or(
      list.decodes() ? list.swaps_codes()
                     : list.extents(false)[0] < work.step.columns || work.step.product->panels() > 1);
  const std::int64_t columns = list.extents(swaps)[1];
  if (columns > 2 * kMostGemvColumns && !list.pinned.mainloop) return;
  const lower::Operand& streamed = swaps ? work.first().right : work.first().left;
  const int vector = widest_vector(work, !swaps, list.setting.memory) * 8 / bits_of(code_of(streamed));
  const auto width = static_cast<int>(
      std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(columns, list.decodes() ? 2 : kMostGemvColumns)));
  const TileChoice tile{tile::kWarpSize * static_cast<int>(streamed.panels.size()), width, false,
                        columns == 1 && !list.decodes()};
  list.offer(tile, tile::kWarpSize * vector, swaps);
}

void fit_gemv(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kWarps = 8;
  const Work& work = *launch.work;
  tile::Shape& shape = launch.shape;
  const auto [rows, columns] = start_shape(launch, config, setting);
  require(shape.right_panels == 1, "two panels must be on its long side");
  require(rows == tile::kWarpSize && columns <= kMostGemvColumns && std::has_single_bit<unsigned>(columns),
          "its tiles are 32 of each panel by 1, 2, 4 or 8");
  const int widest = widest_vector(work, true, setting.memory);
  const bool decodes = shape.code != tile::Code::none;
  const int vector = (decodes ? shape.code_bytes() : shape.tile_k) / tile::kWarpSize;
  require(decodes || shape.table_bytes == 0, "gemv does not scale fp8 along K");
  require(!decodes || (vector == lower::kMaxAlignment && columns <= 2),
          "it decodes 512 bytes of K in a step, for 1 or 2 columns");
  require(std::has_single_bit<unsigned>(shape.tile_k) && vector >= 1 && vector <= widest,
          "its tiles' K is 32 vectors, and this operand's have up to {} elements", widest);
  require(config.warps.value_or(std::array{1, 1, kWarps}) == std::array{1, 1, kWarps},
          "it has 8 warps along K");
  config.warps = {1, 1, kWarps};
  require_stages(config.stages, 1);
  shape.map = {{.lanes = tile::kWarpSize}, {.vector = columns}};
  shape.warps_k = kWarps;

  const auto accumulator_bytes = static_cast<int>(bytes_of(work.accumulator));
  launch.shared_bytes = kWarps * shape.tile_rows() * shape.tile_columns() * accumulator_bytes;
  launch.steps_in_flight = 4;
  bool streams_down_rows = false;
  int thread_rows = 0;
  add_loaders(launch, [&](const lower::Operand& operand, bool is_left) {
    if (is_left) {
      streams_down_rows = is_transposed(operand.map());
      thread_rows = std::max(thread_rows, streams_down_rows ? vector : 4);
      return vector_loader(launch, operand, true, vector);
    }
    // A thread's 4-bit codes are neighbours along K only in pairs.
    const int run = streams_down_rows || is_transposed(operand.map()) ? 1
                    : bits_of(shape.code) == 4                        ? 2
                                                                      : vector;
    tile::VectorLoader loader = vector_loader(
        launch, operand, false,
        std::min(operand_vector(operand.panels, setting.memory, Tail::whole, work.ragged(false)), run));
    loader.transposed = false;
    loader.threads = 1;
    return loader;
  });
  const int partials = shape.accumulators() * thread_rows * accumulator_bytes / 4;
  finish_loop_without_tma(launch, config, setting, partials + 8 * columns + 96);
}

double gemv_step_cycles(const Launch& launch, const SegmentPlan& segment, const Gpu& gpu,
                        double /*neighbours*/) {
  return gpu.costs.gemv_math * multiply_cycles(launch, gpu) + copy_cycles(segment.left) +
         decoding_cycles(launch.shape, gpu);
}

}  // namespace

extern constexpr MainLoop kGemvLoop{.name = "gemv",
                                    .folder = "gemv",
                                    .kernel = "GemvKernel",
                                    .choice = Mainloop::gemv,
                                    .list_tiles = list_gemv_tile,
                                    .fit = fit_gemv,
                                    .step_cycles = gemv_step_cycles};

}  // namespace fusemm::gpu
