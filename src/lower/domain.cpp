#include "lower/domain.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/integers.hpp"
#include "lower/digits.hpp"

namespace fusemm::lower {
namespace {

void add_scaled(Affine& sum, const Affine& term, std::int64_t scale) {
  sum.offset += term.offset * scale;
  for (std::size_t i = 0; i < sum.slopes.size(); ++i) sum.slopes[i] += term.slopes[i] * scale;
}

/// Leaves the quotient in `value` and returns the remainder. Both are fitted at the origin and one step along
/// each variable. They are right everywhere if the remainder stays within [0, divisor).
Affine divide(Affine& value, std::int64_t divisor) {
  Affine remainder{value.offset % divisor, value.slopes};
  for (std::size_t i = 0; i < value.slopes.size(); ++i) {
    remainder.slopes[i] = (value.offset + value.slopes[i]) % divisor - remainder.offset;
    value.slopes[i] = (value.slopes[i] - remainder.slopes[i]) / divisor;
  }
  value.offset /= divisor;
  return remainder;
}

}  // namespace

View view_of(const Dims& shape, const Dims& strides, std::int64_t offset) {
  Digits digits;
  for (int axis = 0; axis < shape.size(); ++axis) digits.push_back({shape[axis], strides[axis]});
  return {offset, normalized(digits)};
}

Variables Domain::variables_of(AffineId id) const {
  const std::vector<std::int64_t>& slopes = affines_[id].slopes;
  Variables variables;
  for (int variable = 0; variable < std::ssize(slopes); ++variable) {
    if (slopes[variable] == 0) continue;
    const auto is_flatter = [&](int other) { return std::abs(slopes[other]) < std::abs(slopes[variable]); };
    variables.insert(std::find_if(variables.begin(), variables.end(), is_flatter), variable);
  }
  return variables;
}

Variables Domain::variables_outside(AffineId id) const {
  Variables variables;
  for (int variable = 0; variable < std::ssize(extents_); ++variable) {
    if (extents_[variable] > 1 && !depends(id, variable)) variables.push_back(variable);
  }
  return variables;
}

std::int64_t Domain::count(const Variables& variables) const {
  std::int64_t product = 1;
  for (const int variable : variables) product *= extents_[variable];
  return product;
}

Digits Domain::digits(AffineId id, const Variables& variables) const {
  Digits axis;
  for (const int variable : variables) axis.push_back({extents_[variable], affines_[id].slopes[variable]});
  return normalized(axis);
}

AffineId Domain::add_variable(std::int64_t extent) {
  extents_.push_back(extent);
  for (Affine& affine : affines_) affine.slopes.push_back(0);
  return numbering({static_cast<int>(extents_.size()) - 1});
}

AffineId Domain::numbering(const Variables& variables) {
  Affine position{0, std::vector<std::int64_t>(extents_.size())};
  std::int64_t slope = count(variables);
  for (const int variable : variables) {
    slope /= extents_[variable];
    if (extents_[variable] > 1) position.slopes[variable] = slope;
  }
  return add(std::move(position));
}

AffineId Domain::sum(AffineId a, AffineId b) {
  Affine total = affines_[a];
  add_scaled(total, affines_[b], 1);
  return add(std::move(total));
}

std::optional<AffineId> Domain::through(AffineId position, const View& view) {
  Affine rest = affines_[position];
  Affine result{view.offset, std::vector<std::int64_t>(extents_.size())};
  for (auto digit = view.digits.rbegin(); digit != view.digits.rend(); ++digit) {
    const Affine value = digit + 1 == view.digits.rend() ? rest : divide(rest, digit->extent);
    if (const Interval values = range_of(value); values.least < 0 || values.most >= digit->extent) {
      // A split at least halves an extent, which bounds the depth.
      return split_at_carry(value, digit->extent) ? through(position, view) : std::nullopt;
    }
    add_scaled(result, value, digit->stride);
  }
  return add(std::move(result));
}

void Domain::keep(int variable, std::int64_t start, std::int64_t count) {
  extents_[variable] = count;
  for (Affine& affine : affines_) {
    affine.offset += affine.slopes[variable] * start;
    if (count == 1) affine.slopes[variable] = 0;
  }
}

void Domain::make_rising(AffineId id) {
  for (std::size_t variable = 0; variable < extents_.size(); ++variable) {
    if (affines_[id].slopes[variable] >= 0) continue;
    for (Affine& affine : affines_) {
      affine.offset += affine.slopes[variable] * (extents_[variable] - 1);
      affine.slopes[variable] = -affine.slopes[variable];
    }
  }
}

AffineId Domain::add(Affine affine) {
  affines_.push_back(std::move(affine));
  return static_cast<AffineId>(affines_.size()) - 1;
}

Domain::Interval Domain::range_of(const Affine& affine) const {
  Interval values{affine.offset, affine.offset};
  for (std::size_t i = 0; i < extents_.size(); ++i) {
    (affine.slopes[i] < 0 ? values.least : values.most) += affine.slopes[i] * (extents_[i] - 1);
  }
  return values;
}

/// Splits a variable in two at the value where it first carries the remainder out of [0, divisor).
bool Domain::split_at_carry(const Affine& remainder, std::int64_t divisor) {
  for (int variable = 0; variable < std::ssize(extents_); ++variable) {
    const std::int64_t slope = remainder.slopes[variable];
    if (slope == 0) continue;
    const std::int64_t inner =
        ceil_div(slope > 0 ? divisor - remainder.offset : remainder.offset + 1, std::abs(slope));
    if (inner >= extents_[variable] || extents_[variable] % inner != 0) continue;
    extents_.insert(extents_.begin() + variable, extents_[variable] / inner);
    extents_[variable + 1] = inner;
    for (Affine& affine : affines_) {
      affine.slopes.insert(affine.slopes.begin() + variable, affine.slopes[variable] * inner);
    }
    return true;
  }
  return false;
}

}  // namespace fusemm::lower
