// Sources, and the operations that only move elements.
#include <algorithm>
#include <cmath>
#include <span>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

using ir::Op;

/// Leaves room for the sums that index maps form.
constexpr std::int64_t kMaxIndex = std::int64_t{1} << 60;

/// One layout node that does to `x` what two of a kind in a row would.
Value merged_layout(Op op, const Value& x, const Dims& shape) {
  const ir::Node& last = ir::inside(x).node;
  const Value source = last.op == op && !ir::is_detach(last) ? ir::inside(x).operand(0) : ir::settled(x);
  return source.shape() == shape ? source
                                 : ir::make({.op = op, .dtype = source.dtype(), .shape = shape}, {source});
}

/// `sizes` with its -1, if it has one, chosen so that they multiply to `count`.
std::optional<Dims> inferred(Dims sizes, std::int64_t count) {
  auto* unknown = std::find(sizes.begin(), sizes.end(), -1);
  if (unknown != sizes.end()) *unknown = 1;
  if (std::any_of(sizes.begin(), sizes.end(), [](std::int64_t size) { return size < 0; }))
    return std::nullopt;
  if (unknown != sizes.end()) {
    const std::int64_t known = element_count(sizes);
    if (known == 0) return std::nullopt;
    *unknown = count / known;
  }
  return element_count(sizes) == count ? std::optional(sizes) : std::nullopt;
}

/// A balanced tree, so that equal pieces give equal halves.
Value joined(std::span<const Value> pieces, int axis) {
  if (pieces.size() == 1) return pieces[0];
  const Value front = joined(pieces.first(pieces.size() / 2), axis);
  const Value back = joined(pieces.subspan(pieces.size() / 2), axis);
  if (front.size(axis) == 0) return ir::with_zero_gradient(back, front);
  if (back.size(axis) == 0) return ir::with_zero_gradient(front, back);
  Dims shape = front.shape();
  if (__builtin_add_overflow(shape[axis], back.size(axis), &shape[axis])) {
    throw InvalidArgument("cat: the result has more elements than 63 bits can count");
  }
  return ir::make({.op = Op::concat, .dtype = front.dtype(), .shape = shape, .attributes = {axis}},
                  {front, back});
}

}  // namespace

Value arange(std::int64_t start, std::int64_t stop, std::int64_t step) {
  const ir::Progression range = ir::range_of(start, stop, step);
  const std::int64_t last = range.start + (range.count - 1) * range.step;
  if (std::min(range.start, last) < -kMaxIndex || std::max(range.start, last) > kMaxIndex) {
    throw InvalidArgument(text("arange from {} to {} is past the limit of 2**60 in size", start, stop));
  }
  return ir::make({.op = Op::arange,
                   .dtype = DType::i64,
                   .shape = {range.count},
                   .attributes = {range.start, range.step}});
}

Value arange(std::int64_t stop) { return arange(0, stop); }

Value arange(double start, double stop, double step, DType dtype) {
  const double count = std::ceil((stop - start) / step);
  if (!std::isfinite(step) || !(std::abs(count) <= kMaxIndex)) {
    throw InvalidArgument(
        text("arange from {} to {} in steps of {} must be finite, with at most 2**60 elements", start, stop,
             step));
  }
  if (!is_floating(dtype))
    throw Unsupported(text("arange of floats needs a floating type, not {}", to_string(dtype)));
  const Value positions = arange(static_cast<std::int64_t>(count));
  // Whole numbers are exact in f32, and so keep f64 out of the kernel.
  constexpr double kLargestWhole = 1 << 23;
  const bool is_whole = start == std::floor(start) && step == std::floor(step) &&
                        std::max({std::abs(start), std::abs(stop), std::abs(step)}) <= kLargestWhole;
  return cast(start + step * cast(positions, is_whole ? DType::f32 : DType::f64), dtype);
}

Value full(const Dims& shape, const Value& number, DType dtype) {
  element_count(shape);
  return expand(ir::converted(number, dtype), shape);
}

// As a reshape, it costs nothing and only differentiation needs to know it.
Value detach(const Value& x) {
  if (ir::is_weak(x) || !is_floating(x.dtype()) || ir::is_detach(ir::inside(x).node)) return x;
  return ir::make(
      {.op = Op::reshape, .dtype = x.dtype(), .shape = x.shape(), .attributes = {ir::mark::kDetached}}, {x});
}

