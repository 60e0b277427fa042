// The CPU's cost model.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/dtype.hpp"
#include "cpu/roles.hpp"
#include "cpu/schedule.hpp"

namespace fusemm::cpu {
namespace {

// Costs are in cycles, unless their names say otherwise.
constexpr double kBytesPerCycle = 4;  // From beyond L2, for one core.
constexpr double kLatency = 8;        // Of a multiply-add.
constexpr double kLoadFromL2 = 3;
constexpr double kBroadcast = 1.5;
constexpr double kPerCall = 40;    // Of a micro-kernel.
constexpr double kPerPanel = 100;  // For each panel of streamed lines and K block.
constexpr double kPerLaneSum = 6;
constexpr double kPerSplit = 3000;
constexpr double kUnevenness = 0.2;  // The share of a tile by which threads finish apart.
// The most separate runs that the processor's prefetcher follows.
constexpr std::int64_t kFollowedRuns = 64;
// For each element:
constexpr double kDecode = 0.2;
constexpr double kDecodeAcross = 1.2;  // Through a buffer, a few runs at a time.
constexpr double kScan = 0.1;          // By a flush guard.
// For each four bytes:
constexpr double kCopy = 0.25;
constexpr double kTranspose = 0.4;
constexpr double kSwappedAccumulator = 2;
constexpr double kGather = 1.5;
constexpr double kInstruction = 0.4;

double real(std::int64_t count) { return static_cast<double>(count); }

/// The cycles of one tile, for one split of K.
class TileCost {
 public:
  TileCost(const lower::Step& step, const Machine& machine, const Schedule& schedule)
      : step_(step),
        machine_(machine),
        schedule_(schedule),
        roles_(step, schedule.swapped, *schedule.kernel),
        k_(real(ceil_div(longest_segment(*step.product).k, schedule.splits))),
        blocks_(std::ceil(k_ / real(schedule.block_k))),
        words_(real(roles_.accumulator_bytes) / 4) {}

  [[nodiscard]] double cycles(Extent tile) const {
    const std::int64_t streamed = schedule_.swapped ? tile.columns : tile.rows;
    const std::int64_t resident = schedule_.swapped ? tile.rows : tile.columns;
    const double panels = real(step_.product->panels());
    const std::int64_t ragged = streamed % roles_.kernel.lines;
    const double multiplying =
        real(streamed / roles_.kernel.lines) * panel_cycles(roles_.kernel.lines, resident) +
        (ragged == 0 ? 0 : panel_cycles(ragged, resident));
    // The micro-kernels overlap their own reads with arithmetic. Packing the resident block does not.
    double total = panels * multiplying * slowdown(streamed, resident);
    double overlapped =
        fetching(roles_.streamed, streamed, std::min(streamed, line_group(roles_, schedule_)));
    if (schedule_.packs_streamed) total += packing(roles_.streamed, streamed, roles_.streamed_bytes, true);
    if (!schedule_.packs_resident) overlapped += fetching(roles_.resident, resident, resident);
    total = std::max(total, overlapped) + 0.2 * std::min(total, overlapped);
    return total + finishing(tile) + (schedule_.keeps_resident ? 0 : preparing(resident));
  }

  [[nodiscard]] double preparing(std::int64_t resident) const {
    if (!schedule_.packs_resident) return 0;
    return packing(roles_.resident, resident, roles_.resident_bytes, is_dot()) +
           fetching(roles_.resident, resident, resident);
  }

 private:
  [[nodiscard]] bool is_dot() const { return roles_.kernel.vectorization == simd::Vectorization::dot; }

  static bool is_far(const lower::Operand& operand) {
    return std::abs(inner_stride(operand.map().column)) * bytes_of(operand.dtype()) > kNearBytes;
  }

