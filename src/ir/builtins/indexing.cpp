// Indexing by tensors, and updates.
#include "ir/indexing.hpp"
#include "core/dtype.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/builtins/table.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

/// Of a primitive whose index is its second parameter, and whose last two are `axis` and `wraps`.
AxisIndex axis_index(Args a, int axis) { return {a.integer(axis), a.value(1), a.flag(axis + 1)}; }

/// From `indices`, which is the second parameter, and `axes` and `position`.
TensorSubscript subscript_of(Args a, int axes) {
  const Values indices = a.values(1);
  return {a.has(axes) ? a.dims(axes) : all_axes(static_cast<int>(indices.size())), indices,
          a.optional_integer(axes + 1)};
}

Outcome call_take_along_dim(Args a) {
  if (a.has(2)) return take_along_dim(a.value(0), a.value(1), a.integer(2));
  return take_along_dim(flatten(a.value(0)), flatten(a.value(1)), 0);
}

Outcome call_take(Args a) {
  return index(a.has(2) ? a.value(0) : flatten(a.value(0)), TensorSubscript{{a.integer(2, 0)}, {a.value(1)}});
}

Outcome call_embedding(Args a) {
  if (a.has(3) || a.flag(5) || a.flag(6))
    throw Unsupported("embedding takes no max_norm, scale_grad_by_freq or sparse");
  const Value rows = embedding(a.value(0), a.value(1));
  if (!a.has(2)) return rows;
  const Value is_padding = unsqueeze(a.value(0), -1) == index_in(a.value(1).size(0), a.integer(2));
  return with_gradient(rows, where(is_padding, 0, rows));
}

Outcome call_index_fill(Args a) {
  const Value x = a.value(0);
  const TensorSubscript places{{a.integer(1)}, {flatten(a.value(2))}};
  Value filled = index_put(x, places, a.value(3), false);
  if (!is_floating(x.dtype()) || literal_of(a.value(3))) return filled;
  // Unlike in index_put, a repeated index gives the value its gradient only once.
  const Value is_filled = index_put(full(x.shape(), false, DType::boolean), places, true, false);
  return with_gradient(filled, where(is_filled, assignable(a.value(3), x.dtype(), x.shape()), x));
}

// clang-format off
constexpr Builtin kIndexingTable[] = {
    {"index", "input indices * axes position", FUSEMM_BUILD(index(a.value(0), subscript_of(a, 2)))},
    {"index_put", "input indices values accumulate * axes position",
     FUSEMM_BUILD(index_put(a.value(0), subscript_of(a, 4), a.value(2), a.flag(3)))},
    {"index_select", "input dim|axis index", FUSEMM_BUILD(index_select(a.value(0), a.integer(1), a.value(2)))},
    {"gather", "input dim|axis index", FUSEMM_BUILD(gather(a.value(0), a.integer(1), a.value(2)))},
    {"take_along_dim take_along_axis", "input|arr indices dim|axis", call_take_along_dim},
    {"take", "input|a index|indices axis", call_take},
    {"embedding", "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse", call_embedding},
    {"one_hot", "input|tensor num_classes", FUSEMM_BUILD(one_hot(a.value(0), a.integer(1, -1)))},
    {"index_copy", "input dim|axis index source|tensor", FUSEMM_BUILD(index_copy(a.value(0), a.integer(1), a.value(2), a.value(3)))},
    {"index_add", "input dim|axis index source|tensor * alpha",
     FUSEMM_BUILD(index_add(a.value(0), a.integer(1), a.value(2), a.value(3) * a.value(4, true)))},
    {"index_fill", "input dim|axis index value", call_index_fill},
    {"scatter", "input dim|axis index src|value", FUSEMM_BUILD(scatter(a.value(0), a.integer(1), a.value(2), a.value(3)))},
    {"scatter_add", "input dim|axis index src", FUSEMM_BUILD(scatter_add(a.value(0), a.integer(1), a.value(2), a.value(3)))},
    {"gather_along", "x index axis wraps", FUSEMM_BUILD(gather_along(a.value(0), axis_index(a, 2)))},
    {"scatter_along", "x index values axis wraps", FUSEMM_BUILD(scatter_along(a.value(0), axis_index(a, 3), a.value(2)))},
    {"sum_along", "values index size axis wraps", FUSEMM_BUILD(sum_along(a.value(0), axis_index(a, 3), a.integer(2)))},
    {"assign", "input values", FUSEMM_BUILD(with_zero_gradient(assignable(a.value(1), a.value(0).dtype(), a.value(0).shape()), a.value(0)))},
    {"update", "argument value", of_two<update>},
};
// clang-format on

}  // namespace

Builtins indexing_builtins() { return kIndexingTable; }

}  // namespace fusemm::ir
