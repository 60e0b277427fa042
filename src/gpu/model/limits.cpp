// What can be checked of a launch before it runs.
#include <limits>
#include <tuple>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "gpu/model/ports.hpp"
#include "gpu/model/replay.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

void check_threads(const gpu::Launch& launch, const gpu::Gpu& gpu) {
  constexpr int kMostThreads = 1024;
  constexpr int kLargestCluster = 8;
  constexpr std::size_t kMostParameterBytes = 32'764;
  const tile::Shape& shape = launch.shape;
  const bool uses_tma = launch.loop->uses_tma;
  require(launch.loop->runs_on(gpu), "{} lacks its instructions", gpu.name);
  require(shape.map.rows.lanes * shape.map.columns.lanes == tile::kWarpSize,
          "its fragment map is not for warps of {} lanes", tile::kWarpSize);
  const int threads = (shape.warps() + (uses_tma ? tile::kWarpgroupWarps : 0)) * tile::kWarpSize;
  require(launch.threads == threads && threads <= kMostThreads,
          "it is launched with {} threads, needs {}, and may have {}", launch.threads, threads, kMostThreads);
  require(shape.cluster_size() <= (uses_tma ? kLargestCluster : 1) && (uses_tma || shape.consumers == 1),
          "it cannot run as clusters of {} blocks with {} consumers", shape.cluster_size(), shape.consumers);
  const std::size_t bytes = launch.tables.layout().bytes + launch.folds.size() * sizeof(tile::FoldParams);
  require(bytes <= kMostParameterBytes, "its parameters take {} bytes of {}", bytes, kMostParameterBytes);
}

void check_registers(const gpu::Launch& launch) {
  constexpr int kSmRegisters = 65'536;
  constexpr int kThreadRegisters = 255;
  constexpr int kGranule = 8;
  constexpr int kFewestKept = 24;
  int available = std::min(kSmRegisters / (launch.threads * launch.promised_blocks), kThreadRegisters);
  if (launch.consumer_registers > 0) {
    const int kept = launch.producer_registers;
    const int claimed = launch.consumer_registers;
    const int producers = tile::kWarpgroupWarps * tile::kWarpSize;
    require(kept % kGranule == 0 && claimed % kGranule == 0 && kept >= kFewestKept,
            "warps cannot be given {} and {} registers", kept, claimed);
    const int pool = available / kGranule * kGranule * launch.threads;
    const int wanted = kept * producers + claimed * (launch.threads - producers);
    require(wanted <= pool, "the register file is over-full: its warps claim {} of the block's {}", wanted,
            pool);
    available = claimed;
  }
  if (launch.segments.empty()) return;
  const tile::Shape& shape = launch.shape;
  const int chunk = shape.chunk_steps > 0 ? shape.accumulators() / shape.chunk_pieces : 0;
  const std::int64_t accumulators = (shape.accumulators() + chunk) * bytes_of(launch.work->accumulator) / 4;
  require(accumulators < available,
          "the register file is over-full: a thread's accumulators take {} of its {}", accumulators,
          available);
}

std::vector<Area> main_loop_areas(const gpu::Launch& launch) {
  if (!launch.loop->uses_tma) return {};
  const tile::TmaMemory memory{launch.shape, launch.epilogue_bytes};
  return {{"the main loop", 0, memory.epilogue()},
          {"the barrier table", memory.full_barrier(0), memory.bytes() - memory.full_barrier(0),
           tile::TmaMemory::kBarrierBytes}};
}

void check_shared_memory(const gpu::Launch& launch, const gpu::Gpu& gpu) {
  require(launch.shared_bytes <= gpu.block_shared_bytes,
          "shared memory is over-full: a block asks for {} bytes of {}", launch.shared_bytes,
          gpu.block_shared_bytes);
  const lower::Step& step = launch.work->step;
  std::vector<Area> areas = main_loop_areas(launch);
  const auto add = [&](const gpu::Port& port, DType dtype, std::string name) {
    if (std::optional<Area> area = area_of(port, dtype, launch.shape)) {
      area->name = std::move(name);
      areas.push_back(*area);
    }
  };
  for (std::size_t i = 0; i < std::min(launch.loads.size(), step.loads.size()); ++i)
    add(launch.loads[i], step.loads[i].dtype, text("load {}", i));
  for (std::size_t i = 0; i < std::min(launch.stores.size(), step.stores.size()); ++i) {
    add(launch.stores[i], step.stores[i].target.dtype, text("store {}", i));
  }
  check_areas("shared memory", launch.shared_bytes, areas);
}