  /// A few streamed lines against all the resident ones.
  [[nodiscard]] double panel_cycles(std::int64_t lines, std::int64_t resident) const {
    const MicroKernel& kernel = roles_.kernel;
    const bool is_outer = kernel.vectorization == simd::Vectorization::outer;
    const std::int64_t units = ceil_div(resident, kernel.lanes);
    const std::int64_t per_call = kernel.width / kernel.lanes;
    const double k_step = real(kernel.k_step);
    const double steps = is_outer ? std::ceil(k_ / k_step) : std::floor(k_ / k_step) + std::fmod(k_, k_step);
    const double per_accumulator = is_outer ? 1 : kPerLaneSum * real(kernel.lanes);
    // Several passes of `dot` read both sides from L2. The others broadcast from lines that may share a bank.
    const double per_load = !is_dot() ? kBroadcast : (units > per_call ? kLoadFromL2 : 1);
    const auto call = [&](std::int64_t width) {
      const std::int64_t rows = is_outer ? round_up(lines, kernel.lines_in_step) : kernel.lines;
      const double multiplying = real(rows / kernel.lines_in_step * width) * kernel.step_cycles;
      return steps * std::max({multiplying, real(lines + width) * per_load, kLatency}) +
             blocks_ * (kPerCall + per_accumulator * real(rows * width));
    };
    const double guarding = kernel.flush_guard.multiply != nullptr ? real(lines) * k_ * kScan : 0;
    return blocks_ * kPerPanel + guarding + real(units / per_call) * call(per_call) +
           (units % per_call == 0 ? 0 : call(units % per_call));
  }

  /// Operands that are read in place again and again crowd into a few cache sets, or straddle cache lines.
  [[nodiscard]] double slowdown(std::int64_t streamed, std::int64_t resident) const {
    double factor = 1;
    if (!schedule_.packs_streamed && is_far(roles_.streamed) && schedule_.block_k > simd::kChunk) factor *= 2;
    if (!schedule_.packs_resident && streamed > simd::kPanelLines && !roles_.has_panels()) {
      factor *= is_far(roles_.resident) || is_dot() ? 1.15 : 1.01;
    }
    const std::int64_t held = resident * std::ssize(roles_.resident.panels) * roles_.resident_bytes;
    return held > machine_.l2_bytes / schedule_.block_k ? 2 * factor : factor;
  }

  /// Packing the lines as elements of `bytes` each: along K with `to_lines`, and else into panels.
  [[nodiscard]] double packing(const lower::Operand& operand, std::int64_t lines, std::int64_t bytes,
                               bool to_lines) const {
    const bool is_interleaved = bytes < simd::kWordBytes && !to_lines;
    const bool in_order = to_lines ? runs_along_k(operand) : lies_side_by_side(operand) && !is_interleaved;
    const bool adjacent = runs_along_k(operand) || lies_side_by_side(operand);
    const double decoding = !operand.decoding ? 0 : (in_order ? kDecode : kDecodeAcross);
    const double each = (in_order ? kCopy : kTranspose) * real(bytes) / 4 + decoding;
    return real(std::ssize(operand.panels)) *
           (blocks_ * kPerPanel + real(lines) * k_ * (adjacent ? each : kGather * words_));
  }

  /// Reading the lines from beyond L2, `together` of them at a time.
  [[nodiscard]] double fetching(const lower::Operand& operand, std::int64_t lines,
                                std::int64_t together) const {
    if (!outgrows_cache(step_, machine_, operand)) return 0;
    const double bytes =
        operand.decoding ? bits_of(operand.decoding->type) / 8.0 : real(bytes_of(operand.dtype()));
    const bool adjacent = runs_along_k(operand) || lies_side_by_side(operand);
    // The processor fetches ahead only within runs of some length.
    const bool is_in_order =
        panel_width(operand.panels[0]) > 0 && operand.dtype() == roles_.kernel.accumulator_type;
    const std::int64_t run = runs_along_k(operand) ? schedule_.block_k : together;
    // Nor does it follow many at once, as when streamed lines are packed from a page for each k.
    const bool is_scattered = !adjacent || (&operand == &roles_.streamed && schedule_.packs_streamed &&
                                            is_far(operand) && schedule_.block_k > kFollowedRuns);
    const double waste =
        (is_scattered ? 2 : 1) * (is_in_order ? 1 : 1 + 256 / std::max(real(run) * bytes, 128.0));
    return real(std::ssize(operand.panels)) * bytes * k_ * real(lines) * waste / kBytesPerCycle;
  }

