// The loops around the micro-kernels. For each K block, the tile's resident lines are packed, and its
// streamed lines go past them a panel at a time. In the last K block, the sink reads accumulators from L1.
#include <array>
#include <new>

#include "cpu/blocked_layout.hpp"
#include "cpu/blocked_prefetch.hpp"
#include "cpu/product.hpp"
#include "cpu/sum_order.hpp"

namespace fusemm::cpu {
namespace {

using simd::Vectorization;

/// Lines as the micro-kernel takes them.
struct Factor {
  simd::Lines body;
  /// The ragged end of resident lines that are read in place is packed, so that no vector reads past them.
  simd::Lines end;
  int least_exponent = 0;  ///< If the micro-kernel has a flush guard.
};

/// The resident block that a thread has ready. Its next tile may need the same one.
struct HeldBlock {
  Block block;
  std::array<Factor, 2> lines;
};

class BlockedProduct final : public TileProduct {
 public:
  BlockedProduct(const lower::Step& step, const Machine& machine, const Schedule& schedule,
                 MemoryPlan& scratch)
      : layout_(step, machine, schedule, scratch),
        held_at_(scratch.reserve(sizeof(HeldBlock))),
        queue_at_(scratch.reserve(PrefetchQueue::kBytes)) {}

  void forget(std::byte* scratch) const override { new (scratch + held_at_) HeldBlock(); }
  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch, Sink& sink) const override;

 private:
  class Run;

  BlockedLayout layout_;
  std::int64_t held_at_;  ///< In scratch memory, as is the next.
  std::int64_t queue_at_;
};

/// One thread's way through one tile.
class BlockedProduct::Run {
 public:
  Run(const BlockedProduct& product, const Call& call, const Block& tile, Range k_range, std::byte* scratch,
      Sink& sink)
      : layout_(product.layout_),
        schedule_(layout_.schedule),
        kernel_(layout_.kernel),
        call_(call),
        scratch_(scratch),
        sink_(sink),
        at_(tile, k_range, schedule_.swapped),
        prefetcher_(layout_, at_, call, sink, scratch + product.queue_at_),
        held_(*std::launder(reinterpret_cast<HeldBlock*>(scratch + product.held_at_))) {
    const bool is_whole =
        kernel_.vectorization != Vectorization::outer || at_.resident.count % kernel_.lanes == 0;
    if (!schedule_.swapped && is_whole) destination_ = sink.destination(tile);
  }

  void all_blocks() {
    for (std::int64_t done = 0; done < at_.k_range.count; done += schedule_.block_k) {
      at_.k_block = at_.k_range.part(done, schedule_.block_k);
      padded_k_ = kernel_.vectorization == Vectorization::outer ? round_up(at_.k_block.count, kernel_.k_step)
                                                                : at_.k_block.count;
      hold_resident();
      for (int i = 0; i < std::ssize(layout_.streamed) && !schedule_.packs_streamed; ++i)
        in_place_[i] = layout_.streamed[i].view(call_, {at_.batch, at_.streamed, at_.k_block});
      for (std::int64_t subtile = 0; subtile < at_.streamed.count; subtile += layout_.subtile_lines) {
        multiply_subtile(subtile, std::min(subtile + layout_.subtile_lines, at_.streamed.count));
      }
    }
  }

 private:
  void hold_resident() {
    const Block wanted = {at_.batch, at_.resident, at_.k_block};
    if (held_.block == wanted) return;
    held_.block = wanted;
    for (int i = 0; i < std::ssize(layout_.resident); ++i) held_.lines[i] = find_resident(i);
  }

  [[nodiscard]] Factor find_resident(int index) const {
    const PanelReader& operand = layout_.resident[index];
    const Block block = {at_.batch, at_.resident, at_.k_block};
    std::byte* const packed = scratch_ + layout_.resident_at[index];
    if (schedule_.packs_resident) return pack_resident(operand, block, packed);
    Factor lines = {operand.view(call_, block)};
    if (kernel_.vectorization == Vectorization::dot) return lines;
    if (!layout_.has_panels) lines.body.pitch = kernel_.width;
    lines.body.count -= at_.resident.count % kernel_.lanes;
    if (lines.body.count < at_.resident.count) {
      const Block end = {at_.batch, at_.resident.part(lines.body.count, kernel_.lanes), at_.k_block};
      lines.end = operand.pack_panels(call_, end, padded_k_, packed, kernel_.lanes);
    }
    return lines;
  }

