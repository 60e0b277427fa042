// The loops around the micro-kernels. For each K block, the tile's resident lines are packed, and its
// streamed lines go past them a panel at a time. In the last K block, the sink reads accumulators from L1.
#include <array>
#include <new>
#include <vector>

#include "cpu/operand.hpp"
#include "cpu/product.hpp"
#include "cpu/roles.hpp"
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

class BlockedProduct final : public TileProduct {
 public:
  BlockedProduct(const lower::Step& step, const Machine& machine, const Schedule& schedule,
                 MemoryPlan& scratch);

  void forget(std::byte* scratch) const override { new (scratch + held_at_) Held(); }
  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch, Sink& sink) const override;

 private:
  class Run;

  /// Lines as the micro-kernel takes them.
  struct Factor {
    simd::Lines body;
    /// The ragged end of resident lines that are read in place is packed, so that no vector reads past them.
    simd::Lines end;
    int least_exponent = 0;  ///< If the micro-kernel has a flush guard.
  };

  /// The resident block that a thread has ready. Its next tile may need the same one.
  struct Held {
    Block block;
    std::array<Factor, 2> lines;
  };

  [[nodiscard]] std::int64_t choose_subtile_lines(const lower::Step& step, const Machine& machine) const;
  void reserve(const lower::Step& step, MemoryPlan& scratch);

  Schedule schedule_;
  Roles roles_;
  const MicroKernel& kernel_;
  std::vector<PanelReader> streamed_;
  std::vector<PanelReader> resident_;
  Mover transposer_;
  int panels_;
  bool has_panels_;
  bool is_one_chain_;
  bool prefetches_streamed_;
  bool prefetches_resident_;
  bool fits_cache_;              ///< Results too, so nothing is prefetched.
  std::int64_t streamed_count_;  ///< In the whole step.
  std::int64_t resident_count_;
  std::int64_t accumulator_pitch_;
  std::int64_t streamed_pitch_;  ///< Of packed lines that run along K.
  std::int64_t resident_pitch_;
  std::int64_t group_;          ///< Streamed lines that are packed, and prefetched, together.
  std::int64_t subtile_lines_;  ///< Streamed lines that go to the sink together.
  std::int64_t subtile_pitch_;  ///< Of a subtile's transposed accumulators.

  // Offsets into scratch memory; those in arrays are for each panel.
  std::array<std::int64_t, 2> resident_at_{};
  std::array<std::int64_t, 2> streamed_at_{};
  std::array<std::int64_t, 2> accumulators_at_{};
  std::array<std::int64_t, 2> transposed_at_{};
  std::int64_t queue_at_ = 0;
  std::int64_t held_at_ = 0;
};

/// One thread's way through one tile.
class BlockedProduct::Run {
 public:
  Run(const BlockedProduct& product, const Call& call, const Block& tile, Range k_range, std::byte* scratch,
      Sink& sink)
      : product_(product),
        schedule_(product.schedule_),
        kernel_(product.kernel_),
        call_(call),
        scratch_(scratch),
        sink_(sink),
        queue_(scratch + product.queue_at_),
        batch_(tile.batch),
        streamed_(schedule_.swapped ? tile.columns : tile.rows),
        resident_(schedule_.swapped ? tile.rows : tile.columns),
        k_range_(k_range),
        calls_(product.panels_ * ceil_div(resident_.count, kernel_.width)),
        held_(*std::launder(reinterpret_cast<Held*>(scratch + product.held_at_))) {
    const bool is_whole =
        kernel_.vectorization != Vectorization::outer || resident_.count % kernel_.lanes == 0;
    if (!schedule_.swapped && is_whole) destination_ = sink.destination(tile);
  }

  void all_blocks() {
    for (std::int64_t done = 0; done < k_range_.count; done += schedule_.block_k) {
      block_ = k_range_.part(done, schedule_.block_k);
      padded_k_ = kernel_.vectorization == Vectorization::outer ? round_up(block_.count, kernel_.k_step)
                                                                : block_.count;
      hold_resident();
      for (int i = 0; i < std::ssize(product_.streamed_) && !schedule_.packs_streamed; ++i)
        in_place_[i] = product_.streamed_[i].view(call_, {batch_, streamed_, block_});
      for (std::int64_t subtile = 0; subtile < streamed_.count; subtile += product_.subtile_lines_) {
        multiply_subtile(subtile, std::min(subtile + product_.subtile_lines_, streamed_.count));
      }
    }
  }