void check_index_width(const gpu::Launch& launch) {
  const tile::Shape& shape = launch.shape;
  const std::int64_t largest = std::max(
      {round_up(launch.grid.rows, std::int64_t{shape.map.rows.extent()} * shape.cluster_rows),
       round_up(launch.grid.columns, std::int64_t{shape.map.columns.extent()} * shape.cluster_columns),
       launch.grid.schedule.k_steps.value * shape.tile_k});
  require(largest <= std::numeric_limits<int>::max() || (launch.wide_indices && !launch.loop->uses_tma),
          "index {} overflows 32 bits", largest);
}

auto tile_of(const HostItem& item) { return std::tie(item.batch, item.rows.tile, item.columns.tile); }

void check_parts(std::span<const HostItem> parts, std::int64_t steps) {
  const auto [batch, row, column] = tile_of(parts.front());
  std::int64_t covered = 0;
  for (const HostItem& item : parts) {
    require(item.first_step == covered && item.end_step >= covered,
            "K is not covered exactly once: in batch {}, tile ({}, {}) has steps {} to {} after its first {}",
            batch, row, column, item.first_step, item.end_step, covered);
    covered = item.end_step;
  }
  require(covered == steps, "K is not covered exactly once: in batch {}, tile ({}, {}) has {} of {} steps",
          batch, row, column, covered, steps);
  for (const HostItem& item : parts) {
    require(item.part == &item - parts.data() && item.parts == std::ssize(parts) &&
                item.first_slot == parts.front().first_slot && item.tile == parts.front().tile,
            "in batch {}, the parts of tile ({}, {}) disagree about their order", batch, row, column);
  }
}

}  // namespace

void check_resources(const gpu::Launch& launch, const gpu::Gpu& gpu) {
  check_threads(launch, gpu);
  check_registers(launch);
  check_shared_memory(launch, gpu);
  check_index_width(launch);
}

void check_schedule(const gpu::Launch& launch) {
  const tile::TileSchedule& schedule = launch.grid.schedule;
  require(schedule.workers >= 1, "it has {} blocks", launch.blocks());
  int steps = launch.segments.empty() ? 1 : 0;
  for (std::size_t index = 0; index < launch.segments.size(); ++index) {
    const tile::KSegment& segment = launch.grid.segments[index];
    const std::int64_t k = launch.work->typical(tile::GroupAxis::k, launch.work->segments()[index].k);
    require(
        segment.k == k && segment.first_step == steps && segment.steps == ceil_div(k, launch.shape.tile_k),
        "K is not covered exactly once: the kernel takes {} in {} steps from step {} on, but it is {}",
        segment.k, segment.steps, segment.first_step, k);
    steps += segment.steps;
  }
  // The items of groups depend on memory. The replay finds any element that they miss or repeat.
  if (launch.shape.groups != tile::GroupAxis::none) return;

  std::vector<HostItem> items;
  for (int block = 0; block < launch.blocks(); block += launch.shape.cluster_size()) {
    tile::Scheduler<tile::i64> scheduler(launch.shape, launch.grid, block);
    for (HostItem item; scheduler.next(item);) items.push_back(item);
  }
  std::ranges::sort(items, {}, [](const HostItem& item) {
    return std::tuple_cat(tile_of(item), std::tie(item.first_step));
  });
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::find_if(first, items.end(),
                                   [&](const HostItem& item) { return tile_of(item) != tile_of(*first); });
    check_parts({first, last}, steps);
    first = last;
  }
}

}  // namespace fusemm::model
