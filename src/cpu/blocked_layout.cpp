#include "cpu/blocked_layout.hpp"

#include <algorithm>

#include "cpu/sum_order.hpp"

namespace fusemm::cpu {
namespace {

using simd::kChunk;
using simd::Vectorization;

/// A pitch of whole chunks that does not send all rows to the same cache sets.
std::int64_t spread_pitch(std::int64_t elements, std::int64_t bytes) {
  const std::int64_t unit = std::max(kChunk, kCacheLine / bytes);
  const std::int64_t pitch = round_up(elements, unit);
  return pitch % (16 * unit) == 0 ? pitch + unit : pitch;
}

/// Whether the L2 cache can take the next resident block while this one is in use.
bool has_room_for_next_block(const Roles& roles, const Machine& machine, const Schedule& schedule) {
  const std::int64_t line = schedule.block_k * roles.resident_bytes * std::ssize(roles.resident.panels);
  return schedule.resident_lines() <= machine.l2_bytes / 4 / line;
}

}  // namespace

BlockedLayout::BlockedLayout(const lower::Step& step, const Machine& machine, const Schedule& chosen,
                             MemoryPlan& scratch)
    : schedule(chosen),
      roles(step, schedule.swapped, *schedule.kernel),
      kernel(*schedule.kernel),
      transposer(*machine.simd.routines, kernel.accumulator_type, kernel.accumulator_type),
      panels(step.product->panels()),
      has_panels(roles.has_panels()),
      is_one_chain(schedule.order == SumOrder::fixed && kernel.accumulator_type != DType::i32),
      prefetches_streamed(outgrows_cache(step, machine, roles.streamed)),
      prefetches_resident(has_room_for_next_block(roles, machine, schedule) &&
                          outgrows_cache(step, machine, roles.resident)),
      fits_cache(!prefetches_streamed && !prefetches_resident &&
                 step.batches * step.rows * step.columns <= machine.l2_bytes / std::int64_t{sizeof(double)}),
      streamed_count(schedule.swapped ? step.columns : step.rows),
      resident_count(schedule.swapped ? step.rows : step.columns),
      accumulator_pitch(spread_pitch(schedule.resident_lines(), roles.accumulator_bytes)),
      streamed_pitch(spread_pitch(schedule.block_k, roles.streamed_bytes)),
      resident_pitch(spread_pitch(schedule.block_k, roles.resident_bytes)),
      group(line_group(roles, schedule)),
      subtile_lines(choose_subtile_lines(step, machine)),
      subtile_pitch(spread_pitch(subtile_lines, roles.accumulator_bytes)) {
  const simd::Routines& routines = *machine.simd.routines;
  for (int panel = 0; panel < std::ssize(roles.streamed.panels); ++panel)
    streamed.emplace_back(routines, roles.streamed, panel, kernel.streamed_type);
  for (int panel = 0; panel < std::ssize(roles.resident.panels); ++panel)
    resident.emplace_back(routines, roles.resident, panel, kernel.resident_type);
  reserve(step, scratch);
}

/// As many lines as fill a quarter of L1 with their accumulators.
std::int64_t BlockedLayout::choose_subtile_lines(const lower::Step& step, const Machine& machine) const {
  const std::int64_t all = round_up(schedule.streamed_lines(), kernel.lines);
  const bool needs_whole_rows = lower::reduces_in_program(step) || ordered_axes(step, schedule.order)[2];
  if (schedule.swapped && needs_whole_rows) return all;
  const std::int64_t fitting = machine.l1_bytes / 4 / (accumulator_pitch * roles.accumulator_bytes * panels);
  const std::int64_t unit = schedule.swapped ? 2 * kLineGroup : kernel.lines;
  return std::min(std::max(fitting / unit * unit, unit), all);
}

void BlockedLayout::reserve(const lower::Step& step, MemoryPlan& scratch) {
  const auto reserve_accumulators = [&](std::int64_t lines, std::int64_t pitch) {
    return scratch.reserve(lines * pitch * roles.accumulator_bytes);
  };
  const std::int64_t held_lines = schedule.resident_lines();
  const std::int64_t packed = schedule.packs_resident ? round_up(held_lines, kernel.width) : kernel.lanes;
  const bool accumulators_wait = schedule.block_k * schedule.splits < longest_segment(*step.product).k;
  for (int i = 0; i < std::ssize(resident); ++i)
    resident_at[i] = scratch.reserve(packed * resident_pitch * roles.resident_bytes);
  const bool packs_edges = kernel.vectorization == Vectorization::outer && kernel.k_step > 1;
  for (int i = 0; i < std::ssize(streamed) && (schedule.packs_streamed || packs_edges); ++i)
    streamed_at[i] = scratch.reserve(group * streamed_pitch * roles.streamed_bytes);
  for (int panel = 0; panel < panels; ++panel) {
    accumulators_at[panel] = reserve_accumulators(
        accumulators_wait ? schedule.streamed_lines() : subtile_lines, accumulator_pitch);
    if (schedule.swapped) transposed_at[panel] = reserve_accumulators(held_lines, subtile_pitch);
  }
}

}  // namespace fusemm::cpu