 private:
  [[nodiscard]] bool is_last_block() const { return block_.end() == k_range_.end(); }

  void hold_resident() {
    const Block wanted = {batch_, resident_, block_};
    if (held_.block == wanted) return;
    held_.block = wanted;
    for (int i = 0; i < std::ssize(product_.resident_); ++i) held_.lines[i] = find_resident(i);
  }

  [[nodiscard]] Factor find_resident(int index) const {
    const PanelReader& operand = product_.resident_[index];
    const Block block = {batch_, resident_, block_};
    std::byte* const packed = scratch_ + product_.resident_at_[index];
    if (schedule_.packs_resident) return pack_resident(operand, block, packed);
    Factor lines = {operand.view(call_, block)};
    if (kernel_.vectorization == Vectorization::dot) return lines;
    if (!product_.has_panels_) lines.body.pitch = kernel_.width;
    lines.body.count -= resident_.count % kernel_.lanes;
    if (lines.body.count < resident_.count) {
      const Block end = {batch_, resident_.part(lines.body.count, kernel_.lanes), block_};
      lines.end = operand.pack_panels(call_, end, padded_k_, packed, kernel_.lanes);
    }
    return lines;
  }

  [[nodiscard]] Factor pack_resident(const PanelReader& operand, const Block& block, std::byte* to) const {
    if (kernel_.vectorization == Vectorization::dot)
      return {operand.pack_lines(call_, block, padded_k_, to, product_.resident_pitch_)};
    // A panel with gaps would use only some of the cache's sets.
    const std::int64_t width = std::min(kernel_.width, round_up(resident_.count, kernel_.lanes));
    if (kernel_.vectorization == Vectorization::grouped)
      return {operand.pack_groups(call_, block, to, width)};
    const simd::Lines panels = operand.pack_panels(call_, block, padded_k_, to, width);
    const std::int64_t elements = round_up(resident_.count, width) * padded_k_;
    if (kernel_.recode_panels != nullptr)
      kernel_.recode_panels(to, elements * product_.roles_.resident_bytes);
    return guarded(panels, {1, elements});
  }

  /// The panel that starts at `line`, counted from the start of the tile.
  [[nodiscard]] Factor find_streamed(int index, std::int64_t line) const {
    const PanelReader& operand = product_.streamed_[index];
    const Range panel = streamed_.part(line, kernel_.lines);
    // The micro-kernel would read past a ragged edge.
    const bool is_whole = padded_k_ == block_.count && (panel.count & (kernel_.lines_in_step - 1)) == 0;
    const auto panel_of = [&](const simd::Lines& lines, std::int64_t first) {
      const std::int64_t skipped = first * lines.pitch * product_.roles_.streamed_bytes;
      return guarded(
          {static_cast<const std::byte*>(lines.data) + skipped, panel.count, lines.pitch, lines.step},
          {panel.count, padded_k_});
    };
    if (!schedule_.packs_streamed && is_whole) return panel_of(in_place_[index], line);
    const std::int64_t pitch = product_.streamed_pitch_;
    const std::int64_t within = line - quotient(line, product_.group_) * product_.group_;
    std::byte* const packed = scratch_ + product_.streamed_at_[index];
    if (within == 0)
      operand.pack_lines(call_, {batch_, streamed_.part(line, product_.group_), block_}, padded_k_, packed,
                         pitch);
    return panel_of({packed, 0, pitch, 1}, within);
  }

  [[nodiscard]] Factor guarded(const simd::Lines& lines, Extent extent) const {
    const auto scan = kernel_.flush_guard.least_exponent;
    return {.body = lines, .least_exponent = scan != nullptr ? scan(lines.data, lines.pitch, extent) : 0};
  }

  /// With a single K block nothing waits, so every subtile uses the same memory.
  [[nodiscard]] Target accumulators_of(int panel, std::int64_t subtile, std::int64_t line) const {
    if (destination_.data != nullptr) return destination_.from(line, 0, product_.roles_.accumulator_bytes);
    const Target accumulators = {scratch_ + product_.accumulators_at_[panel], product_.accumulator_pitch_};
    return accumulators.from(block_ == k_range_ ? line - subtile : line, 0,
                             product_.roles_.accumulator_bytes);
  }

