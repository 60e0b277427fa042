// A box of integer variables, and affine functions of them, such as positions in nodes and addresses.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "lower/access.hpp"

namespace fusemm::lower {

/// A function of a row-major position in a tensor: the offset, plus each digit times its stride.
struct View {
  std::int64_t offset = 0;
  Digits digits;
};

View view_of(const Dims& shape, const Dims& strides, std::int64_t offset = 0);

/// The offset, plus each variable times its slope. A variable of extent 1 has slope 0.
struct Affine {
  std::int64_t offset = 0;
  std::vector<std::int64_t> slopes;

  friend auto operator<=>(const Affine&, const Affine&) = default;
};

/// Names an Affine in a Domain. It stays valid while variables are added, split, flipped and cut.
using AffineId = int;

/// Variables by number, most significant first. Splitting a variable renumbers them.
using Variables = std::vector<int>;

/// Each variable runs from 0 to one less than its extent.
class Domain {
 public:
  struct Interval {
    std::int64_t least;
    std::int64_t most;
  };

  const Affine& operator[](AffineId id) const { return affines_[id]; }
  [[nodiscard]] std::int64_t extent(int variable) const { return extents_[variable]; }
  [[nodiscard]] Interval range(AffineId id) const { return range_of(affines_[id]); }
  [[nodiscard]] bool depends(AffineId id, int variable) const { return affines_[id].slopes[variable] != 0; }

  /// The variables that the function depends on, steepest first.
  [[nodiscard]] Variables variables_of(AffineId id) const;
  /// The others, except for those of extent 1.
  [[nodiscard]] Variables variables_outside(AffineId id) const;
  /// How many values the variables take together.
  [[nodiscard]] std::int64_t count(const Variables& variables) const;
  /// The function along the axis that the variables make.
  [[nodiscard]] Digits digits(AffineId id, const Variables& variables) const;

  /// Returns the function whose value is the new variable.
  AffineId add_variable(std::int64_t extent);
  /// The row-major position among the values of `variables`.
  AffineId numbering(const Variables& variables);
  AffineId sum(AffineId a, AffineId b);
  /// `view` at `position`. Splits variables where that keeps the result affine; nothing if no split does.
  std::optional<AffineId> through(AffineId position, const View& view);

  /// Restricts a variable to `count` of its values, from `start` on.
  void keep(int variable, std::int64_t start, std::int64_t count);
  /// Reverses each variable along which the function falls.
  void make_rising(AffineId id);

 private:
  AffineId add(Affine affine);
  [[nodiscard]] Interval range_of(const Affine& affine) const;
  bool split_at_carry(const Affine& remainder, std::int64_t divisor);

  std::vector<std::int64_t> extents_;
  std::vector<Affine> affines_;
};

}  // namespace fusemm::lower
