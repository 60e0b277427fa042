// The best few elements along an axis.

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/formulas.hpp"
#include "ir/indexing.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {

std::pair<Value, Value> topk(const Value& x, std::int64_t k, std::int64_t axis, bool largest) {
  if (x.dtype() == DType::boolean) throw InvalidArgument("topk does not take bools");
  const Value rows = movedim(ir::at_least_vector(x), {axis}, {-1});
  if (k < 0 || k > rows.size(-1)) {
    throw InvalidArgument(text("topk: k is {}, and must be from 0 to the size of axis {} of shape {}", k,
                               axis, to_string(x.shape())));
  }
  if (k > ir::kMaxTopK) throw Unsupported(text("topk: k is {}, past the limit of {}", k, ir::kMaxTopK));
  if (x.rank() == 0) return {ir::settled(x), full({}, 0, DType::i64)};

  const int last = rows.rank() - 1;
  const Dims shape = ir::spliced(rows.shape(), last, 1, {k});
  const auto in_place = [&](const Value& found) { return movedim(found, {-1}, {axis}); };
  if (k == 0 || rows.size(-1) == 1)
    return {in_place(slice(rows, last, 0, k)), in_place(full(shape, 0, DType::i64))};
  const Value positions = ir::make(
      {.op = ir::Op::topk_positions, .dtype = DType::i64, .shape = shape, .attributes = {largest ? 1 : 0}},
      {rows});
  return {in_place(ir::gather_along(rows, {last, positions})), in_place(positions)};
}

}  // namespace fusemm
