// What the micro-kernels prefetch as they go through a tile: the next streamed lines, the next resident
// block, and what the epilogue will touch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/blocked_layout.hpp"
#include "cpu/prefetch.hpp"

namespace fusemm::cpu {

class BlockPrefetcher {
 public:
  /// Keeps references, and so follows the cursor. `memory` has PrefetchQueue::kBytes.
  BlockPrefetcher(const BlockedLayout& layout, const TileCursor& at, const Call& call, const Sink& sink,
                  std::byte* memory)
      : layout_(layout),
        schedule_(layout.schedule),
        kernel_(layout.kernel),
        at_(at),
        call_(call),
        sink_(sink),
        queue_(memory),
        calls_(layout.panels * ceil_div(at.resident.count, kernel_.width)) {}

  /// What will be needed after the streamed panel at `line`, most urgent first. That panel is in the subtile
  /// that starts at `subtile`. Both count from the start of the tile.
  simd::Prefetches plan(std::int64_t subtile, std::int64_t line, bool writes_outputs) {
    if (layout_.fits_cache) return {};
    // With a single pass along K, the processor's own prefetching does better.
    if (kernel_.vectorization == simd::Vectorization::dot && calls_ == layout_.panels &&
        !schedule_.packs_streamed)
      return {};
    queue_.clear();
    if (layout_.prefetches_streamed) prefetch_streamed(line);
    if (layout_.prefetches_resident) prefetch_resident(line);

    if (writes_outputs) prefetch_outputs(subtile, line);
    return queue_.spread_over(calls_ * at_.k_block.count);
  }

 private:
  [[nodiscard]] Range first_block() const { return at_.k_range.part(0, schedule_.block_k); }

  [[nodiscard]] Range next_block() const {
    return at_.k_range.part(at_.k_block.end() - at_.k_range.first, schedule_.block_k);
  }

  /// Each panel of a group takes a share of the next group.
  void prefetch_streamed(std::int64_t line) {
    const std::int64_t group = layout_.group;
    const std::int64_t first = quotient(line, group) * group;
    Block next = {at_.batch, at_.streamed.part(first + group, group), at_.k_block};
    if (next.rows.count <= 0 && !at_.is_last_block())
      next = {at_.batch, at_.streamed.part(0, group), next_block()};
    if (next.rows.count <= 0) {
      // The tile that follows is most likely this thread's too.
      next = {at_.batch, Range{0, layout_.streamed_count}.part(at_.streamed.end(), group), first_block()};
    }
    const std::int64_t panels = ceil_div(at_.streamed.part(first, group).count, kernel_.lines);
    next.columns = next.columns.share(panels, (line - first) / kernel_.lines);
    for (const PanelReader& operand : layout_.streamed) operand.prefetch(call_, next, queue_);
  }

  /// Each panel that uses a resident block takes a share of the next one.
  void prefetch_resident(std::int64_t line) {
    Block next = {at_.batch, at_.resident, next_block()};
    if (at_.is_last_block()) {
      next = {at_.batch, Range{0, layout_.resident_count}.part(at_.resident.end(), at_.resident.count),
              first_block()};
    }
    const Range users = schedule_.keeps_resident ? Range{0, layout_.streamed_count} : at_.streamed;
    Range& cut = runs_along_k(layout_.roles.resident) ? next.rows : next.columns;
    cut = cut.share(ceil_div(users.count, kernel_.lines),
                    (at_.streamed.first + line - users.first) / kernel_.lines);
    for (const PanelReader& operand : layout_.resident) operand.prefetch(call_, next, queue_);
  }

  void prefetch_outputs(std::int64_t subtile, std::int64_t line) {
    if (!schedule_.swapped) {
      const Range next =
          Range{0, layout_.streamed_count}.part(at_.streamed.first + line + kernel_.lines, kernel_.lines);
      return sink_.expect({at_.batch, next, at_.resident}, queue_);
    }
    // Of a transposed subtile, each panel takes some whole rows.
    const Range lines = at_.streamed.part(subtile, layout_.subtile_lines);
    const Range rows =
        at_.resident.share(ceil_div(lines.count, kernel_.lines), (line - subtile) / kernel_.lines);
    sink_.expect({at_.batch, rows, lines}, queue_);
  }

  const BlockedLayout& layout_;
  const Schedule& schedule_;
  const MicroKernel& kernel_;
  const TileCursor& at_;
  const Call& call_;
  const Sink& sink_;
  PrefetchQueue queue_;
  std::int64_t calls_;  ///< Of the micro-kernel, for each streamed panel.
};

}  // namespace fusemm::cpu
