// What the loops around a micro-kernel need to know, worked out once from the schedule: how they read the
// operands, and where they keep packed blocks and accumulators.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/memory.hpp"
#include "cpu/operand.hpp"
#include "cpu/roles.hpp"

namespace fusemm::cpu {

struct BlockedLayout {
  /// Reserves its scratch memory, and keeps references into the step.
  BlockedLayout(const lower::Step& step, const Machine& machine, const Schedule& chosen, MemoryPlan& scratch);

  Schedule schedule;
  Roles roles;
  const MicroKernel& kernel;
  std::vector<PanelReader> streamed;
  std::vector<PanelReader> resident;
  Mover transposer;  ///< Of accumulators, if the operands are swapped.
  int panels;
  bool has_panels;    ///< As in Roles.
  bool is_one_chain;  ///< As in simd::Multiplication.
  bool prefetches_streamed;
  bool prefetches_resident;
  bool fits_cache;              ///< The operands and the results all do, so nothing is prefetched.
  std::int64_t streamed_count;  ///< Of lines in the whole step, as is the next.
  std::int64_t resident_count;
  std::int64_t accumulator_pitch;
  std::int64_t streamed_pitch;  ///< Of packed lines that run along K, as is the next.
  std::int64_t resident_pitch;
  std::int64_t group;          ///< Streamed lines that are packed, and prefetched, together.
  std::int64_t subtile_lines;  ///< Streamed lines that go to the sink together.
  std::int64_t subtile_pitch;  ///< Of a subtile's transposed accumulators.

  // Offsets into scratch memory, for each panel.
  std::array<std::int64_t, 2> resident_at{};
  std::array<std::int64_t, 2> streamed_at{};
  std::array<std::int64_t, 2> accumulators_at{};
  std::array<std::int64_t, 2> transposed_at{};

 private:
  [[nodiscard]] std::int64_t choose_subtile_lines(const lower::Step& step, const Machine& machine) const;
  void reserve(const lower::Step& step, MemoryPlan& scratch);
};

/// A tile as streamed and resident lines, and how far along K its loops have come.
struct TileCursor {
  TileCursor(const Block& tile, Range summed, bool is_swapped)
      : batch(tile.batch),
        streamed(is_swapped ? tile.columns : tile.rows),
        resident(is_swapped ? tile.rows : tile.columns),
        k_range(summed) {}

  [[nodiscard]] bool is_last_block() const { return k_block.end() == k_range.end(); }

  std::int64_t batch;
  Range streamed;
  Range resident;
  Range k_range;
  Range k_block;  ///< The part of that which is being multiplied.
};

}  // namespace fusemm::cpu