  [[nodiscard]] Block outputs_of(Range lines) const {
    return schedule_.swapped ? Block{batch_, resident_, lines} : Block{batch_, lines, resident_};
  }

  void multiply_subtile(std::int64_t subtile, std::int64_t end) {
    for (std::int64_t line = subtile; line < end; line += kernel_.lines) {
      simd::Prefetches prefetches = plan_prefetches(subtile, line);
      Factor streamed;
      for (int panel = 0; panel < product_.panels_; ++panel) {
        if (panel < std::ssize(product_.streamed_)) streamed = find_streamed(panel, line);
        multiply(streamed, held_.lines[schedule_.swapped ? 0 : panel], accumulators_of(panel, subtile, line),
                 prefetches);
      }
    }
    if (is_last_block() && destination_.data == nullptr) deliver(subtile, end - subtile);
  }

  void multiply(const Factor& streamed, const Factor& resident, Target accumulators,
                simd::Prefetches& prefetches) const {
    const simd::FlushGuard& guard = kernel_.flush_guard;
    const bool may_flush =
        guard.multiply != nullptr && (std::min(streamed.least_exponent, resident.least_exponent) == 0 ||
                                      streamed.least_exponent + resident.least_exponent < guard.safe_sum);
    const simd::Multiply routine = may_flush ? guard.multiply : kernel_.multiply;
    simd::Multiplication job = {streamed.body,         resident.body,      padded_k_,
                                accumulators.data,     accumulators.pitch, block_.first != k_range_.first,
                                product_.is_one_chain_};
    run_kernel(routine, job, prefetches);
    if (resident.end.count == 0) return;
    job.resident = resident.end;
    job.accumulators = accumulators.data + resident.body.count * product_.roles_.accumulator_bytes;
    run_kernel(routine, job, prefetches);
  }

  /// In the fixed order, a span at a time.
  void run_kernel(simd::Multiply routine, const simd::Multiplication& job,
                  simd::Prefetches& prefetches) const {
    if (!job.is_one_chain) return routine(job, prefetches);
    const auto skip_span = [&](simd::Lines& lines) {
      lines.data =
          static_cast<const std::byte*>(lines.data) + kSpan * lines.step * product_.roles_.accumulator_bytes;
    };
    simd::Multiplication span = job;
    for (std::int64_t left = job.k;; left -= kSpan) {
      span.k = std::min(left, kSpan);
      routine(span, prefetches);
      if (left <= kSpan) return;
      skip_span(span.streamed);
      skip_span(span.resident);
      span.accumulate = true;
    }
  }

  /// What will be needed after the panel at `line`, most urgent first.
  simd::Prefetches plan_prefetches(std::int64_t subtile, std::int64_t line) {
    if (product_.fits_cache_) return {};
    // With a single pass along K, the processor's own prefetching does better.
    if (kernel_.vectorization == Vectorization::dot && calls_ == product_.panels_ &&
        !schedule_.packs_streamed)
      return {};
    queue_.clear();
    if (product_.prefetches_streamed_) prefetch_streamed(line);
    if (product_.prefetches_resident_) prefetch_resident(line);

    if (is_last_block() || destination_.data != nullptr) prefetch_outputs(subtile, line);
    return queue_.spread_over(calls_ * block_.count);
  }

  [[nodiscard]] Range first_block() const { return k_range_.part(0, schedule_.block_k); }
  [[nodiscard]] Range next_block() const {
    return k_range_.part(block_.end() - k_range_.first, schedule_.block_k);
  }

  /// Each panel of a group takes a share of the next group.
  void prefetch_streamed(std::int64_t line) {
    const std::int64_t group = product_.group_;
    const std::int64_t first = quotient(line, group) * group;
    Block next = {batch_, streamed_.part(first + group, group), block_};
    if (next.rows.count <= 0 && !is_last_block()) next = {batch_, streamed_.part(0, group), next_block()};
    if (next.rows.count <= 0) {
      // The tile that follows is most likely this thread's too.
      next = {batch_, Range{0, product_.streamed_count_}.part(streamed_.end(), group), first_block()};
    }
    const std::int64_t panels = ceil_div(streamed_.part(first, group).count, kernel_.lines);
    next.columns = next.columns.share(panels, (line - first) / kernel_.lines);
    for (const PanelReader& operand : product_.streamed_) operand.prefetch(call_, next, queue_);
  }

