// The operands of a product, by what the micro-kernels do with them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/dtype.hpp"
#include "cpu/machine.hpp"
#include "cpu/operand.hpp"
#include "cpu/schedule.hpp"
#include "lower/digits.hpp"

namespace fusemm::cpu {

/// Up to this stride along K, a block that is read in place still spreads over the sets of the L1 cache.
inline constexpr std::int64_t kNearBytes = 256;

/// One of the micro-kernels, and the resident lines that it takes.
struct MicroKernel {
  simd::Multipliers::Multiply multiply;
  std::int64_t stride;  ///< The elements of K in a step.
  std::int64_t lines_in_vector;
  std::int64_t lines_in_call;
};

struct Roles {
  Roles(const lower::Step& step, const Machine& machine, bool swapped)
      : streamed(longest_segment(*step.product).left.panels),
        resident(longest_segment(*step.product).right.panels),
        bytes(multiply_type(*step.product) == DType::f64 ? 8 : 4),
        kernels(bytes == 8 ? machine.simd.routines->f64 : machine.simd.routines->f32),
        routines(*machine.simd.routines),
        starts_anywhere(swapped && step.product->groups) {
    if (swapped) std::swap(streamed, resident);
  }

  /// Whether the resident operands already lie as `outer` would have them packed.
  [[nodiscard]] bool has_panels() const {
    return !starts_anywhere &&
           std::all_of(resident.begin(), resident.end(), [&](const lower::Access& operand) {
             return is_in_panels(operand, kernels.panel_width);
           });
  }

  /// The kernel that widens the streamed operands' elements itself, or null if there is none for them.
  [[nodiscard]] simd::Multipliers::Multiply widening_dot() const {
    const DType stored = streamed[0].dtype;
    const bool is_uniform = std::all_of(streamed.begin(), streamed.end(), [&](const lower::Access& operand) {
      return operand.dtype == stored && is_strided(operand);
    });
    if (!is_uniform || bytes != 4) return nullptr;
    return stored == DType::f16 ? routines.dot_f16 : (stored == DType::bf16 ? routines.dot_bf16 : nullptr);
  }

  [[nodiscard]] MicroKernel kernel(const Schedule& schedule) const {
    const Schedule::Loop loop = schedule.loop;
    if (loop == Schedule::Loop::dot) {
      const auto widening = schedule.packs_streamed ? nullptr : widening_dot();
      return {widening != nullptr ? widening : kernels.dot, kernels.lanes, 1, simd::kDotLines};
    }
    if (loop == Schedule::Loop::outer) return {kernels.outer, 1, kernels.lanes, kernels.panel_width};
    const std::int64_t group = simd::kGroupBytes / bytes;
    return {kernels.grouped, group, kernels.lanes / group, kernels.panel_width / group};
  }

  std::span<const lower::Access> streamed;
  std::span<const lower::Access> resident;
  std::int64_t bytes;  ///< Of a packed element, and of a sum.
  simd::Multipliers kernels;
  const simd::Routines& routines;
  bool starts_anywhere;  ///< A block of resident lines, since a group does.
};

/// Whether one side of the product is too large to be found in the L2 cache.
inline bool outgrows_cache(const lower::Step& step, const Machine& machine,
                           std::span<const lower::Access> operands) {
  const std::int64_t lines = lower::extent_of(operands[0].map.row);
  const std::int64_t batches = lower::is_broadcast(operands[0].map.batch) ? 1 : step.batches;
  const std::int64_t fitting = machine.l2_bytes / 2 / std::ssize(operands) / bytes_of(operands[0].dtype);
  return lines > fitting / batches / longest_segment(*step.product).k;
}

inline bool is_dense(const lower::Digits& digits) { return digits.empty() || digits.back().stride == 1; }

inline bool runs_along_k(std::span<const lower::Access> operands) {
  return std::all_of(operands.begin(), operands.end(),
                     [](const lower::Access& operand) { return is_dense(operand.map.column); });
}

inline bool lies_side_by_side(std::span<const lower::Access> operands) {
  return std::all_of(operands.begin(), operands.end(),
                     [](const lower::Access& operand) { return is_dense(operand.map.row); });
}

/// The streamed lines that are read together: many, if they lie side by side and so share cache lines.
inline std::int64_t line_group(const Roles& roles, const Schedule& schedule) {
  if (runs_along_k(roles.streamed)) return simd::kPanelLines;
  return schedule.streamed_lines() <= 2 * kLineGroup ? 2 * kLineGroup : kLineGroup;
}

}  // namespace fusemm::cpu
