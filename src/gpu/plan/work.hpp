// A lowered step, as one kernel sees it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "gpu/tile/shape.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

/// Whether the kernel decodes the operand's codes in registers. Two fp8 operands are not decoded: the tensor
/// cores read them as they are.
inline bool is_decoded(const lower::Operand& operand) {
  return operand.decoding && operand.dtype() == DType::u8;
}

/// The axis of a tensor that groups split. A group may start and end at any element, so no access may be a
/// vector along that axis.
enum class RaggedAxis : std::uint8_t { none, rows, columns };

/// A step, after any packing, splitting or swapping. Swapping its operands may have put two panels on the
/// left.
struct Work {
  lower::Step step;
  DType accumulator = DType::f32;
  /// The classes of rows of a skew (skew.hpp). Each is a batch, and they read nearly the same right operand.
  int classes = 1;
  bool is_pack = false;            ///< It copies an operand into rows that are padded to whole vectors.
  bool is_swapped = false;         ///< The step has been transposed, for swap_operands.
  bool has_rounded_terms = false;  ///< An earlier step has rounded its left operand to bf16.
  bool overwrites = false;         ///< An earlier kernel has written some of its elements.
  /// The second kernel of a separate split has no product. For each panel, it adds these accumulators of the
  /// `parts` parts, each of which is a batch.
  std::vector<lower::Access> partials;
  int parts = 0;
  bool leaves_sums = false;  ///< Its reductions stay PartialSums, for the epilogues that read them.
  double left_share = 1;     ///< Its share of the traffic of a left operand that its siblings read too.
  int prologue_warps = 0;    ///< If it is a kernel's prologue, that kernel's warps.

  [[nodiscard]] const std::vector<lower::Segment>& segments() const { return step.product->segments; }
  /// All segments have its types, panels and decoding.
  [[nodiscard]] const lower::Segment& first() const { return segments().front(); }
  [[nodiscard]] std::int64_t k() const { return step.product->k(); }
  [[nodiscard]] tile::GroupAxis group_axis() const {
    const lower::Groups* const groups = groups_of(step);
    return groups == nullptr ? tile::GroupAxis::none
                             : static_cast<tile::GroupAxis>(static_cast<int>(groups->axis) + 1);
  }
  /// The ragged axis of its outputs and side inputs.
  [[nodiscard]] RaggedAxis ragged() const {
    const tile::GroupAxis axis = group_axis();
    return axis == tile::GroupAxis::k ? RaggedAxis::none : static_cast<RaggedAxis>(axis);
  }
  /// The ragged axis of an operand, whose columns run along K.
  [[nodiscard]] RaggedAxis ragged(bool is_left) const {
    if (group_axis() == tile::GroupAxis::k) return RaggedAxis::columns;
    return ragged() == (is_left ? RaggedAxis::rows : RaggedAxis::columns) ? RaggedAxis::rows
                                                                          : RaggedAxis::none;
  }
  /// How many groups would have any element, if elements fell into them at random.
  [[nodiscard]] double filled_groups() const {
    const auto count = static_cast<double>(groups_of(step)->count);
    return -count * std::expm1(-static_cast<double>(grouped_extent(step)) / count);
  }
  /// The expected extent of a non-empty group, if the groups split `axis`. Otherwise `whole`.
  [[nodiscard]] std::int64_t typical(tile::GroupAxis axis, std::int64_t whole) const {
    if (axis != group_axis()) return whole;
    return std::min(whole,
                    static_cast<std::int64_t>(std::ceil(static_cast<double>(whole) / filled_groups())));
  }

  /// The type that is multiplied.
  [[nodiscard]] DType dtype() const {
    return (is_decoded(first().left) ? first().right : first().left).dtype();
  }
};

/// Throws a Rejection if the step's two panels are not laid out alike.
Work work_of(lower::Step step);

/// Whether a step without a product loads along its rows, and stores bytes down its columns.
bool transposes_bytes(const Work& work);

}  // namespace fusemm::gpu