  /// Each panel that uses a resident block takes a share of the next one.
  void prefetch_resident(std::int64_t line) {
    Block next = {batch_, resident_, next_block()};
    if (is_last_block()) {
      next = {batch_, Range{0, product_.resident_count_}.part(resident_.end(), resident_.count),
              first_block()};
    }
    const Range users = schedule_.keeps_resident ? Range{0, product_.streamed_count_} : streamed_;
    Range& cut = runs_along_k(product_.roles_.resident) ? next.rows : next.columns;
    cut = cut.share(ceil_div(users.count, kernel_.lines),
                    (streamed_.first + line - users.first) / kernel_.lines);
    for (const PanelReader& operand : product_.resident_) operand.prefetch(call_, next, queue_);
  }

  void prefetch_outputs(std::int64_t subtile, std::int64_t line) {
    if (!schedule_.swapped) {
      const Range next =
          Range{0, product_.streamed_count_}.part(streamed_.first + line + kernel_.lines, kernel_.lines);
      return sink_.expect(outputs_of(next), queue_);
    }
    // Of a transposed subtile, each panel takes some whole rows.
    const Range lines = streamed_.part(subtile, product_.subtile_lines_);
    const Range rows =
        resident_.share(ceil_div(lines.count, kernel_.lines), (line - subtile) / kernel_.lines);
    sink_.expect({batch_, rows, lines}, queue_);
  }

  void deliver(std::int64_t subtile, std::int64_t lines) const {
    const Block outputs = outputs_of(streamed_.part(subtile, lines));
    AccumulatorView accumulators{.pitch = schedule_.swapped ? product_.subtile_pitch_
                                                            : product_.accumulator_pitch_};
    for (int panel = 0; panel < product_.panels_; ++panel) {
      accumulators.panels[panel] = accumulators_of(panel, subtile, subtile).data;
      if (!schedule_.swapped) continue;
      const Source source = {accumulators.panels[panel], 1, product_.accumulator_pitch_};
      if (const Target destination = sink_.destination(outputs); destination.data != nullptr) {
        return product_.transposer_.move(source, destination, outputs.extent());
      }
      std::byte* const transposed = scratch_ + product_.transposed_at_[panel];
      product_.transposer_.move(source, {transposed, accumulators.pitch}, outputs.extent());
      accumulators.panels[panel] = transposed;
    }
    sink_.take(outputs, accumulators);
  }

  const BlockedProduct& product_;
  const Schedule& schedule_;
  const MicroKernel& kernel_;
  const Call& call_;
  std::byte* scratch_;
  Sink& sink_;
  PrefetchQueue queue_;
  std::int64_t batch_;
  Range streamed_;
  Range resident_;
  Range k_range_;
  Range block_;                ///< Of K.
  std::int64_t padded_k_ = 0;  ///< Its length to the micro-kernel.
  std::int64_t calls_;         ///< Of the micro-kernel, for each streamed panel.
  Held& held_;
  std::array<simd::Lines, 2> in_place_;  ///< The streamed lines in this block of K, unless they are packed.
  Target destination_;                   ///< Of the tile, if the micro-kernels can write there themselves.
};

