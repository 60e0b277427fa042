#include "cpu/schedule.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/text.hpp"
#include "cpu/blocking.hpp"
#include "cpu/operand.hpp"
#include "cpu/roles.hpp"
#include "cpu/sum_order.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

using lower::Step;

std::vector<bool> flag_choices(std::optional<bool> pinned) {
  return pinned ? std::vector{*pinned} : std::vector{false, true};
}

/// K is split only when there are too few outputs to go round.
std::vector<int> split_choices(const Step& step, int threads, std::optional<int> pinned, SumOrder order) {
  if (pinned || order == SumOrder::fixed) return {pinned.value_or(1)};
  const double outputs = static_cast<double>(step.batches) * static_cast<double>(step.rows * step.columns);
  const std::int64_t most = std::min<std::int64_t>(threads, longest_segment(*step.product).k / 128);
  if (most < 2 || outputs > 16384.0 * threads) return {1};
  std::vector<int> choices = {1, static_cast<int>(most)};
  if (most >= 8) choices.push_back(static_cast<int>(most / 4));
  // More splits than threads let one that is ahead take over from another.
  if (longest_segment(*step.product).k >= 8192 * most) choices.push_back(static_cast<int>(8 * most));
  return choices;
}

/// For little work, waking the other threads costs more than they give. Work that only streams memory takes
/// longer than its least cycles, and so gains sooner.
int threads_for(const Step& step, const Machine& machine) {
  const bool reuses_operands = step.product && std::min(step.rows, step.columns) > simd::kChunk;
  return least_cycles(step, machine) < (reuses_operands ? 50'000 : 30'000) ? 1 : machine.threads;
}

/// Where tiles are few, cuts their streamed lines, so that a thread that is ahead can take over from another.
void cut_tiles(const Step& step, Schedule& schedule) {
  if (schedule.swapped && lower::reduces_in_program(step)) return;
  if (ordered_axes(step, schedule.order)[schedule.swapped ? 2 : 1]) return;
  // Unless the resident block is kept, each part packs it again.
  const std::int64_t for_each_thread = !schedule.keeps_resident ? 4 : (step.reductions.empty() ? 24 : 12);
  const std::int64_t shortest = schedule.keeps_resident ? kLineGroup : 12 * kLineGroup;
  std::int64_t& lines = schedule.swapped ? schedule.tile_columns : schedule.tile_rows;
  const std::int64_t parts =
      std::min(for_each_thread * schedule.threads / schedule.tasks(), ceil_div(lines, shortest));
  if (parts < 2) return;
  const std::int64_t panel = schedule.kernel->lines;
  lines = round_up(ceil_div(lines, parts), schedule.swapped ? std::lcm(panel, simd::kChunk) : panel);
  schedule.shares[schedule.swapped ? 2 : 1] = ceil_div(schedule.swapped ? step.columns : step.rows, lines);
}

/// Fewer if the step has reductions with many outputs, since each task keeps a state for every one.
std::int64_t tasks_for_each_thread(const Step& step) {
  constexpr std::int64_t kStatesForEachThread = 1 << 15;
  std::int64_t tasks = 64;
  for (const lower::Reduction& reduction : step.reductions) {
    const std::int64_t outputs = (reduction.over_rows ? 1 : step.rows) *
                                 (reduction.over_columns ? 1 : step.columns) *
                                 (reduction.top ? reduction.top->count : 1);
    tasks = std::min(tasks, std::clamp<std::int64_t>(kStatesForEachThread / outputs, 4, 16));
  }
  return tasks;
}

/// Enough tasks to even out the threads, but a bounded number, since each may keep partial results.
Schedule with_tasks(const Step& step, const Machine& machine, Schedule schedule) {
  schedule.threads = threads_for(step, machine);
  std::int64_t wanted = ceil_div(schedule.threads, schedule.splits);
  if (schedule.threads > 1 && schedule.splits == 1) wanted *= tasks_for_each_thread(step);
  const std::array<std::int64_t, 3> counts = {step.batches, ceil_div(step.rows, schedule.tile_rows),
                                              ceil_div(step.columns, schedule.tile_columns)};
  const std::array<bool, 3> ordered = ordered_axes(step, schedule.order);
  for (int axis = 0; axis < 3; ++axis) {
    schedule.shares[axis] =
        ordered[axis] ? ordered_shares(axis, counts[axis]) : std::min(counts[axis], wanted);
    wanted = ceil_div(wanted, schedule.shares[axis]);
  }
  if (schedule.config.tile && schedule.threads > 1 && schedule.splits == 1) cut_tiles(step, schedule);
  if (schedule.tasks() * schedule.splits == 1) schedule.threads = 1;
  return schedule;
}

