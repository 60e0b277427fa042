#include "gpu/plan/schedule.hpp"

#include <cmath>
#include <limits>
#include <numeric>

#include "core/integers.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

/// The tiles that run together should make a square, which has the fewest rows and columns to load. But with
/// a short K and a right operand that stays in the cache, it is better to write the outputs in long rows.
int default_raster_group(const Launch& launch, const Gpu& gpu, int blocks) {
  constexpr int kShortK = 1024;
  constexpr int kLowGroup = 4;
  const Work& work = *launch.work;
  const tile::Shape& shape = launch.shape;
  const auto right_bytes = static_cast<double>(work.step.columns * shape.right_panels) *
                           static_cast<double>(work.k() * bytes_of(work.first().right.dtype()));
  if (work.k() <= kShortK && !work.step.stores.empty() &&
      right_bytes <= static_cast<double>(gpu.l2_bytes) / 5) {
    return kLowGroup;
  }
  const double height = std::sqrt(static_cast<double>(blocks) * shape.tile_columns() / shape.tile_rows());
  return 1 << std::clamp(static_cast<int>(std::lround(std::log2(height))), 0, 5);
}

int resident_workers(const Launch& launch, const Setting& setting) {
  const int cluster = launch.shape.cluster_size();
  const int sms = usable_sms(setting.sms(), cluster);
  require(sms >= cluster, "a cluster needs more SMs than max_sms allows");
  require(cluster <= setting.gpu.largest_cluster, "the context's SMs may lie too far apart for this cluster");
  return sms / cluster * (setting.max_sms > 0 ? 1 : launch.resident_blocks);
}

/// A sweep keeps one partial result for all its tiles. That saves memory in very long rows, and the longer a
/// list of the best has run, the fewer elements enter it.
bool wants_sweeps(const Launch& launch, const Setting& setting) {
  constexpr std::int64_t kLongRow = 1 << 15;
  const lower::Step& step = launch.work->step;
  const auto keeps_rows = [](const lower::Reduction& reduction) {
    return reduction.over_columns && !reduction.over_rows;
  };
  if (step.reductions.empty() || !std::ranges::all_of(step.reductions, keeps_rows) ||
      lower::reduces_in_program(step) || launch.shape.split != tile::Split::none ||
      launch.shape.groups != tile::GroupAxis::none || launch.work->leaves_sums)
    return false;
  // The order of a sum would follow the number of rows.
  if (setting.is_batch_invariant)
    return std::ranges::all_of(step.reductions,
                               [](const lower::Reduction& each) { return each.top.has_value(); });
  return lower::selects(step) || (launch.loop->uses_tma && step.columns >= kLongRow);
}

/// Few, but enough to occupy all workers and to keep their rows of the left operand in L2.
std::int64_t sweeps_in_a_row(const Launch& launch, const Gpu& gpu, std::int64_t rows, std::int64_t columns,
                             int workers) {
  constexpr std::int64_t kTilesToFillAList = 2;
  constexpr std::int64_t kMostForTheCache = 8;
  const Work& work = *launch.work;
  const tile::Shape& shape = launch.shape;
  const std::int64_t row_bytes = work.step.product ? work.k() * bytes_of(work.dtype()) : 0;
  const std::int64_t held =
      std::min<std::int64_t>(rows, workers) * shape.tile_rows() * shape.cluster_rows * row_bytes;
  const auto time = [&](std::int64_t sweeps) {
    return ceil_div(rows * sweeps, workers) * (ceil_div(columns, sweeps) + kTilesToFillAList);
  };
  std::int64_t best =
      std::clamp<std::int64_t>(ceil_div(4 * held, gpu.l2_bytes), 1, std::min(columns, kMostForTheCache));
  for (std::int64_t sweeps = best + 1; sweeps <= std::min<std::int64_t>(columns, workers); ++sweeps) {
    if (time(sweeps) < time(best)) best = sweeps;
  }
  return best;
}