Value reshape(const Value& x, const Dims& shape) {
  const std::int64_t count = element_count(x.shape());
  const auto sizes = inferred(shape, count);
  if (!sizes) {
    throw InvalidArgument(
        text("cannot reshape {} to {}: the sizes must multiply to {}, with at most one left open as -1",
             to_string(x.shape()), to_string(shape), count));
  }
  return merged_layout(Op::reshape, x, *sizes);
}

Value flatten(const Value& x, std::int64_t first_axis, std::int64_t last_axis) {
  const Dims shape = ir::with_rank(x.shape(), 1);
  const int first = ir::axis_in(shape, first_axis);
  const int last = ir::axis_in(shape, last_axis);
  if (first > last) {
    throw InvalidArgument(text("flatten: axis {} of shape {} must not come after axis {}", first_axis,
                               to_string(shape), last_axis));
  }
  const Dims merged(std::span(shape.begin() + first, shape.begin() + last + 1));
  return reshape(x, ir::spliced(shape, first, merged.size(), {element_count(merged)}));
}

Value unflatten(const Value& x, std::int64_t axis, const Dims& sizes) {
  const auto digits = inferred(sizes, x.size(axis));
  if (!digits) {
    throw InvalidArgument(text("cannot unflatten axis {} of shape {} to {}: the sizes must multiply to {}",
                               axis, to_string(x.shape()), to_string(sizes), x.size(axis)));
  }
  return reshape(x, ir::spliced(x.shape(), ir::axis_in(x.shape(), axis), 1, *digits));
}

Value unsqueeze(const Value& x, std::int64_t axis) {
  return reshape(x, ir::spliced(x.shape(), ir::axis_in(x.shape(), axis, 1), 0, {1}));
}

Value squeeze(const Value& x, const Dims& axes) {
  const Dims chosen = ir::axes_in(ir::with_rank(x.shape(), 1), axes);
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) != 1 || !(chosen.empty() || ir::contains(chosen, axis))) shape.push_back(x.size(axis));
  }
  return reshape(x, shape);
}

Value permute(const Value& x, const Dims& axes) {
  if (axes.size() != x.rank()) {
    throw InvalidArgument(
        text("permute: {} must name each axis of shape {} once", to_string(axes), to_string(x.shape())));
  }
  Dims order = ir::axes_in(x.shape(), axes);
  const ir::Expression& source = ir::inside(x);
  if (source.node.op == Op::permute) {
    for (std::int64_t& axis : order) axis = source.node.attributes[axis];
    return permute(source.operand(0), order);
  }
  if (order == ir::all_axes(x.rank())) return ir::settled(x);
  Dims shape;
  for (const std::int64_t axis : order) shape.push_back(x.size(axis));
  return ir::make({.op = Op::permute, .dtype = x.dtype(), .shape = shape, .attributes = order}, {x});
}

Value transpose(const Value& x, std::int64_t axis0, std::int64_t axis1) {
  Dims order = ir::all_axes(x.rank());
  std::swap(order[ir::axis_in(x.shape(), axis0)], order[ir::axis_in(x.shape(), axis1)]);
  return permute(x, order);
}

Value movedim(const Value& x, const Dims& sources, const Dims& destinations) {
  if (sources.size() != destinations.size()) {
    throw InvalidArgument(text("movedim: sources {} and destinations {} must be as many", to_string(sources),
                               to_string(destinations)));
  }
  const Dims from = ir::axes_in(x.shape(), sources);
  const Dims to = ir::axes_in(x.shape(), destinations);
  Dims order = ir::all_axes(x.rank());
  for (int move = 0; move < from.size(); ++move) order[to[move]] = from[move];
  int next = 0;
  for (int place = 0; place < x.rank(); ++place) {
    if (ir::contains(to, place)) continue;
    while (ir::contains(from, next)) ++next;
    order[place] = next++;
  }
  return permute(x, order);
}

