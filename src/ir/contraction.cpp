#include "ir/contraction.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cmath>
#include <span>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/shapes.hpp"

namespace fusemm::ir {
namespace {

constexpr std::size_t kLabelCount = 128;
using LabelSet = std::bitset<kLabelCount>;
using LabelSizes = std::array<std::int64_t, kLabelCount>;

/// The search for an order takes 3^n steps, so more operands are contracted so many at a time.
constexpr std::size_t kMaxSearchedOperands = 8;
constexpr std::size_t kMaxOperands = 64;

LabelSet set_of(std::string_view labels) {
  LabelSet set;
  for (const char label : labels) set.set(label);
  return set;
}

std::string labels_in(std::string labels, const LabelSet& set) {
  std::erase_if(labels, [&](char label) { return !set[label]; });
  return labels;
}

Dims axes_with(const Labelled& x, std::string_view labels) {
  Dims axes;
  for (const char label : labels) axes.push_back(static_cast<std::int64_t>(x.labels.find(label)));
  return axes;
}

Dims shape_with(const LabelSizes& sizes, std::string_view labels) {
  Dims shape;
  for (const char label : labels) shape.push_back(sizes.at(label));
  return shape;
}

/// With its axes in the order of `labels`, and a size of 1 for each that it lacks.
Value aligned_to(const Labelled& x, const std::string& labels) {
  Value aligned = permute(x.value, axes_with(x, labels_in(labels, set_of(x.labels))));
  for (int axis = 0; axis < std::ssize(labels); ++axis) {
    if (x.labels.find(labels[axis]) == std::string::npos) aligned = unsqueeze(aligned, axis);
  }
  return aligned;
}

LabelSizes sizes_of_labels(std::string_view function, const std::vector<Labelled>& operands) {
  LabelSizes sizes;
  sizes.fill(1);
  for (const auto& [value, labels] : operands) {
    for (int axis = 0; axis < value.rank(); ++axis) {
      std::int64_t& size = sizes.at(labels[axis]);
      const std::int64_t own = value.size(axis);
      const std::int64_t first = value.size(static_cast<std::int64_t>(labels.find(labels[axis])));
      if (own != first || (own != 1 && size != 1 && own != size)) {
        throw InvalidArgument(text("{}: axis {} of shape {} is paired with a size of {}, and must equal it",
                                   function, axis, to_string(value.shape()), own != first ? first : size));
      }
      if (own != 1) size = own;
    }
  }
  return sizes;
}

/// With each label once, and none that it is only broadcast along.
Labelled simplified(Labelled x, const LabelSizes& sizes) {
  for (int axis = 0; axis < x.value.rank();) {
    const char label = x.labels[axis];
    if (const std::size_t twin = x.labels.find(label, axis + 1); twin != std::string::npos) {
      x.value = diagonal(x.value, 0, axis, static_cast<std::int64_t>(twin));
      x.labels.erase(twin, 1).erase(axis, 1).push_back(label);
    } else if (x.value.size(axis) != sizes.at(label)) {
      x.value = squeeze(x.value, {axis});
      x.labels.erase(axis, 1);
    } else {
      ++axis;
    }
  }
  return x;
}

Labelled summed_down_to(const Labelled& x, const LabelSet& kept) {
  const Dims axes = axes_with(x, labels_in(x.labels, ~kept));
  return axes.empty() ? x : Labelled{sum(x.value, axes), labels_in(x.labels, kept)};
}

/// Contracts a few operands two at a time, in the order with the fewest multiplications.
class Contraction {
 public:
  /// The result keeps the `wanted` labels. `last` is best made its last one.
  Contraction(std::span<const Labelled> operands, const LabelSizes& sizes, const LabelSet& wanted, char last)
      : operands_(operands), sizes_(sizes), last_(last), partials_(std::size_t{1} << operands.size()) {
    std::vector<LabelSet> labels(partials_.size());
    for (unsigned members = 1; members <= everyone(); ++members)
      labels[members] = labels[members & (members - 1)] | set_of(operands[std::countr_zero(members)].labels);
    for (unsigned members = 1; members <= everyone(); ++members) {
      partials_[members].kept = labels[members] & (wanted | labels[everyone() ^ members]);
      if (!std::has_single_bit(members)) choose_halves(members);
    }
  }

  [[nodiscard]] Labelled result() const { return result_of(everyone()); }

 private:
  /// The product of some of the operands.
  struct PartialProduct {
    LabelSet kept;       ///< The labels that the result or another operand needs.
    double cost = 0;     ///< In multiplications.
    unsigned front = 0;  ///< The members of its left factor.
  };

