#include "cpu/schedule.hpp"

#include <algorithm>
#include <limits>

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

/// Below this many cycles, waking the other threads costs more than they give.
constexpr double kParallelCycles = 30'000;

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

int threads_for(const Step& step, const Machine& machine) {
  return least_cycles(step, machine) < kParallelCycles ? 1 : machine.threads;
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
  lines = round_up(ceil_div(lines, parts), schedule.swapped ? kLineGroup : simd::kPanelLines);
  schedule.shares[schedule.swapped ? 2 : 1] = ceil_div(schedule.swapped ? step.columns : step.rows, lines);
}

/// Fewer where each may keep a state for many outputs of a reduction.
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

/// Plans for batches somewhat larger than the mean group. Tiles span several, so that few groups are cut.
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

/// The micro-kernels that can read the operands as the schedule leaves them.
std::vector<Schedule::Loop> possible_loops(const Roles& roles, const Schedule& schedule) {
  const auto are_plain = [](std::span<const lower::Access> operands) {
    return std::all_of(operands.begin(), operands.end(), is_plain);
  };
  const bool streams_plain = schedule.packs_streamed || are_plain(roles.streamed);
  const bool streams_along_k = schedule.packs_streamed || runs_along_k(roles.streamed);
  const std::int64_t lines = schedule.resident_lines();
  const bool holds_panels = roles.has_panels() && lines % roles.kernels.panel_width == 0;
  const bool holds_plain = are_plain(roles.resident);

  std::vector<Schedule::Loop> loops;
  if (streams_plain &&
      (schedule.packs_resident || holds_panels || (holds_plain && lies_side_by_side(roles.resident)))) {
    loops.push_back(Schedule::Loop::outer);
  }
  // The others keep a sum in several lanes.
  if (schedule.order == SumOrder::fixed) return loops;
  if (streams_along_k && (streams_plain || roles.widening_dot() != nullptr) &&
      (schedule.packs_resident || (holds_plain && runs_along_k(roles.resident)))) {
    loops.push_back(Schedule::Loop::dot);
  }
  if (streams_along_k && streams_plain && schedule.packs_resident) loops.push_back(Schedule::Loop::grouped);
  return loops;
}

/// For a schedule that has no possible loop.
Rejection explain_packing(const Roles& roles, const Schedule& schedule) {
  const std::string_view streamed = schedule.swapped ? "pack_b" : "pack_a";
  const std::string_view resident = schedule.swapped ? "pack_a" : "pack_b";
  const std::string_view swap = schedule.swapped ? "yes" : "no";
  Schedule packing = schedule;
  packing.packs_resident = true;
  const bool is_streamed_at_fault = possible_loops(roles, packing).empty();
  if (schedule.order == SumOrder::fixed) {
    return {
        text("{}=no needs an f32 or f64 operand that the outer micro-kernel reads in place with "
             "swap_operands={}: batch_invariant allows no other",
             is_streamed_at_fault ? streamed : resident, swap)};
  }
  if (is_streamed_at_fault) {
    return {
        text("{}=no needs an f32 or f64 operand with one stride along each axis, or with swap_operands={} an "
             "f16 or bf16 one whose elements are adjacent along K",
             streamed, swap)};
  }
  if (roles.has_panels()) {
    return {text("{}=no needs tiles of whole panels of {}", resident, roles.kernels.panel_width)};
  }
  return {
      text("{}=no needs an f32 or f64 operand with one stride along each axis, and with swap_operands={} "
           "its elements adjacent along {}, or both operands' along K",
           resident, swap, schedule.swapped ? "M" : "N")};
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

std::variant<Schedule, Rejection> derive(const Step& step, const Machine& machine, const Config& config,
                                         SumOrder order) {
  const lower::Product& product = *step.product;
  const std::int64_t k = longest_segment(product).k;
  const std::array<int, 3>& tile = *config.tile;
  const bool swapped = *config.swap_operands;
  Schedule schedule{.order = order,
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
  if (accumulator_type(product) == DType::i32 && schedule.block_k > kExactK) {
    return Rejection{text("the tile's k is {}, but int8 sums are exact only up to {}", tile[2], kExactK)};
  }
  if (lower::reduces_in_program(step) && schedule.tile_columns < step.columns) {
    return Rejection{text("the tile's n is {}, but a row of {} is reduced in place", tile[1], step.columns)};
  }
  if (const auto rejection = find_reordering(step, schedule)) return *rejection;

  schedule.keeps_resident = schedule.block_k == k;
  schedule = with_tasks(step, machine, schedule);
  const Roles roles(step, machine, swapped);
  const std::vector<Schedule::Loop> loops = possible_loops(roles, schedule);
  if (loops.empty()) return explain_packing(roles, schedule);
  const auto cycles_of = [&](Schedule::Loop loop) {
    schedule.loop = loop;
    return estimate(step, machine, schedule);
  };
  schedule.loop = *std::min_element(loops.begin(), loops.end(), [&](Schedule::Loop a, Schedule::Loop b) {
    return cycles_of(a) < cycles_of(b);
  });
  return schedule;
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
    } else if (const double cycles = estimate(step, machine, std::get<Schedule>(derived)); cycles < least) {
      least = cycles;
      choice.schedule = std::get<Schedule>(derived);
    }
  }
  if (choice.schedule.loop == Schedule::Loop::none) {
    throw Unsupported(
        text("config {} cannot run on the CPU: {}", to_string(pinned), join(choice.rejections, "; ")));
  }
  return choice;
}

}  // namespace fusemm::cpu