Value expand(const Value& x, const Dims& shape) {
  const Dims padded = ir::with_rank(x.shape(), shape.size());
  Dims sizes = shape;
  bool fits = padded.size() == sizes.size();
  for (int axis = 0; fits && axis < sizes.size(); ++axis) {
    if (sizes[axis] == -1 && axis >= sizes.size() - x.rank()) sizes[axis] = padded[axis];
    fits = sizes[axis] == padded[axis] || (padded[axis] == 1 && sizes[axis] >= 0);
  }
  if (!fits) {
    throw InvalidArgument(text("cannot expand {} to {}: only axes of size 1 grow, and new axes go in front",
                               to_string(x.shape()), to_string(shape)));
  }
  return merged_layout(Op::expand, reshape(x, padded), sizes);
}

Value slice(const Value& x, std::int64_t axis, std::optional<std::int64_t> start,
            std::optional<std::int64_t> stop, std::int64_t step) {
  Dims shape = x.shape();
  const int position = ir::axis_in(shape, axis);
  const ir::Progression taken = ir::slice_of(shape[position], start, stop, step);
  if (taken.count == shape[position] && taken.step == 1) return x;
  shape[position] = taken.count;
  return ir::make({.op = Op::slice,
                   .dtype = x.dtype(),
                   .shape = shape,
                   .attributes = {position, taken.start, taken.step}},
                  {x});
}

Value select(const Value& x, std::int64_t axis, std::int64_t index) {
  const std::int64_t position = ir::index_in(x.size(axis), index);
  return squeeze(slice(x, axis, position, position + 1), {axis});
}

std::vector<Value> split(const Value& x, const std::vector<std::int64_t>& sizes, std::int64_t axis) {
  ir::check_piece_count(std::ssize(sizes));
  std::vector<Value> pieces;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > x.size(axis) - start) break;
    pieces.push_back(slice(x, axis, start, start + size));
    start += size;
  }
  if (pieces.size() != sizes.size() || start != x.size(axis)) {
    throw InvalidArgument(text("cannot split axis {} of shape {} into [{}]: the sizes must add up to {}",
                               axis, to_string(x.shape()), join(sizes, ", "), x.size(axis)));
  }
  return pieces;
}

std::vector<Value> chunk(const Value& x, std::int64_t count, std::int64_t axis) {
  if (count < 1) throw InvalidArgument(text("chunk: the count is {}, and must be at least 1", count));
  const std::int64_t size = x.size(axis);
  ir::check_piece_count(size == 0 ? count : std::min(count, size));
  if (size == 0) return split(x, std::vector<std::int64_t>(count, 0), axis);
  const std::int64_t each = (size - 1) / count + 1;
  std::vector<std::int64_t> sizes;
  for (std::int64_t left = size; left > 0; left -= each) sizes.push_back(std::min(each, left));
  return split(x, sizes, axis);
}

std::vector<Value> unbind(const Value& x, std::int64_t axis) {
  ir::check_piece_count(x.size(axis));
  std::vector<Value> pieces;
  for (std::int64_t index = 0; index < x.size(axis); ++index) pieces.push_back(select(x, axis, index));
  return pieces;
}

Value cat(const std::vector<Value>& pieces, std::int64_t axis) {
  if (pieces.empty()) throw InvalidArgument("cat needs at least one piece");
  ir::check_piece_count(std::ssize(pieces));
  const Dims first = pieces[0].shape();
  const int position = ir::axis_in(first, axis);
  DType dtype = pieces[0].dtype();
  for (const Value& piece : pieces) {
    if (piece.rank() != first.size() ||
        ir::spliced(piece.shape(), position, 1) != ir::spliced(first, position, 1)) {
      throw InvalidArgument(text("cat: shapes {} and {} must be equal but for axis {}", to_string(first),
                                 to_string(piece.shape()), axis));
    }
    dtype = ir::common_type(dtype, piece.dtype());
  }
  std::vector<Value> promoted = pieces;
  for (Value& piece : promoted) piece = ir::promote(piece, dtype);
  return joined(promoted, position);
}

Value stack(const std::vector<Value>& pieces, std::int64_t axis) {
  if (pieces.empty()) throw InvalidArgument("stack needs at least one piece");
  std::vector<Value> raised;
  for (const Value& piece : pieces) {
    if (piece.shape() != pieces[0].shape()) {
      throw InvalidArgument(text("stack: shapes {} and {} must be equal", to_string(pieces[0].shape()),
                                 to_string(piece.shape())));
    }
    raised.push_back(unsqueeze(piece, axis));
  }
  return cat(raised, axis);
}

}  // namespace fusemm