  [[nodiscard]] Factor pack_resident(const PanelReader& operand, const Block& block, std::byte* to) const {
    if (kernel_.vectorization == Vectorization::dot)
      return {operand.pack_lines(call_, block, padded_k_, to, layout_.resident_pitch)};
    // A panel with gaps would use only some of the cache's sets.
    const std::int64_t width = std::min(kernel_.width, round_up(at_.resident.count, kernel_.lanes));
    if (kernel_.vectorization == Vectorization::grouped)
      return {operand.pack_groups(call_, block, to, width)};
    const simd::Lines panels = operand.pack_panels(call_, block, padded_k_, to, width);
    const std::int64_t elements = round_up(at_.resident.count, width) * padded_k_;
    if (kernel_.recode_panels != nullptr) kernel_.recode_panels(to, elements * layout_.roles.resident_bytes);
    return guarded(panels, {1, elements});
  }

  /// The panel that starts at `line`, counted from the start of the tile.
  [[nodiscard]] Factor find_streamed(int index, std::int64_t line) const {
    const PanelReader& operand = layout_.streamed[index];
    const Range panel = at_.streamed.part(line, kernel_.lines);
    // The micro-kernel would read past a ragged edge.
    const bool is_whole = padded_k_ == at_.k_block.count && (panel.count & (kernel_.lines_in_step - 1)) == 0;
    const auto panel_of = [&](const simd::Lines& lines, std::int64_t first) {
      const std::int64_t skipped = first * lines.pitch * layout_.roles.streamed_bytes;
      return guarded(
          {static_cast<const std::byte*>(lines.data) + skipped, panel.count, lines.pitch, lines.step},
          {panel.count, padded_k_});
    };
    if (!schedule_.packs_streamed && is_whole) return panel_of(in_place_[index], line);
    const std::int64_t pitch = layout_.streamed_pitch;
    const std::int64_t within = line - quotient(line, layout_.group) * layout_.group;
    std::byte* const packed = scratch_ + layout_.streamed_at[index];
    if (within == 0)
      operand.pack_lines(call_, {at_.batch, at_.streamed.part(line, layout_.group), at_.k_block}, padded_k_,
                         packed, pitch);
    return panel_of({packed, 0, pitch, 1}, within);
  }

  /// The lines, with their least exponent if the micro-kernel has a flush guard.
  [[nodiscard]] Factor guarded(const simd::Lines& lines, Extent extent) const {
    const auto scan = kernel_.flush_guard.least_exponent;
    return {.body = lines, .least_exponent = scan != nullptr ? scan(lines.data, lines.pitch, extent) : 0};
  }

  /// With a single K block, no accumulators wait for another, so every subtile uses the same memory.
  [[nodiscard]] Target accumulators_of(int panel, std::int64_t subtile, std::int64_t line) const {
    if (destination_.data != nullptr) return destination_.from(line, 0, layout_.roles.accumulator_bytes);
    const Target accumulators = {scratch_ + layout_.accumulators_at[panel], layout_.accumulator_pitch};
    return accumulators.from(at_.k_block == at_.k_range ? line - subtile : line, 0,
                             layout_.roles.accumulator_bytes);
  }

  void multiply_subtile(std::int64_t subtile, std::int64_t end) {
    const bool writes_outputs = at_.is_last_block() || destination_.data != nullptr;
    for (std::int64_t line = subtile; line < end; line += kernel_.lines) {
      simd::Prefetches prefetches = prefetcher_.plan(subtile, line, writes_outputs);
      Factor streamed;
      for (int panel = 0; panel < layout_.panels; ++panel) {
        if (panel < std::ssize(layout_.streamed)) streamed = find_streamed(panel, line);
        multiply(streamed, held_.lines[schedule_.swapped ? 0 : panel], accumulators_of(panel, subtile, line),
                 prefetches);
      }
    }
    if (at_.is_last_block() && destination_.data == nullptr) deliver(subtile, end - subtile);
  }