BlockedProduct::BlockedProduct(const lower::Step& step, const Machine& machine, const Schedule& schedule,
                               MemoryPlan& scratch)
    : schedule_(schedule),
      roles_(step, schedule.swapped, *schedule.kernel),
      kernel_(*schedule.kernel),
      transposer_(*machine.simd.routines, kernel_.accumulator_type, kernel_.accumulator_type),
      panels_(step.product->panels()),
      has_panels_(roles_.has_panels()),
      is_one_chain_(schedule.order == SumOrder::fixed && kernel_.accumulator_type != DType::i32),
      prefetches_streamed_(outgrows_cache(step, machine, roles_.streamed)),
      prefetches_resident_(has_room_for_next_block(roles_, machine, schedule) &&
                           outgrows_cache(step, machine, roles_.resident)),
      fits_cache_(!prefetches_streamed_ && !prefetches_resident_ &&
                  step.batches * step.rows * step.columns <= machine.l2_bytes / std::int64_t{sizeof(double)}),
      streamed_count_(schedule.swapped ? step.columns : step.rows),
      resident_count_(schedule.swapped ? step.rows : step.columns),
      accumulator_pitch_(spread_pitch(schedule.resident_lines(), roles_.accumulator_bytes)),
      streamed_pitch_(spread_pitch(schedule.block_k, roles_.streamed_bytes)),
      resident_pitch_(spread_pitch(schedule.block_k, roles_.resident_bytes)),
      group_(line_group(roles_, schedule)),
      subtile_lines_(choose_subtile_lines(step, machine)),
      subtile_pitch_(spread_pitch(subtile_lines_, roles_.accumulator_bytes)) {
  const simd::Routines& routines = *machine.simd.routines;
  for (int panel = 0; panel < std::ssize(roles_.streamed.panels); ++panel)
    streamed_.emplace_back(routines, roles_.streamed, panel, kernel_.streamed_type);
  for (int panel = 0; panel < std::ssize(roles_.resident.panels); ++panel)
    resident_.emplace_back(routines, roles_.resident, panel, kernel_.resident_type);
  reserve(step, scratch);
}

/// As many lines as fill a quarter of L1 with their accumulators.
std::int64_t BlockedProduct::choose_subtile_lines(const lower::Step& step, const Machine& machine) const {
  const std::int64_t all = round_up(schedule_.streamed_lines(), kernel_.lines);
  const bool needs_whole_rows = lower::reduces_in_program(step) || ordered_axes(step, schedule_.order)[2];
  if (schedule_.swapped && needs_whole_rows) return all;
  const std::int64_t fitting =
      machine.l1_bytes / 4 / (accumulator_pitch_ * roles_.accumulator_bytes * panels_);
  const std::int64_t unit = schedule_.swapped ? 2 * kLineGroup : kernel_.lines;
  return std::min(std::max(fitting / unit * unit, unit), all);
}

void BlockedProduct::reserve(const lower::Step& step, MemoryPlan& scratch) {
  const auto reserve_accumulators = [&](std::int64_t lines, std::int64_t pitch) {
    return scratch.reserve(lines * pitch * roles_.accumulator_bytes);
  };
  const std::int64_t resident = schedule_.resident_lines();
  const std::int64_t packed = schedule_.packs_resident ? round_up(resident, kernel_.width) : kernel_.lanes;
  const bool accumulators_wait = schedule_.block_k * schedule_.splits < longest_segment(*step.product).k;
  for (int i = 0; i < std::ssize(resident_); ++i)
    resident_at_[i] = scratch.reserve(packed * resident_pitch_ * roles_.resident_bytes);
  const bool packs_edges = kernel_.vectorization == Vectorization::outer && kernel_.k_step > 1;
  for (int i = 0; i < std::ssize(streamed_) && (schedule_.packs_streamed || packs_edges); ++i)
    streamed_at_[i] = scratch.reserve(group_ * streamed_pitch_ * roles_.streamed_bytes);
  for (int panel = 0; panel < panels_; ++panel) {
    accumulators_at_[panel] = reserve_accumulators(
        accumulators_wait ? schedule_.streamed_lines() : subtile_lines_, accumulator_pitch_);
    if (schedule_.swapped) transposed_at_[panel] = reserve_accumulators(resident, subtile_pitch_);
  }
  held_at_ = scratch.reserve(sizeof(Held));
  queue_at_ = scratch.reserve(PrefetchQueue::kBytes);
}

void BlockedProduct::run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
                         Sink& sink) const {
  if (kernel_.begin != nullptr) kernel_.begin();
  Run(*this, call, tile, k_range, scratch, sink).all_blocks();
  if (kernel_.end != nullptr) kernel_.end();
}

}  // namespace

std::unique_ptr<TileProduct> make_blocked_product(const lower::Step& step, const Machine& machine,
                                                  const Schedule& schedule, MemoryPlan& scratch) {
  return std::make_unique<BlockedProduct>(step, machine, schedule, scratch);
}

}  // namespace fusemm::cpu
