#include "gpu/model/limits.hpp"

#include <limits>
#include <tuple>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "gpu/model/ports.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

using gpu::Loop;

bool takes_steps(Loop loop) {
  return loop == Loop::wgmma || loop == Loop::mma || loop == Loop::simt || loop == Loop::gemv;
}

void check_threads(const gpu::Launch& launch, const gpu::Gpu& gpu) {
  constexpr int kMostThreads = 1024;
  constexpr int kLargestCluster = 8;
  constexpr std::size_t kMostParameterBytes = 32'764;
  const tile::Shape& shape = launch.shape;
  const bool is_wgmma = launch.loop == Loop::wgmma;
  require(is_wgmma ? gpu.has_wgmma() : launch.loop != Loop::mma || gpu.has_mma(), "{} lacks its instructions",
          gpu.name);
  require(shape.map.rows.lanes * shape.map.columns.lanes == tile::kWarpSize,
          "its fragment map is not for warps of {} lanes", tile::kWarpSize);
  const int threads = (shape.warps() + (is_wgmma ? tile::kWarpgroupWarps : 0)) * tile::kWarpSize;
  require(launch.threads == threads && threads <= kMostThreads,
          "it is launched with {} threads, needs {}, and may have {}", launch.threads, threads, kMostThreads);
  require(shape.cluster_size() <= (is_wgmma ? kLargestCluster : 1) && (is_wgmma || shape.teams == 1),
          "it cannot run as clusters of {} blocks with {} teams", shape.cluster_size(), shape.teams);
  const std::size_t bytes = launch.tables.layout().bytes + launch.folds.size() * sizeof(tile::Fold);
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
  if (launch.loop == Loop::pointwise) return;
  const std::int64_t sums = launch.shape.accumulators() * bytes_of(launch.work->accumulator) / 4 *
                            (launch.shape.chunk_steps > 0 ? 2 : 1);
  require(sums < available, "the register file is over-full: a thread's sums take {} of its {}", sums,
          available);
}

std::vector<Area> main_loop_areas(const gpu::Launch& launch) {
  const tile::Shape& shape = launch.shape;
  const auto sum_bytes = static_cast<int>(bytes_of(launch.work->accumulator));
  const auto stages = [](int bytes) { return Area{"the main loop", 0, bytes}; };
  switch (launch.loop) {
    case Loop::mma:
      return {
          stages(tile::mma_shared_bytes(shape, static_cast<int>(bytes_of(launch.right.dtype)), sum_bytes))};
    case Loop::simt: return {stages(tile::simt_shared_bytes(shape, sum_bytes))};
    case Loop::gemv: return {stages(tile::gemv_shared_bytes(shape, sum_bytes))};
    case Loop::wgmma: break;
    default: return {};
  }
  const tile::WgmmaMemory memory{shape, launch.epilogue_bytes};
  return {stages(memory.epilogue()),
          {"the barrier table", memory.full_barrier(0), memory.bytes() - memory.full_barrier(0),
           tile::WgmmaMemory::kBarrierBytes}};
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
       round_up(launch.grid.depth, shape.tile_k)});
  require(largest <= std::numeric_limits<int>::max() || (launch.wide_indices && launch.loop != Loop::wgmma),
          "index {} overflows 32 bits", largest);
}

auto tile_of(const tile::WorkItem& item) { return std::tie(item.batch, item.tile_row, item.tile_column); }

void check_parts(std::span<const tile::WorkItem> parts, std::int64_t steps) {
  const auto [batch, row, column] = tile_of(parts.front());
  std::int64_t covered = 0;
  for (const tile::WorkItem& item : parts) {
    require(item.k_begin == covered && item.k_end > covered,
            "K is not covered exactly once: in batch {}, tile ({}, {}) has steps {} to {} after its first {}",
            batch, row, column, item.k_begin, item.k_end, covered);
    covered = item.k_end;
  }
  require(covered == steps, "K is not covered exactly once: in batch {}, tile ({}, {}) has {} of {} steps",
          batch, row, column, covered, steps);
  for (const tile::WorkItem& item : parts) {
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
  const tile::Schedule& schedule = launch.grid.schedule;
  require(schedule.workers >= 1, "it has {} blocks", launch.blocks());
  const std::int64_t steps = takes_steps(launch.loop) ? ceil_div(launch.work->depth, launch.shape.tile_k) : 1;
  require(launch.grid.depth == launch.work->depth && schedule.k_steps.value == steps,
          "K is not covered exactly once: the kernel takes {} in {} steps, but it is {} in {}",
          launch.grid.depth, schedule.k_steps.value, launch.work->depth, steps);
  std::vector<tile::WorkItem> items;
  for (int worker = 0; worker < schedule.workers; ++worker) {
    tile::Scheduler scheduler = launch.shape.scheduler(schedule, worker);
    for (tile::WorkItem item; scheduler.next(item);) items.push_back(item);
  }
  std::ranges::sort(items, {}, [](const tile::WorkItem& item) {
    return std::tuple_cat(tile_of(item), std::tie(item.k_begin));
  });
  for (auto first = items.begin(); first != items.end();) {
    const auto last = std::find_if(
        first, items.end(), [&](const tile::WorkItem& item) { return tile_of(item) != tile_of(*first); });
    check_parts({first, last}, steps);
    first = last;
  }
}

}  // namespace fusemm::model