void share_out_k(tile::TileSchedule& schedule, const Config& config, int workers) {
  constexpr std::int64_t kMostStreamedParts = 4;
  constexpr int kMostParts = 4096;
  const std::int64_t steps = schedule.k_steps.value;
  std::int64_t shares = 0;
  if (*config.stream_k) {
    require(*config.split_k == 1, "stream_k and split_k exclude each other");
    schedule.split_tiles = schedule.tiles % workers;
    const std::int64_t parts = std::clamp<std::int64_t>(steps / kFewestStepsInAPart, 1, kMostStreamedParts);
    shares = std::min<std::int64_t>(workers, schedule.split_tiles * parts);
  } else if (*config.split_k > 1) {
    require(*config.split_k <= steps, "K has only {} steps to split", steps);
    require(*config.split_k <= kMostParts, "K splits into at most {} parts", kMostParts);
    schedule.split_tiles = schedule.tiles;
    shares = std::int64_t{schedule.tiles} * *config.split_k;
  }
  if (shares == 0) return;

  const std::int64_t total = schedule.split_tiles * steps;
  const std::int64_t common = std::gcd(total, shares);
  require(total <= kLargestCount / (shares / common), "it has too many steps to share out");
  schedule.shares = static_cast<int>(shares);
  schedule.share_numerator = tile::Divisor::of(total / common);
  schedule.share_denominator = tile::Divisor::of(shares / common);
}

/// Parts that are scaled up one by one can overflow where their sum would not.
void require_whole_scaled_segment(const Launch& launch, const Config& config) {
  const lower::Scale& scale = launch.work->first().scale;
  if (!scale.scalar && std::abs(scale.constant) <= 1) return;
  const std::int64_t first_part = *config.stream_k ? 1 : launch.grid.schedule.k_steps.value / *config.split_k;
  const bool splits_in_block = launch.shape.warps_k > 1 && launch.loop->uses_tensor_cores;
  require(launch.grid.segments[0].steps <= first_part && !splits_in_block,
          "it would split a K whose scale may be above 1");
}

/// With groups along the axis, as many as are expected.
std::int64_t tiles_along(const Work& work, tile::GroupAxis axis, std::int64_t extent, std::int64_t length) {
  if (axis != work.group_axis()) return ceil_div(extent, length);
  const double groups = work.filled_groups();
  return static_cast<std::int64_t>(
      std::ceil(std::max(groups, static_cast<double>(extent) / static_cast<double>(length) + groups / 2)));
}

void add_groups(Launch& launch, int swizzle, int resident) {
  const lower::Step& step = launch.work->step;
  const lower::Groups& groups = *groups_of(step);
  launch.lookup =
      add_lookup(launch.tables, lower::Lookup{.index = groups.ends, .extent = grouped_extent(step)},
                 Word::Kind::bad_end);
  tile::Shape& shape = launch.shape;
  if (shape.groups == tile::GroupAxis::k) return;
  tile::TileSchedule& schedule = launch.grid.schedule;
  const int across =
      shape.groups == tile::GroupAxis::rows ? schedule.tile_columns : schedule.tiles / schedule.tile_columns;
  // At most, every group and the rest have one tile more than is expected.
  require(schedule.tiles + (groups.count + 1) * across <= kLargestCount, "it has too many tiles");
  launch.grid.groups = {static_cast<int>(groups.count), across};
  const int height = std::clamp<int>(swizzle, 1, static_cast<int>(kLargestCount / across));
  schedule.group_height = tile::Divisor::of(height);
  schedule.tiles_per_group = tile::Divisor::of(std::int64_t{height} * across);
  // Only a block that persists reads each end just once.
  schedule.workers = std::min(resident, schedule.tiles + across);
  shape.persists = true;
}