  [[nodiscard]] unsigned everyone() const { return static_cast<unsigned>(partials_.size()) - 1; }

  [[nodiscard]] double volume_of(const LabelSet& labels) const {
    double volume = 1;
    for (std::size_t label = 0; label < kLabelCount; ++label)
      volume *= labels[label] ? static_cast<double>(sizes_.at(label)) : 1;
    return volume;
  }

  /// The left factor has the first member, and of equal costs the most members, as in a plain chain.
  void choose_halves(unsigned members) {
    PartialProduct& partial = partials_[members];
    const unsigned first = 1U << std::countr_zero(members);
    for (unsigned front = first; front < members; front = (front - members) & members) {
      if ((front & first) == 0) continue;
      const PartialProduct& left = partials_[front];
      const PartialProduct& right = partials_[members ^ front];
      const double cost = left.cost + right.cost + volume_of(left.kept | right.kept);
      if (partial.front == 0 || cost < partial.cost ||
          (cost == partial.cost && std::popcount(front) > std::popcount(partial.front)))
        partial = {partial.kept, cost, front};
    }
    if (partial.kept.count() > kMaxRank) partial.cost = HUGE_VAL;
  }

  [[nodiscard]] Labelled result_of(unsigned members) const {
    const PartialProduct& partial = partials_[members];
    if (std::has_single_bit(members))
      return summed_down_to(operands_[std::countr_zero(members)], partial.kept);
    const Labelled a = result_of(partial.front);
    const Labelled b = result_of(members ^ partial.front);
    const bool swaps =
        set_of(a.labels)[last_] && !set_of(b.labels)[last_] && (set_of(b.labels) & ~set_of(a.labels)).any();
    return swaps ? multiplied(b, a, partial.kept) : multiplied(a, b, partial.kept);
  }

  [[nodiscard]] Labelled multiplied(const Labelled& a, const Labelled& b, const LabelSet& kept) const {
    const LabelSet shared = set_of(a.labels) & set_of(b.labels);
    const std::string batch = labels_in(a.labels, shared & kept);
    const std::string inner = labels_in(a.labels, shared & ~kept);
    const std::string rows = labels_in(a.labels, ~shared);
    const std::string columns = labels_in(b.labels, ~shared);
    const DType dtype = a.value.dtype();
    // Dot products are plain arithmetic, and so fuse with what made their operands.
    const bool are_dots = rows.empty() && columns.empty() && dtype == b.value.dtype() && dtype >= DType::f16;
    if (inner.empty() || are_dots) {
      const std::string labels = a.labels + columns;
      return summed_down_to({aligned_to(a, labels) * aligned_to(b, labels), labels}, kept);
    }
    const std::string labels = batch + rows + columns;
    const Value product = matmul(as_matrices(a, batch, rows, inner), as_matrices(b, batch, inner, columns));
    return {reshape(product, shape_with(sizes_, labels)), labels};
  }

  [[nodiscard]] Value as_matrices(const Labelled& x, const std::string& batch, const std::string& rows,
                                  const std::string& columns) const {
    const Dims matrix = {element_count(shape_with(sizes_, rows)), element_count(shape_with(sizes_, columns))};
    return reshape(aligned_to(x, batch + rows + columns), spliced(matrix, 0, 0, shape_with(sizes_, batch)));
  }

  std::span<const Labelled> operands_;
  const LabelSizes& sizes_;
  char last_;
  std::vector<PartialProduct> partials_;  ///< By a mask of their members.
};

}  // namespace

Value contract(std::string_view function, std::vector<Labelled> operands, const std::string& output) {
  if (operands.size() > kMaxOperands)
    throw InvalidArgument(
        text("{}: {} operands are past the limit of {}", function, operands.size(), kMaxOperands));
  const LabelSizes sizes = sizes_of_labels(function, operands);
  for (Labelled& operand : operands) operand = simplified(operand, sizes);
  // The cheapest order follows the number of rows.
  const bool keeps_order = std::ranges::any_of(operands, is_batch_invariant, &Labelled::value);
  do {
    const std::size_t count = std::min(operands.size(), keeps_order ? 2 : kMaxSearchedOperands);
    LabelSet wanted = set_of(output);
    for (const Labelled& later : std::span(operands).subspan(count)) wanted |= set_of(later.labels);
    const char last = output.empty() ? '\0' : output.back();
    operands[0] = Contraction(std::span(operands).first(count), sizes, wanted, last).result();
    operands.erase(operands.begin() + 1, operands.begin() + static_cast<std::ptrdiff_t>(count));
  } while (operands.size() > 1);
  return aligned_to(operands[0], output);
}

}  // namespace fusemm::ir
