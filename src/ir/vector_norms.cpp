// Norms of vectors, and the distances and angles between them.
#include <cmath>
#include <limits>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/formulas.hpp"
#include "ir/shapes.hpp"

namespace fusemm {
namespace {

/// As in PyTorch, distances come from differences if neither set has more points than this.
constexpr std::int64_t kFewPoints = 25;

Value norm_of_order(const Value& x, double p, const Dims& axes, bool keepdim) {
  if (p == 0) return ir::with_zero_gradient(sum(ir::promote(x != 0, x.dtype()), axes, keepdim), x);
  const Value total = sum(abs(x), axes, keepdim);
  // A lone element is its own norm, with no power to round or overflow.
  if (p == 1 || element_count(total.shape()) == element_count(x.shape())) return total;
  if (p == 2) return sqrt(ir::flat_at_zero(sum(square(x), axes, keepdim)));
  if (std::isinf(p)) return p > 0 ? amax(abs(x), axes, keepdim) : amin(abs(x), axes, keepdim);
  return pow(ir::flat_at_zero(sum(pow(ir::flat_at_zero(abs(x)), p), axes, keepdim)), 1 / p);
}

Value distances_by_differences(const Value& a, const Value& b, double p) {
  const Value gaps = unsqueeze(a, -2) - unsqueeze(b, -3);
  if (a.size(-1) == 0) return sum(gaps, {-1});
  // Here, unlike in a norm, NaN is not counted but passed on.
  if (p == 0) return ir::with_zero_gradient(sum(detach(minimum(ceil(abs(gaps)), 1)), {-1}), gaps);
  if (!std::isinf(p)) return vector_norm(gaps, p, {-1});
  // Here, unlike in a norm, each of a tie gets the whole gradient.
  const Value widest = amax(abs(gaps), {-1}, true);
  return squeeze(ir::with_gradient(widest, sum(where(abs(gaps) == widest, abs(gaps), 0), {-1}, true)), {-1});
}

/// A point to measure from, so that an offset that all the rows share does not cancel later. A coordinate
/// moves only if its values are within a factor of 2. Then the subtraction is exact, and no outlier can drag
/// the centre away from the other rows, as it would a mean.
Value centre_of(const Value& points) {
  const Value low = amin(points, {-2}, true);
  const Value high = amax(points, {-2}, true);
  const Value is_clustered = high - low < minimum(abs(low), abs(high));
  return where(is_clustered, low + 0.5 * (high - low), 0);
}

Value squared_lengths(const Value& points) {
  return sum(square(ir::promote(points, register_type(points.dtype()))), {-1}, true);
}

/// The operands must be rounded already, so that the lengths are of what the product multiplies.
Value distances_by_product(const Value& a, const Value& b) {
  const DType wide = register_type(a.dtype());
  const Value lengths = squared_lengths(a) + transpose(squared_lengths(b));
  const Value squared = lengths - 2 * ir::promote(matmul(a, transpose(b)), wide);
  const double epsilon =
      wide == DType::f64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  // What is within the sums' rounding error is 0. As a difference, the test fails for an infinite distance.
  const auto k = static_cast<double>(a.size(-1));
  const double truncations = a.dtype() == wide ? 0 : k / 16;
  const double noise = epsilon * (2 + 0.5 * std::sqrt(k) + truncations);
  return ir::promote(sqrt(where(squared - noise * lengths <= 0, 0, squared)), a.dtype());
}

void check_point_sets(const Value& a, const Value& b, double p) {
  ir::require_floating("cdist", a);
  if (a.dtype() != b.dtype()) {
    throw InvalidArgument(text("cdist: the sets are {} and {}, and must have one type: cast one of them",
                               to_string(a.dtype()), to_string(b.dtype())));
  }
  const auto batch = [](const Value& x) { return ir::spliced(x.shape(), x.rank() - 2, 2); };
  if (a.rank() < 2 || b.rank() < 2 || a.size(-1) != b.size(-1) || !ir::try_broadcast(batch(a), batch(b))) {
    throw InvalidArgument(text("cdist: shapes {} and {} must be [..., m, k] and [..., n, k]",
                               to_string(a.shape()), to_string(b.shape())));
  }
  if (!(p >= 0)) throw InvalidArgument(text("cdist: p is {}, and must be at least 0", p));
}

}  // namespace

Value vector_norm(const Value& x, double p, const Dims& axes, bool keepdim) {
  ir::require_floating("a norm", x);
  if (std::isnan(p)) throw InvalidArgument("the order of a norm must not be NaN");
  const Value norm =
      ir::in_registers([&](const Value& wide) { return norm_of_order(wide, p, axes, keepdim); }, x);
  if (p < 0 && element_count(x.shape()) < element_count(norm.shape())) {
    throw InvalidArgument(text("a norm of order {} needs at least one element, and shape {} has none", p,
                               to_string(x.shape())));
  }
  return norm;
}

Value normalize(const Value& x, const Dims& axes, double p, const Value& epsilon) {
  ir::require_floating("normalize", x);
  const auto unit = [&](const Value& wide) {
    return wide / clamp(vector_norm(wide, p, axes, true), epsilon, {});
  };
  return ir::in_registers(unit, x);
}

Value cosine_similarity(const Value& a, const Value& b, std::int64_t axis, const Value& epsilon) {
  ir::require_floating("cosine_similarity", is_floating(a.dtype()) ? a : b);
  const Dims shape = ir::broadcast("cosine_similarity", a.shape(), b.shape());
  const auto unit = [&](const Value& x) {
    // Only the vectors themselves are broadcast, so that each norm is taken once.
    Dims sizes = ir::with_rank(x.shape(), shape.size());
    if (!shape.empty()) sizes[ir::axis_in(shape, axis)] = shape[ir::axis_in(shape, axis)];
    const Value vectors = expand(x, sizes);
    const Value norm = vector_norm(vectors, 2, {axis}, true);
    // PyTorch's gradient does not see the bound.
    return vectors / ir::with_gradient(maximum(norm, epsilon), norm);
  };
  return ir::in_registers([&](const Value& x, const Value& y) { return sum(unit(x) * unit(y), {axis}); }, a,
                          b);
}

Value cdist(const Value& a, const Value& b, double p, DistanceMethod method) {
  check_point_sets(a, b, p);
  const bool are_few = !ir::is_batch_invariant(a) && a.size(-2) <= kFewPoints && b.size(-2) <= kFewPoints;
  const bool multiplies =
      method == DistanceMethod::product || (method == DistanceMethod::automatic && !are_few);
  if (p != 2 || !multiplies || element_count(b.shape()) == 0)
    return ir::in_registers([p](const Value& x, const Value& y) { return distances_by_differences(x, y, p); },
                            a, b);
  // A narrow type would round the centred points again, and its products have digits to spare.
  if (a.dtype() != register_type(a.dtype()))
    return distances_by_product(cast(a, a.dtype()), cast(b, b.dtype()));
  // With the centre from one set alone, a row of the result depends on no other row of `a`.
  const Value centre = detach(centre_of(b));
  return distances_by_product(a - centre, b - centre);
}

}  // namespace fusemm