void add_fix_up(Launch& launch, Memory& memory) {
  const tile::Shape& shape = launch.shape;
  const tile::TileSchedule& schedule = launch.grid.schedule;
  const std::int64_t warp_bytes = bytes_of(launch.work->accumulator) * shape.accumulators() * tile::kWarpSize;
  const std::int64_t counters = shape.fix_up_index(schedule.split_tiles, 0, 0);
  launch.counters_slot = add_address(launch.tables, memory.allocate(counters * 8));
  launch.partial_sums_slot =
      add_address(launch.tables, memory.allocate(shape.fix_up_index(schedule.slots(), 0, 0) * warp_bytes));
}

double steps_of_a_worker(const Launch& launch) {
  const tile::TileSchedule& schedule = launch.grid.schedule;
  return real(schedule.tiles) * launch.sweep_length * schedule.k_steps.value / schedule.workers;
}

/// With no multicast, such a kernel is fast only while its blocks ask for the same weights at the same time.
bool has_lone_group_tiles(const Launch& launch) {
  return launch.loop->uses_tma && launch.shape.groups != tile::GroupAxis::none &&
         launch.shape.cluster_size() == 1;
}

/// Meetings cost time where tiles differ in length. So of the grouped kernels, only those that gather gain.
bool gains_from_meetings(const Launch& launch) {
  constexpr double kFewestSteps = 8192;
  constexpr double kFewestGatheringSteps = 2048;
  const tile::Shape& shape = launch.shape;
  if (shape.groups == tile::GroupAxis::none)
    return !shape.gathers && steps_of_a_worker(launch) >= kFewestSteps;
  const bool shares_weights = shape.groups == tile::GroupAxis::rows &&
                              launch.work->typical(shape.groups, launch.grid.rows) > shape.tile_rows();
  return has_lone_group_tiles(launch) && shape.gathers && shares_weights &&
         steps_of_a_worker(launch) >= kFewestGatheringSteps;
}

/// For workers that share operands which the cache cannot hold, and run for long enough to drift apart.
void add_pace(Launch& launch, const Setting& setting) {
  const tile::Shape& shape = launch.shape;
  const tile::TileSchedule& schedule = launch.grid.schedule;
  if (!launch.loop->uses_tma || !shape.persists || shape.prefetches || launch.resident_blocks > 1 ||
      !gains_from_meetings(launch))
    return;
  double bytes = 0;
  for_each_access(*launch.work->step.product,
                  [&](const lower::Access& access, bool) { bytes += distinct_bytes(access); });
  const double steps = steps_of_a_worker(launch);
  if (steps > kLargestCount || bytes <= real(setting.gpu.l2_bytes) ||
      std::min(schedule.workers, static_cast<int>(schedule.tiles_per_batch.value)) == 1)
    return;
  launch.shape.paces = true;
  launch.grid.meetings = static_cast<int>(std::ceil(steps / tile::kStepsBetweenMeetings));
  launch.meetings_slot =
      add_address(launch.tables, setting.memory.allocate(std::int64_t{8} * launch.grid.meetings));
}

}  // namespace

std::int64_t steps_of(const Work& work, int tile_k) {
  std::int64_t steps = 0;
  for (const lower::Segment& segment : work.segments())
    steps += ceil_div(work.typical(tile::GroupAxis::k, segment.k), tile_k);
  return steps;
}

