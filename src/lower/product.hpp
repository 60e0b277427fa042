// A step's product: segments of K that share their accumulators, each with two operands.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "fusemm/quantization.hpp"
#include "lower/access.hpp"

namespace fusemm::lower {

/// How codes, in the form of core/quantized_form.hpp, become values: (code - zero point) * scale.
struct Decoding {
  CodeType type = CodeType::int8;
  DType dtype = DType::f16;  ///< What the operand acts as. Decoded values may be rounded to it.
  /// The codes along K that share a scale. If that is all of them, it is a multiple of 128, and at least K.
  std::int64_t group = 1;
  /// One for each panel, or none. Their rows are the operand's, and their columns its groups. Scales that are
  /// the same all along K are left to the program, unless there are zero points, and so is a tensor's scale.
  /// Both have one type. If it is narrower than f32, they are a QuantizedForm's tables.
  std::vector<Access> scales;
  std::vector<Access> zero_points;
  std::int64_t block_rows = 1;  ///< This many consecutive rows of codes share their scales.
  /// The rows of all the operand's accesses run along K, and their columns along the operand's rows.
  bool is_transposed = false;

  friend bool operator==(const Decoding&, const Decoding&) = default;
};

/// One side of a product. Its rows are the step's rows on the left and its columns on the right, and its
/// columns run along K.
struct Operand {
  /// One, or two on one side. Two panels are how columns pair up: whether they are halves of one weight, its
  /// even and odd columns or two weights shows only in their maps.
  std::vector<Access> panels;
  /// The panels are then of u8, and their columns are all the bytes of a padded row.
  std::optional<Decoding> decoding;

  [[nodiscard]] DType dtype() const { return panels.front().dtype; }
  [[nodiscard]] const IndexMap& map() const { return panels.front().map; }

  friend bool operator==(const Operand&, const Operand&) = default;
};

inline bool has_transposed_codes(const Operand& operand) {
  return operand.decoding && operand.decoding->is_transposed;
}

/// A constant, times the run-time scalar at that position if there is one.
struct Scale {
  double constant = 1;
  std::optional<int> scalar;

  [[nodiscard]] double value(std::span<const double> scalars) const {
    return scalar ? constant * scalars[*scalar] : constant;
  }

  friend bool operator==(const Scale&, const Scale&) = default;
};

/// Sets accumulators = (accumulators + left @ right) * scale. Only the first segment of a product may have a
/// scale, or the second of a split product.
struct Segment {
  std::int64_t k = 1;
  Operand left;
  Operand right;
  Scale scale;  ///< 1 for integers.

  friend bool operator==(const Segment&, const Segment&) = default;
};

/// Runs of one axis of a product, each with its own batch of the operands.
///
/// Groups of K are the step's batches. With groups of rows or columns the step has one batch, and only the
/// operand on the other side has batch digits. Past the last end such a product is 0. Nothing is reduced
/// along that axis.
struct Groups {
  enum class Axis : std::uint8_t { rows, columns, k };
  Axis axis = Axis::rows;
  std::int64_t count = 1;
  /// Indexed by its batch digits. An end that falls, or passes the axis's extent, fails the call.
  IndexTensor ends;
  friend bool operator==(const Groups&, const Groups&) = default;
};

/// Segments of K, in order. All have the same types and number of panels. A product that decodes or has
/// groups has only one.
struct Product {
  std::vector<Segment> segments;
  std::optional<Groups> groups;
  bool is_split = false;     ///< Its operands are parts of f32 ones, and its sums must be as exact as theirs.
  bool is_fallback = false;  ///< It runs in place of a split product whose operands fail the check.

  /// Of all segments.
  [[nodiscard]] std::int64_t k() const {
    std::int64_t total = 0;
    for (const Segment& segment : segments) total += segment.k;
    return total;
  }
  [[nodiscard]] int panels() const {
    return static_cast<int>(segments.front().left.panels.size() * segments.front().right.panels.size());
  }

  friend bool operator==(const Product&, const Product&) = default;
};

/// Calls visit(access, is_left) for each tensor that a product reads, scales and zero points too.
template <class SomeProduct, class Visit>
void for_each_access(SomeProduct& product, Visit visit) {
  for (auto& segment : product.segments) {
    for (auto* operand : {&segment.left, &segment.right}) {
      const bool is_left = operand == &segment.left;
      for (auto& panel : operand->panels) visit(panel, is_left);
      if (!operand->decoding) continue;
      for (auto& table : operand->decoding->scales) visit(table, is_left);
      for (auto& table : operand->decoding->zero_points) visit(table, is_left);
    }
  }
}

}  // namespace fusemm::lower