  void multiply(const Factor& streamed, const Factor& resident, Target accumulators,
                simd::Prefetches& prefetches) const {
    const simd::FlushGuard& guard = kernel_.flush_guard;
    const bool may_flush =
        guard.multiply != nullptr && (std::min(streamed.least_exponent, resident.least_exponent) == 0 ||
                                      streamed.least_exponent + resident.least_exponent < guard.safe_sum);
    const simd::Multiply routine = may_flush ? guard.multiply : kernel_.multiply;
    simd::Multiplication job = {streamed.body,       resident.body,
                                padded_k_,           accumulators.data,
                                accumulators.pitch,  at_.k_block.first != at_.k_range.first,
                                layout_.is_one_chain};
    run_kernel(routine, job, prefetches);
    if (resident.end.count == 0) return;
    job.resident = resident.end;
    job.accumulators = accumulators.data + resident.body.count * layout_.roles.accumulator_bytes;
    run_kernel(routine, job, prefetches);
  }

  /// Under SumOrder::fixed, it calls the micro-kernel once for each span of K.
  void run_kernel(simd::Multiply routine, const simd::Multiplication& job,
                  simd::Prefetches& prefetches) const {
    if (!job.is_one_chain) return routine(job, prefetches);
    const auto skip_span = [&](simd::Lines& lines) {
      lines.data =
          static_cast<const std::byte*>(lines.data) + kSpan * lines.step * layout_.roles.accumulator_bytes;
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

  /// Gives a finished subtile to the sink, transposed back if the operands are swapped.
  void deliver(std::int64_t subtile, std::int64_t lines) const {
    const Range streamed = at_.streamed.part(subtile, lines);
    const Block outputs = schedule_.swapped ? Block{at_.batch, at_.resident, streamed}
                                            : Block{at_.batch, streamed, at_.resident};
    AccumulatorView accumulators{.pitch =
                                     schedule_.swapped ? layout_.subtile_pitch : layout_.accumulator_pitch};
    for (int panel = 0; panel < layout_.panels; ++panel) {
      accumulators.panels[panel] = accumulators_of(panel, subtile, subtile).data;
      if (!schedule_.swapped) continue;
      const Source source = {accumulators.panels[panel], 1, layout_.accumulator_pitch};
      if (const Target destination = sink_.destination(outputs); destination.data != nullptr) {
        return layout_.transposer.move(source, destination, outputs.extent());
      }
      std::byte* const transposed = scratch_ + layout_.transposed_at[panel];
      layout_.transposer.move(source, {transposed, accumulators.pitch}, outputs.extent());
      accumulators.panels[panel] = transposed;
    }
    sink_.take(outputs, accumulators);
  }

  const BlockedLayout& layout_;
  const Schedule& schedule_;
  const MicroKernel& kernel_;
  const Call& call_;
  std::byte* scratch_;
  Sink& sink_;
  TileCursor at_;
  BlockPrefetcher prefetcher_;
  std::int64_t padded_k_ = 0;  ///< The length of the K block, to the micro-kernel.
  HeldBlock& held_;
  std::array<simd::Lines, 2> in_place_;  ///< The streamed lines in this block of K, unless they are packed.
  Target destination_;                   ///< Of the tile, if the micro-kernels can write there themselves.
};

void BlockedProduct::run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
                         Sink& sink) const {
  const MicroKernel& kernel = layout_.kernel;
  if (kernel.begin != nullptr) kernel.begin();
  Run(*this, call, tile, k_range, scratch, sink).all_blocks();
  if (kernel.end != nullptr) kernel.end();
}

}  // namespace

std::unique_ptr<TileProduct> make_blocked_product(const lower::Step& step, const Machine& machine,
                                                  const Schedule& schedule, MemoryPlan& scratch) {
  return std::make_unique<BlockedProduct>(step, machine, schedule, scratch);
}

}  // namespace fusemm::cpu