void add_schedule(Launch& launch, Config& config, const Setting& setting) {
  const Work& work = *launch.work;
  const lower::Step& step = work.step;
  const tile::Shape& shape = launch.shape;
  const std::int64_t batches = step.batches / work.classes;
  const std::int64_t rows =
      work.classes * tiles_along(work, tile::GroupAxis::rows, step.rows,
                                 std::int64_t{shape.map.rows.extent()} * shape.cluster_rows);
  std::int64_t columns = tiles_along(work, tile::GroupAxis::columns, step.columns,
                                     std::int64_t{shape.map.columns.extent()} * shape.cluster_columns);
  const std::int64_t steps = step.product ? steps_of(work, shape.tile_k) : 1;
  require(rows <= kLargestCount / columns / batches && steps <= kLargestCount, "it has too many tiles");
  launch.wide_indices =
      std::max({step.rows, step.columns, step.product ? work.k() : 1}) > kLargestNarrowIndex ||
      std::ranges::any_of(lookups_of(step),
                          [](const lower::Lookup* lookup) { return lookup->extent > kLargestNarrowIndex; });
  require(!launch.wide_indices || !launch.loop->uses_tma, "TMA counts rows and columns in 32 bits");

  const int resident = resident_workers(launch, setting);
  launch.shape.sweeps = wants_sweeps(launch, setting);
  if (shape.sweeps) {
    const std::int64_t sweeps = sweeps_in_a_row(launch, setting.gpu, batches * rows, columns, resident);
    launch.sweep_length = static_cast<int>(ceil_div(std::exchange(columns, sweeps), sweeps));
    if (!config.swizzle)
      config.swizzle = static_cast<int>(std::max<std::int64_t>(resident / sweeps, 1)) * shape.cluster_rows;
  }
  if (!config.swizzle)
    config.swizzle =
        launch.loop->choice ? default_raster_group(launch, setting.gpu, resident * shape.cluster_size()) : 1;
  const std::int64_t group = std::clamp<std::int64_t>(*config.swizzle / shape.cluster_rows, 1, rows);
  launch.grid = {.rows = step.rows, .columns = step.columns, .segments = {{work.parts}}};
  for (int index = 0, first_step = 0; index < std::ssize(launch.segments); ++index) {
    const std::int64_t k = work.typical(tile::GroupAxis::k, work.segments()[index].k);
    launch.grid.segments[index] = {k, first_step, static_cast<int>(ceil_div(k, shape.tile_k))};
    first_step += launch.grid.segments[index].steps;
  }
  tile::TileSchedule& schedule = launch.grid.schedule;
  schedule = {.tiles = static_cast<int>(batches * rows * columns),
              .tile_columns = static_cast<int>(columns),
              .full_groups = static_cast<int>(rows / group),
              .k_steps = tile::Divisor::of(steps),
              .tiles_per_batch = tile::Divisor::of(rows * columns),
              .tiles_per_group = tile::Divisor::of(group * columns),
              .group_height = tile::Divisor::of(group),
              .last_group_height = tile::Divisor::of(std::max<std::int64_t>(rows % group, 1)),
              .interleaved = tile::Divisor::of(work.classes)};
  launch.shape.interleaves = work.classes > 1;
  share_out_k(schedule, config, resident);
  if (work.step.product) require_whole_scaled_segment(launch, config);

  // Blocks without a pipeline that runs from tile to tile are better handed out by the hardware.
  const std::int64_t turns = schedule.turns();
  require(turns <= kLargestCount, "it has too many tiles");
  const bool persists = launch.loop->uses_tma || setting.max_sms > 0;
  // The fewest workers that need no further round keep in step, and so share more of what they load.
  const bool is_even = !*config.stream_k && launch.resident_blocks == 1;
  const std::int64_t workers =
      is_even ? ceil_div(turns, ceil_div(turns, resident)) : std::min<std::int64_t>(turns, resident);
  schedule.workers = static_cast<int>(persists ? workers : turns);
  launch.shape.persists = persists || *config.stream_k || shape.sweeps;
  if (shape.split == tile::Split::cluster) {
    const int parts = *config.split_k;
    require(parts <= setting.gpu.largest_cluster, "the context's SMs may lie too far apart for this cluster");
    require(setting.max_sms == 0 || turns <= resident,
            "a split inside a cluster needs more SMs than max_sms allows");
    schedule.workers = static_cast<int>(turns);
    launch.shape.persists = false;
  }

  if (shape.split == tile::Split::fix_up) add_fix_up(launch, setting.memory);
  if (shape.groups != tile::GroupAxis::none) add_groups(launch, *config.swizzle, resident);
  add_pace(launch, setting);
  // An early start saves a few microseconds, but can make these kernels up to 40% slower.
  constexpr double kManySteps = 256;
  launch.needs_idle_gpu = has_lone_group_tiles(launch) && steps_of_a_worker(launch) >= kManySteps;
}

}  // namespace fusemm::gpu