  /// Only what differs between schedules: narrow strips, and transposed or partial sums.
  [[nodiscard]] double finishing(Extent tile) const {
    const double accumulators = real(tile.rows) * real(tile.columns) * real(step_.product->panels()) * words_;
    const double strip = real(schedule_.swapped ? std::min<std::int64_t>(tile.columns, 96) : tile.columns);
    const double instructions = real(std::ssize(step_.program) + 4 * std::ssize(step_.reductions));
    double total = accumulators * instructions * kInstruction * simd::kChunk / strip;
    if (schedule_.swapped) total += accumulators * kSwappedAccumulator;
    if (schedule_.splits > 1) total += accumulators * real(schedule_.threads) + kPerSplit;
    return total;
  }

  const lower::Step& step_;
  const Machine& machine_;
  const Schedule& schedule_;
  Roles roles_;
  double k_;
  double blocks_;
  double words_;
};

}  // namespace

double least_cycles(const lower::Step& step, const Machine& machine) {
  const double outputs = real(step.rows) * real(step.columns);
  double cycles = kPerPanel + outputs * kInstruction * real(std::ssize(step.program) + 1);
  if (step.product) {
    const MicroKernel& kernel = *micro_kernels_for(step, machine, false, SumOrder::any).front();
    const double each = kernel.step_cycles / real(kernel.lines_in_step * kernel.lanes * kernel.k_step);
    const double k = real(step.product->k()) * real(step.product->panels());
    cycles += k * std::max(outputs * each, real(step.rows + step.columns) * kCopy);
  }
  return cycles * real(step.batches);
}

target::CallEstimate estimate_of(const lower::Pipeline& pipeline, const Machine& machine) {
  constexpr double kCyclesPerNs = 5;
  constexpr double kCallNs = 4000;
  const double pace = kCyclesPerNs * machine.threads;
  target::CallEstimate estimate{kCallNs, {kCallNs, kBytesPerCycle * pace, pace / kInstruction}};
  for (const lower::Step& step : pipeline.steps) estimate.ns += least_cycles(step, machine) / pace;
  return estimate;
}

double estimate(const lower::Step& step, const Machine& machine, const Schedule& schedule) {
  const TileCost cost(step, machine, schedule);
  const auto tiles_across = [&](std::int64_t rows) {
    const std::int64_t ragged = step.columns % schedule.tile_columns;
    return real(step.columns / schedule.tile_columns) * cost.cycles({rows, schedule.tile_columns}) +
           (ragged == 0 ? 0 : cost.cycles({rows, ragged}));
  };
  const std::int64_t ragged = step.rows % schedule.tile_rows;
  const double copies = real(step.batches) * real(schedule.splits);
  const double work = copies * (real(step.rows / schedule.tile_rows) * tiles_across(schedule.tile_rows) +
                                (ragged == 0 ? 0 : tiles_across(ragged)));
  // Threads that run out of tiles in the last round wait for the others.
  const double tiles = copies * real(ceil_div(step.rows, schedule.tile_rows)) *
                       real(ceil_div(step.columns, schedule.tile_columns));
  const double longest = cost.cycles({schedule.tile_rows, schedule.tile_columns});
  double cycles = std::max(longest, work / tiles * std::ceil(tiles / schedule.threads));
  if (schedule.threads > 1) cycles += kUnevenness * longest;
  if (schedule.keeps_resident) {
    const std::int64_t blocks =
        ceil_div(schedule.swapped ? step.rows : step.columns, schedule.resident_lines());
    cycles +=
        std::ceil(real(step.batches * blocks) / schedule.threads) * cost.preparing(schedule.resident_lines());
  }
  return cycles;
}

}  // namespace fusemm::cpu