Schedule without_blocking(const Step& step, const Machine& machine, SumOrder order) {
  Schedule schedule{.order = order};
  if (step.product) {
    schedule.loop = Schedule::Loop::naive;
    schedule.tile_columns = lower::reduces_in_program(step) ? step.columns : 1;
  } else {
    constexpr std::int64_t kTileElements = 1 << 15;
    const std::int64_t widest = step.reductions.empty() ? kTileElements / 4 : 1024;
    schedule.tile_columns = lower::reduces_in_program(step) ? step.columns : std::min(step.columns, widest);
    schedule.tile_rows =
        std::min(step.rows, ceil_div(kTileElements, round_up(schedule.tile_columns, simd::kChunk)));
  }
  const std::array<bool, 3> ordered = ordered_axes(step, order);
  if (ordered[1]) {
    schedule.tile_rows = std::min(step.rows, kSpan);
    schedule.tile_columns = std::min(schedule.tile_columns, kSpan);
  }
  if (ordered[2]) schedule.tile_columns = std::min(step.columns, kSpan);
  return with_tasks(step, machine, schedule);
}

/// Plans as if each group of rows were a batch, of about twice the mean size. A tile then spans several
/// groups, so that few are cut.
ScheduleChoice choose_for_groups(const Step& step, const Machine& machine, const Config& pinned,
                                 SumOrder order) {
  constexpr std::int64_t kGroupsInATile = 4;
  Step typical = step;
  typical.rows = std::min(step.rows, 2 * ceil_div(step.rows, groups_of(step)->count) + 2);
  typical.batches = ceil_div(step.rows, typical.rows);
  typical.product->groups->axis = lower::Groups::Axis::k;
  ScheduleChoice choice = choose(typical, machine, pinned, order, false);
  Schedule& schedule = choice.schedule;
  schedule.group_rows = schedule.tile_rows;
  schedule.tile_rows = std::min(step.rows, kGroupsInATile * schedule.tile_rows);
  schedule = with_tasks(step, machine, schedule);
  return choice;
}

bool can_stream(const Roles& roles, const Schedule& schedule) {
  return schedule.packs_streamed || roles.streams_in_place();
}

/// Why no micro-kernel can read the operands that the schedule leaves unpacked.
Rejection explain_packing(const Step& step, const Schedule& schedule,
                          std::span<const MicroKernel* const> kernels) {
  const bool swapped = schedule.swapped;
  const bool is_streamed_at_fault = std::ranges::none_of(kernels, [&](const MicroKernel* kernel) {
    return can_stream(Roles(step, swapped, *kernel), schedule);
  });
  const std::string_view flag = is_streamed_at_fault == swapped ? "pack_b" : "pack_a";
  const std::string_view swap = swapped ? "yes" : "no";
  if (schedule.order == SumOrder::fixed && kernels.size() == 1) {
    return {
        text("{}=no needs an f32 or f64 operand that the outer micro-kernel reads in place with "
             "swap_operands={}: batch_invariant allows no other",
             flag, swap)};
  }
  if (is_streamed_at_fault) {
    return {
        text("{}=no needs an f32 or f64 operand with one stride along each axis, or with swap_operands={} an "
             "f16, bf16 or int8 one whose elements are adjacent along K",
             flag, swap)};
  }
  if (Roles(step, swapped, *kernels[0]).has_panels())
    return {text("{}=no needs tiles of whole panels of {}", flag, kernels[0]->width)};
  return {
      text("{}=no needs an f32 or f64 operand with one stride along each axis, and with swap_operands={} "
           "its elements adjacent along {}, or both operands' along K",
           flag, swap, swapped ? "M" : "N")};
}

}  // namespace

const Step* largest_product(const lower::Pipeline& pipeline) {
  const Step* largest = nullptr;
  double most = 0;
  for (const Step& step : pipeline.steps) {
    if (!step.product) continue;
    const double size =
        static_cast<double>(step.batches * step.rows * step.columns) * static_cast<double>(step.product->k());
    if (size > most) largest = &step;
    most = std::max(most, size);
  }
  return largest;
}

