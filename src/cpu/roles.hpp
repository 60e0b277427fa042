// The operands of a product, by what a micro-kernel does with them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.hpp"
#include "cpu/machine.hpp"
#include "cpu/operand.hpp"
#include "cpu/schedule.hpp"
#include "lower/digits.hpp"

namespace fusemm::cpu {

using simd::MicroKernel;

/// Up to this stride along K, a block that is read in place still spreads over the sets of the L1 cache.
inline constexpr std::int64_t kNearBytes = 256;

/// Those that can multiply the step's operands in that order. The first is the one for large sizes.
std::vector<const MicroKernel*> micro_kernels_for(const lower::Step& step, const Machine& machine,
                                                  bool swapped, SumOrder order);

struct Roles {
  Roles(const lower::Step& step, bool swapped, const MicroKernel& micro_kernel);

  /// Whether the kernel can read these operands where they lie.
  [[nodiscard]] bool streams_in_place() const;
  [[nodiscard]] bool holds_in_place(std::int64_t lines) const;
  /// Whether the resident operands already lie as the kernel would have them packed.
  [[nodiscard]] bool has_panels() const;

  const MicroKernel& kernel;
  const lower::Operand& streamed;
  const lower::Operand& resident;
  // Of an element, as the kernel takes it.
  std::int64_t streamed_bytes;
  std::int64_t resident_bytes;
  std::int64_t accumulator_bytes;
  bool starts_anywhere;  ///< A resident block may start at any line, since a group of rows does.
};

/// Whether one side of the product is too large to be found in the L2 cache.
bool outgrows_cache(const lower::Step& step, const Machine& machine, const lower::Operand& operand);

inline bool is_dense(const lower::Digits& digits) { return digits.empty() || digits.back().stride == 1; }

inline bool runs_along_k(const lower::Operand& operand) {
  return std::ranges::all_of(operand.panels,
                             [](const lower::Access& panel) { return is_dense(panel.map.column); });
}

inline bool lies_side_by_side(const lower::Operand& operand) {
  return std::ranges::all_of(operand.panels,
                             [](const lower::Access& panel) { return is_dense(panel.map.row); });
}

/// The streamed lines that are read together: many, if they lie side by side and so share cache lines.
inline std::int64_t line_group(const Roles& roles, const Schedule& schedule) {
  if (runs_along_k(roles.streamed)) return roles.kernel.lines;
  return round_up(schedule.streamed_lines() <= 2 * kLineGroup ? 2 * kLineGroup : kLineGroup,
                  roles.kernel.lines);
}

}  // namespace fusemm::cpu
