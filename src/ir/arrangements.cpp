// Repeats, shifts, padding and diagonals, from the layout primitives.
#include <algorithm>
#include <vector>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/shapes.hpp"

namespace fusemm {
namespace {

/// Broadcasts along a new axis at `place`, and merges that with its neighbour, `axis`.
Value with_copies(const Value& x, int axis, int place, std::int64_t count) {
  if (count < 0) throw InvalidArgument(text("cannot repeat {} times: a count must be at least 0", count));
  if (count == 1) return x;
  return flatten(expand(unsqueeze(x, place), ir::spliced(x.shape(), place, 0, {count})), axis, axis + 1);
}

enum class AxisEnd { front, back };

/// The `count` elements that go beside one end of `x`.
Value margin_at(AxisEnd end, const Value& x, int axis, std::int64_t count, Padding mode,
                const Value& constant) {
  const Dims shape = ir::spliced(x.shape(), axis, 1, {count});
  if (mode == Padding::constant) return full(shape, constant, x.dtype());
  const std::int64_t size = x.size(axis);
  const std::int64_t needed = mode == Padding::replicate ? 1 : count;
  if (needed > (mode == Padding::reflect ? size - 1 : size)) {
    throw InvalidArgument(text("pad: axis {} of shape {} is too short to give {} elements of padding", axis,
                               to_string(x.shape()), count));
  }
  const auto run = [&](std::int64_t start) { return slice(x, axis, start, start + needed); };
  if (mode == Padding::replicate) return expand(run(end == AxisEnd::front ? 0 : size - 1), shape);
  if (mode == Padding::circular) return run(end == AxisEnd::front ? size - count : 0);
  return slice(run(end == AxisEnd::front ? 1 : size - 1 - count), axis, {}, {}, -1);
}

}  // namespace

Value repeat(const Value& x, const Dims& counts) {
  const Dims all_counts = ir::with_rank(counts, x.rank());
  Value tiled = reshape(x, ir::with_rank(x.shape(), counts.size()));
  for (int axis = 0; axis < tiled.rank(); ++axis) tiled = with_copies(tiled, axis, axis, all_counts[axis]);
  return tiled;
}

Value repeat_interleave(const Value& x, std::int64_t count, std::int64_t axis) {
  const int position = ir::axis_in(x.shape(), axis);
  return with_copies(x, position, position + 1, count);
}

Value roll(const Value& x, std::int64_t shift, std::int64_t axis) {
  const std::int64_t size = x.size(axis);
  if (size == 0 || shift % size == 0) return x;
  const std::int64_t first = -(shift % size);
  return cat({slice(x, axis, first, {}), slice(x, axis, 0, first)}, axis);
}

Value pad(const Value& x, std::int64_t axis, std::int64_t before, std::int64_t after, Padding mode,
          const Value& constant) {
  const int position = ir::axis_in(x.shape(), axis);
  const std::int64_t size = x.size(position);
  if (before < -size || after < -size ||
      size + std::min<std::int64_t>(before, 0) < -std::min<std::int64_t>(after, 0)) {
    throw InvalidArgument(text("pad: {} and {} drop more than axis {} of shape {} has", before, after, axis,
                               to_string(x.shape())));
  }
  const Value kept =
      slice(x, position, std::max<std::int64_t>(-before, 0), size + std::min<std::int64_t>(after, 0));
  // As in PyTorch, only a circle is closed after the cut.
  const Value& source = mode == Padding::circular ? kept : x;
  std::vector<Value> pieces;
  if (before > 0) pieces.push_back(margin_at(AxisEnd::front, source, position, before, mode, constant));
  pieces.push_back(kept);
  if (after > 0) pieces.push_back(margin_at(AxisEnd::back, source, position, after, mode, constant));
  return cat(pieces, position);
}

Value diagonal(const Value& x, std::int64_t offset, std::int64_t axis0, std::int64_t axis1) {
  const Value matrices = movedim(x, {axis0, axis1}, {-2, -1});
  const std::int64_t rows = matrices.size(-2);
  const std::int64_t columns = matrices.size(-1);
  const std::int64_t first_row = -std::clamp<std::int64_t>(offset, -rows, 0);
  const std::int64_t first_column = std::clamp<std::int64_t>(offset, 0, columns);
  const std::int64_t count = std::min(rows - first_row, columns - first_column);
  const std::int64_t start = first_row * columns + first_column;
  return slice(flatten(matrices, -2), -1, start, start + count * (columns + 1), columns + 1);
}

Value eye(std::int64_t rows, std::int64_t columns, DType dtype) {
  element_count({rows, columns});
  return cast(unsqueeze(arange(rows), 1) == arange(columns), dtype);
}

}  // namespace fusemm
