// Views of a tensor, its pieces, and pieces joined.
#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builtins/table.hpp"
#include "ir/shapes.hpp"

namespace fusemm::ir {
namespace {

Value reversed_axes(const Value& x) {
  Dims order = all_axes(x.rank());
  std::reverse(order.begin(), order.end());
  return permute(x, order);
}

Outcome call_transpose(Args a) {
  const Value x = a.value(0);
  if (a.is<Integers>(1) && !a.has(2)) return permute(x, a.dims(1));
  if (a.has(1) || a.has(2)) return transpose(x, a.integer(1), a.integer(2));
  if (x.rank() <= 2) return reversed_axes(x);
  throw InvalidArgument(text("transpose of shape {} needs its two axes, or use mT", to_string(x.shape())));
}

Outcome call_unsqueeze(Args a) {
  Value x = a.value(0);
  Dims places = axes_in(with_rank(x.shape(), x.rank() + a.dims(1).size()), a.dims(1));
  std::sort(places.begin(), places.end());
  for (const std::int64_t place : places) x = unsqueeze(x, place);
  return x;
}

Outcome call_flip(Args a) {
  Value x = a.value(0);
  for (const std::int64_t axis : a.has(1) ? axes_in(x.shape(), a.dims(1)) : all_axes(x.rank())) {
    x = slice(x, axis, std::nullopt, std::nullopt, -1);
  }
  return x;
}

Outcome call_narrow(Args a) {
  const std::int64_t size = a.value(0).size(a.integer(1));
  const std::int64_t start = a.integer(2) == size ? size : index_in(size, a.integer(2));
  const std::int64_t length = a.integer(3);
  if (length < 0 || length > size - start) {
    throw InvalidArgument(
        text("narrow: {} elements from {} on do not fit a size of {}", length, start, size));
  }
  return slice(a.value(0), a.integer(1), start, start + length);
}

Integers repeated(std::int64_t count, std::int64_t size) {
  check_piece_count(count);
  Integers sizes(count, size);
  return sizes;
}

Outcome call_split(Args a) {
  const Value x = a.value(0);
  const std::int64_t axis = a.integer(2, 0);
  if (!a.is<std::int64_t>(1)) return split(x, a.integers(1), axis);
  const std::int64_t each = a.integer(1);
  if (each < 1) throw InvalidArgument(text("split: the size is {}, and must be at least 1", each));
  Integers sizes = repeated(x.size(axis) / each, each);
  if (sizes.empty() || x.size(axis) % each != 0) sizes.push_back(x.size(axis) % each);
  return split(x, sizes, axis);
}

Outcome call_tensor_split(Args a) {
  const Value x = a.value(0);
  const std::int64_t axis = a.integer(2, 0);
  if (a.is<std::int64_t>(1)) {
    const std::int64_t count = a.integer(1);
    if (count < 1)
      throw InvalidArgument(text("tensor_split: the count is {}, and must be at least 1", count));
    Integers sizes = repeated(count, x.size(axis) / count);
    for (std::int64_t longer = 0; longer < x.size(axis) % count; ++longer) ++sizes[longer];
    return split(x, sizes, axis);
  }
  Values pieces;
  std::int64_t start = 0;
  for (const std::int64_t stop : a.integers(1))
    pieces.push_back(slice(x, axis, std::exchange(start, stop), stop));
  pieces.push_back(slice(x, axis, start, std::nullopt));
  return pieces;
}

// clang-format off
constexpr Builtin kLayoutTable[] = {
    {"contiguous clone copy ascontiguousarray", "input|a", of_one<itself>},
    {"reshape view", "input|a shape|size|newshape...", FUSEMM_BUILD(reshape(a.value(0), a.dims(1)))},
    {"reshape_as view_as", "input other", FUSEMM_BUILD(reshape(a.value(0), a.value(1).shape()))},
    {"flatten", "input start_dim end_dim", FUSEMM_BUILD(flatten(a.value(0), a.integer(1, 0), a.integer(2, -1)))},
    {"ravel", "input|a", FUSEMM_BUILD(flatten(a.value(0)))},
    {"unflatten", "input dim|axis sizes", FUSEMM_BUILD(unflatten(a.value(0), a.integer(1), a.dims(2)))},
    {"unsqueeze expand_dims", "input|a dim|axis", call_unsqueeze},
    {"squeeze", "input|a dim|axis...", FUSEMM_BUILD(squeeze(a.value(0), a.axes(1)))},
    {"permute permute_dims", "input|a dims|axes...", FUSEMM_BUILD(permute(a.value(0), a.dims(1)))},
    {"transpose swapdims", "input|a dim0|axes dim1", call_transpose},
    {"swapaxes", "input|a axis1 axis2", FUSEMM_BUILD(transpose(a.value(0), a.integer(1), a.integer(2)))},
    {"T t", kOne, of_one<reversed_axes>},
    {"mT matrix_transpose", kOne, FUSEMM_BUILD(transpose(a.value(0)))},
    {"movedim moveaxis", "input|a source destination", FUSEMM_BUILD(movedim(a.value(0), a.dims(1), a.dims(2)))},
    {"expand broadcast_to", "input|array size|shape...", FUSEMM_BUILD(expand(a.value(0), a.dims(1)))},
    {"expand_as", "input other", FUSEMM_BUILD(expand(a.value(0), a.value(1).shape()))},
    {"slice", "input|x dim|axis start stop|end step",
     FUSEMM_BUILD(slice(a.value(0), a.integer(1), a.optional_integer(2), a.optional_integer(3), a.integer(4, 1)))},
    {"select", "input|x dim|axis index", FUSEMM_BUILD(select(a.value(0), a.integer(1), a.integer(2)))},
    {"narrow", "input dim|axis start length", call_narrow},
    {"flip", "input|m dims|axis...", call_flip},
    {"fliplr", "input|m", FUSEMM_BUILD(slice(a.value(0), 1, {}, {}, -1))},
    {"flipud", "input|m", FUSEMM_BUILD(slice(a.value(0), 0, {}, {}, -1))},
    {"chunk", "input chunks dim|axis", FUSEMM_BUILD(chunk(a.value(0), a.integer(1), a.integer(2, 0)))},
    {"split split_with_sizes", "tensor|input split_size_or_sections|split_size|split_sizes dim|axis", call_split},
    {"tensor_split array_split", "input|ary indices_or_sections|sections|indices dim|axis", call_tensor_split},
    {"unbind unstack", "input|x dim|axis", FUSEMM_BUILD(unbind(a.value(0), a.integer(1, 0)))},
    {"cat concat concatenate", "tensors|arrays dim|axis", FUSEMM_BUILD(cat(a.values(0), a.integer(1, 0)))},
    {"stack", "tensors|arrays dim|axis", FUSEMM_BUILD(stack(a.values(0), a.integer(1, 0)))},
};
// clang-format on

}  // namespace

Builtins layout_builtins() { return kLayoutTable; }

}  // namespace fusemm::ir
