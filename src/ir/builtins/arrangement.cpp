// Repeats, shifts, padding, diagonals, and the stacks that raise their pieces' rank.
#include <algorithm>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builtins/table.hpp"
#include "ir/formulas.hpp"
#include "ir/shapes.hpp"

namespace fusemm::ir {
namespace {

Outcome call_repeat(Args a) {
  if (a.dims(1).size() < a.value(0).rank()) {
    throw InvalidArgument(text("repeat: {} must have a count for each axis of shape {}", to_string(a.dims(1)),
                               to_string(a.value(0).shape())));
  }
  return repeat(a.value(0), a.dims(1));
}

Outcome call_repeat_interleave(Args a) {
  if (!a.has(1) || a.is<Value>(1))
    throw Unsupported(
        "repeat_interleave takes one integer count: a tensor would make the shape depend on values");
  const std::int64_t axis = a.integer(2, 0);
  const Value result = repeat_interleave(a.has(2) ? a.value(0) : flatten(a.value(0)), a.integer(1), axis);
  if (a.has(3) && a.integer(3) != result.size(axis)) {
    throw InvalidArgument(
        text("repeat_interleave: output_size is {}, and must be {}", a.integer(3), result.size(axis)));
  }
  return result;
}

Outcome call_roll(Args a) {
  const Integers shifts = a.integers(1);
  const Integers axes = a.has(2) ? a.integers(2) : Integers();
  Value x = a.value(0);
  if (axes.empty() && shifts.size() == 1) return reshape(roll(flatten(x), shifts[0], 0), x.shape());
  if (shifts.size() != axes.size())
    throw InvalidArgument(text("roll: {} shifts and {} axes must be as many", shifts.size(), axes.size()));
  for (std::size_t entry = 0; entry < axes.size(); ++entry) x = roll(x, shifts[entry], axes[entry]);
  return x;
}

/// `counts` has a pair for each of the last axes, from the very last one back.
Value padded(Value x, const Integers& counts, Padding mode, const Value& constant) {
  if (counts.size() % 2 != 0 || std::ssize(counts) / 2 > x.rank()) {
    throw InvalidArgument(text("pad: [{}] must have two counts for each of the last axes of shape {}",
                               join(counts, ", "), to_string(x.shape())));
  }
  for (std::int64_t pair = 0; pair < std::ssize(counts) / 2; ++pair)
    x = pad(x, -1 - pair, counts[2 * pair], counts[2 * pair + 1], mode, constant);
  return x;
}

Outcome call_pad(Args a) {
  constexpr std::string_view kModes[] = {"constant", "reflect", "replicate", "circular"};
  const auto mode = static_cast<Padding>(a.has(2) ? find_name("mode", a.word(2), kModes) : 0);
  if (mode != Padding::constant && a.real(3, 0) != 0)
    throw InvalidArgument(text("pad takes no value in the mode '{}'", a.word(2)));
  return padded(a.value(0), a.integers(1), mode, a.value(3, 0));
}

/// Matrices in the last two axes, with the last axis of `x` on a diagonal.
Value on_diagonal(const Value& x, std::int64_t offset) {
  // Even this offset gives too many elements, and is refused with no overflow.
  constexpr std::int64_t kFarthest = std::int64_t{1} << 32;
  const std::int64_t shift = std::clamp(offset, -kFarthest, kFarthest);
  const Value by_column = pad(x, -1, std::max<std::int64_t>(shift, 0), std::max<std::int64_t>(-shift, 0));
  const Value places = arange(by_column.size(-1));
  return masked_fill(unsqueeze(by_column, -2), places - unsqueeze(places, 1) != shift, false);
}

Outcome call_diag_embed(Args a) {
  return movedim(on_diagonal(a.value(0), a.integer(1, 0)), {-2, -1}, {a.integer(2, -2), a.integer(3, -1)});
}

Outcome call_diag(Args a) {
  const Value x = a.value(0);
  if (x.rank() == 1) return on_diagonal(x, a.integer(1, 0));
  if (x.rank() == 2) return diagonal(x, a.integer(1, 0));
  throw InvalidArgument(text("diag takes a vector or a matrix, not shape {}", to_string(x.shape())));
}

Value trace(const Value& x) {
  if (x.rank() != 2) throw InvalidArgument(text("trace takes a matrix, not shape {}", to_string(x.shape())));
  return sum(diagonal(x));
}

Value at_least_matrix(const Value& x) { return reshape(x, with_rank(x.shape(), 2)); }
Value at_least_volume(const Value& x) { return x.rank() < 3 ? unsqueeze(at_least_matrix(x), 2) : x; }
Value at_least_column(const Value& x) { return x.rank() < 2 ? unsqueeze(at_least_vector(x), 1) : x; }

/// Vectors are joined along their only axis.
template <Value (*raise)(const Value&), int axis>
Outcome stacked(Args a) {
  Values pieces = a.values(0);
  for (Value& piece : pieces) piece = raise(piece);
  return cat(pieces, !pieces.empty() && pieces[0].rank() == 1 ? 0 : axis);
}

/// The factor of a pixel shuffle, which must divide the sizes of `axes` of an image `times` times.
std::int64_t pixel_factor(Args a, const Dims& axes, int times) {
  const Value x = a.value(0);
  const std::int64_t factor = a.integer(1);
  const auto divides = [&](std::int64_t axis) {
    return x.size(axis) % factor == 0 && (times == 1 || x.size(axis) / factor % factor == 0);
  };
  if (x.rank() < 3 || factor < 1 || !std::all_of(axes.begin(), axes.end(), divides)) {
    throw InvalidArgument(
        text("cannot shuffle the pixels of shape {} by a factor of {}: it must divide the sizes",
             to_string(x.shape()), factor));
  }
  return factor;
}

Outcome call_pixel_shuffle(Args a) {
  const Value x = a.value(0);
  const std::int64_t factor = pixel_factor(a, {-3}, 2);
  const Value cells = unflatten(x, -3, {x.size(-3) / factor / factor, factor, factor});
  return flatten(flatten(movedim(cells, {-4, -3}, {-3, -1}), -2), -3, -2);
}

Outcome call_pixel_unshuffle(Args a) {
  const Value x = a.value(0);
  const std::int64_t factor = pixel_factor(a, {-2, -1}, 1);
  const Value cells =
      unflatten(unflatten(x, -2, {x.size(-2) / factor, factor}), -1, {x.size(-1) / factor, factor});
  return flatten(movedim(cells, {-3, -1}, {-4, -3}), -5, -3);
}

// clang-format off
constexpr Builtin kArrangementTable[] = {
    {"repeat", "input repeats...", call_repeat},
    {"tile", "input|A dims|reps...", FUSEMM_BUILD(repeat(a.value(0), a.dims(1)))},
    {"repeat_interleave", "input repeats dim|axis * output_size", call_repeat_interleave},
    {"roll", "input|a shifts|shift dims|axis", call_roll},
    {"pad", "input pad mode value", call_pad},
    {"constant_pad_nd", "input pad value", FUSEMM_BUILD(padded(a.value(0), a.integers(1), Padding::constant, a.value(2, 0)))},
    {"diagonal", "input|a offset dim1|axis1 dim2|axis2",
     FUSEMM_BUILD(diagonal(a.value(0), a.integer(1, 0), a.integer(2, 0), a.integer(3, 1)))},
    {"diag", "input|v diagonal|k", call_diag},
    {"diag_embed", "input offset dim1 dim2", call_diag_embed},
    {"diagflat", "input|v offset|k", FUSEMM_BUILD(on_diagonal(flatten(a.value(0)), a.integer(1, 0)))},
    {"trace", "input|a", of_one<trace>},
    {"atleast_1d", kOne, of_one<at_least_vector>},
    {"atleast_2d", kOne, of_one<at_least_matrix>},
    {"atleast_3d", kOne, of_one<at_least_volume>},
    {"vstack row_stack", "tensors|tup", stacked<at_least_matrix, 0>},
    {"hstack", "tensors|tup", stacked<at_least_vector, 1>},
    {"dstack", "tensors|tup", stacked<at_least_volume, 2>},
    {"column_stack", "tensors|tup", stacked<at_least_column, 1>},
    {"pixel_shuffle", "input upscale_factor", call_pixel_shuffle},
    {"pixel_unshuffle", "input downscale_factor", call_pixel_unshuffle},
};
// clang-format on

}  // namespace

Builtins arrangement_builtins() { return kArrangementTable; }

}  // namespace fusemm::ir