std::vector<Config> list_candidates(const Step& step, const Machine& machine, const Config& pinned,
                                    SumOrder order) {
  const int threads = threads_for(step, machine);
  std::vector<Config> candidates;
  Config config{.mainloop = Mainloop::simd};
  const auto add_tiles = [&] {
    const bool swapped = *config.swap_operands;
    const Blocking blocking(step, machine, swapped, swapped ? *config.pack_a : *config.pack_b, order);
    for (const int splits : split_choices(step, threads, pinned.split_k, order)) {
      config.split_k = splits;
      const auto tiles = pinned.tile ? std::vector{*pinned.tile}
                                     : blocking.tiles(ceil_div(longest_segment(*step.product).k, splits),
                                                      static_cast<int>(ceil_div(threads, splits)));
      for (const std::array<int, 3>& tile : tiles) {
        config.tile = tile;
        candidates.push_back(config);
      }
    }
  };
  // Transposed codes decode 128 lines at a time, and a streamed operand is packed a few at a time.
  const lower::Segment& first = step.product->segments.front();
  std::optional<bool> swaps = pinned.swap_operands;
  const bool is_free = !swaps && !pinned.pack_a && !pinned.pack_b && order != SumOrder::fixed;
  if (is_free && has_transposed_codes(first.left) != has_transposed_codes(first.right))
    swaps = has_transposed_codes(first.left);
  for (const bool swapped : flag_choices(swaps)) {
    for (const bool pack_a : flag_choices(pinned.pack_a)) {
      for (const bool pack_b : flag_choices(pinned.pack_b)) {
        config.swap_operands = swapped;
        config.pack_a = pack_a;
        config.pack_b = pack_b;
        add_tiles();
      }
    }
  }
  return candidates;
}

std::variant<EstimatedSchedule, Rejection> derive(const Step& step, const Machine& machine,
                                                  const Config& config, SumOrder order) {
  const std::int64_t k = longest_segment(*step.product).k;
  const std::array<int, 3>& tile = *config.tile;
  const bool swapped = *config.swap_operands;
  Schedule schedule{.loop = Schedule::Loop::blocked,
                    .order = order,
                    .config = config,
                    .tile_rows = std::min<std::int64_t>(tile[0], step.rows),
                    .tile_columns = std::min<std::int64_t>(tile[1], step.columns),
                    .block_k = std::min<std::int64_t>(tile[2], ceil_div(k, *config.split_k)),
                    .splits = *config.split_k,
                    .swapped = swapped,
                    .packs_streamed = swapped ? *config.pack_b : *config.pack_a,
                    .packs_resident = swapped ? *config.pack_a : *config.pack_b};
  if (schedule.splits > k) {
    return Rejection{text("split_k={} is more than K, which is {}", schedule.splits, k)};
  }
  if (lower::reduces_in_program(step) && schedule.tile_columns < step.columns) {
    return Rejection{text("the tile's n is {}, but a row of {} is reduced in place", tile[1], step.columns)};
  }
  if (const auto rejection = find_reordering(step, schedule)) return *rejection;

  schedule.keeps_resident = schedule.block_k == k;
  const std::vector<const MicroKernel*> kernels = micro_kernels_for(step, machine, swapped, order);
  std::optional<EstimatedSchedule> best;
  for (const MicroKernel* kernel : kernels) {
    const Roles roles(step, swapped, *kernel);
    if (!can_stream(roles, schedule) ||
        !(schedule.packs_resident || roles.holds_in_place(schedule.resident_lines())))
      continue;
    schedule.kernel = kernel;
    const Schedule shared = with_tasks(step, machine, schedule);
    const double cycles = estimate(step, machine, shared);
    if (!best || cycles < best->cycles) best = {shared, cycles};
  }
  if (!best) return explain_packing(step, schedule, kernels);
  return *best;
}

ScheduleChoice choose(const Step& step, const Machine& machine, const Config& pinned, SumOrder order,
                      bool naive) {
  if (!step.product || naive) return {.schedule = without_blocking(step, machine, order)};
  if (const lower::Groups* groups = groups_of(step);
      groups != nullptr && groups->axis == lower::Groups::Axis::rows)
    return choose_for_groups(step, machine, pinned, order);
  if (const auto coded = coded_schedule(step, machine, pinned, order))
    return {with_tasks(step, machine, *coded)};
  ScheduleChoice choice;
  double least = std::numeric_limits<double>::infinity();
  for (const Config& candidate : list_candidates(step, machine, pinned, order)) {
    const auto derived = derive(step, machine, candidate, order);
    if (const auto* rejection = std::get_if<Rejection>(&derived)) {
      auto& known = choice.rejections;
      if (std::find(known.begin(), known.end(), rejection->reason) == known.end())
        known.push_back(rejection->reason);
    } else if (const auto& [schedule, cycles] = std::get<EstimatedSchedule>(derived); cycles < least) {
      least = cycles;
      choice.schedule = schedule;
    }
  }
  if (choice.schedule.loop == Schedule::Loop::none) {
    throw Unsupported(
        text("config {} cannot run on the CPU: {}", to_string(pinned), join(choice.rejections, "; ")));
  }
  return choice;
}

}  // namespace fusemm::cpu
