// The kernels of an inversion. Their tile_k counts the places of a block.
#include <algorithm>
#include <bit>

#include "core/integers.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/schedule.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

void fit_inversion(Launch& launch, Config& /*config*/, const Setting& setting) {
  constexpr std::int64_t kShortList = 256;
  constexpr int kWinnerPlaces = 8192;
  const lower::Step& step = launch.work->step;
  const auto& [lookup, table, members] = step.inversion.value();
  const int warps = step.columns <= kShortList ? 1 : step.columns <= 8 * kShortList ? 8 : 32;
  const std::int64_t extent = lookup.extent + (members ? 1 : 0);
  int places = extent <= kShortList ? kShortList : kWinnerPlaces;
  if (members) {
    // Every block reads all of its list, so there should be no more blocks than SMs.
    const std::int64_t wanted = std::min(extent, ceil_div(step.batches * extent, setting.sms()));
    const auto fitting = std::bit_floor<unsigned>(setting.gpu.block_shared_bytes / 4 / (warps + 2));
    places = wanted <= 64 ? 64 : static_cast<int>(std::min(wanted <= 512 ? 512U : 1024U, fitting));
  }
  launch.shape = {.map = {{.warps = warps}, {.lanes = tile::kWarpSize}}, .tile_k = places};
  launch.threads = warps * tile::kWarpSize;
  launch.shared_bytes = 4 * (members ? (warps + 1) * places + 1 : places);
  launch.wide_indices = extent > kLargestNarrowIndex;
  launch.lookup = add_lookup(launch.tables, lookup);
  launch.table_slot = add_address(launch.tables, table);
  if (members) add_address(launch.tables, *members);

  const std::int64_t runs = ceil_div(extent, places);
  require(runs <= kLargestCount / step.batches, "it has too many places");
  const auto blocks = static_cast<int>(runs * step.batches);
  launch.grid = {
      .columns = step.columns,
      .schedule = {.workers = blocks, .tiles = blocks, .tiles_per_batch = tile::Divisor::of(runs)}};
}

}  // namespace

constexpr MainLoop kWinnersLoop{
    .name = "winners", .folder = "invert", .kernel = "WinnersKernel", .fit = fit_inversion};
constexpr MainLoop kListsLoop{
    .name = "lists", .folder = "invert", .kernel = "ListsKernel", .fit = fit_inversion};

}  // namespace fusemm::gpu
