// Matrix products and contractions.
#include <algorithm>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/builtins/table.hpp"
#include "ir/formulas.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

Value outer(const Value& a, const Value& b) { return unsqueeze(flatten(a), 1) * flatten(b); }

Outcome call_product(Args a) {
  const Value product = matmul(a.value(0), a.value(1));
  return a.has(2) ? cast(product, a.dtype(2)) : product;
}

Outcome call_grouped_mm(Args a) {
  if (a.has(3)) throw Unsupported("grouped_mm takes no bias: add it to the product");
  const bool is_batched = !a.has(2) && a.value(0).rank() == 3 && a.value(1).rank() == 3;
  const Value product =
      is_batched ? matmul(a.value(0), a.value(1)) : grouped_mm(a.value(0), a.value(1), a.value(2));
  return a.has(4) ? cast(product, a.dtype(4)) : product;
}

/// The batches are part of K.
Outcome call_addbmm(Args a) {
  const Value left = a.value(1);
  const Value right = a.value(2);
  if (left.rank() != 3 || right.rank() != 3 || left.size(0) != right.size(0) ||
      left.size(2) != right.size(1)) {
    throw InvalidArgument(text("addbmm: shapes {} and {} must be [b, m, k] and [b, k, n]",
                               to_string(left.shape()), to_string(right.shape())));
  }
  return addmm(a.value(0), flatten(transpose(left, 0, 1), 1), flatten(right, 0, 1), a.value(3, 1),
               a.value(4, 1));
}

Outcome call_addr(Args a) {
  const DType dtype = result_type({at_least_vector(a.value(0)), a.value(1), a.value(2)});
  if (!is_floating(dtype)) throw Unsupported(text("addr takes a floating type, not {}", to_string(dtype)));
  const Value product = einsum("i,j->ij", {promote(a.value(1), dtype), a.value(2)}) * a.value(3, 1);
  const Value addend = expand(promote(a.value(0), dtype), product.shape());
  const Value beta = a.value(4, 1);
  return promote(product + beta * where(beta == 0, 0, addend), dtype);
}

Outcome call_einsum(Args a) { return einsum(a.word(0), a.is<Value>(1) ? Values{a.value(1)} : a.values(1)); }

/// It takes the axes of each operand, or how many of the last of one meet the first of the other.
Outcome call_tensordot(Args a) {
  const Value left = a.value(0);
  const Value right = a.value(1);
  if (a.has(3)) return tensordot(left, right, a.dims(2), a.dims(3));
  const std::int64_t count = a.integer(2, 2);
  if (const int most = std::min(left.rank(), right.rank()); count < 0 || count > most)
    throw InvalidArgument(text("tensordot: the count of axes is {}, and must be from 0 to {}", count, most));
  const int paired = static_cast<int>(count);
  return tensordot(left, right, spliced(all_axes(left.rank()), 0, left.rank() - paired), all_axes(paired));
}

Value inner(const Value& a, const Value& b) {
  if (a.rank() == 0 || b.rank() == 0) return a * b;
  if (a.size(-1) != b.size(-1)) {
    throw InvalidArgument(
        text("inner: shapes {} and {} must end in one size", to_string(a.shape()), to_string(b.shape())));
  }
  return tensordot(a, b, {-1}, {-1});
}

Outcome call_vecdot(Args a) {
  const Value terms = a.value(0) * a.value(1);
  return converted(sum(terms, {a.integer(2, -1)}), terms.dtype());
}

Value kron(const Value& a, const Value& b) {
  const Dims blocks = with_rank(a.shape(), b.rank());
  const Dims block = with_rank(b.shape(), a.rank());
  Value factors = reshape(a, blocks);
  for (int axis = 0; axis < block.size(); ++axis) factors = repeat_interleave(factors, block[axis], axis);
  return factors * repeat(b, blocks);
}

/// The text form reads some of these names as types.
std::string name_at(Args a, int index) {
  if (!a.is<DType>(index)) return a.word(index);
  return std::string(a.dtype(index) == DType::i8 ? "int8" : to_string(a.dtype(index)));
}

Outcome call_quantize(Args a) {
  const std::string block = a.is<std::string>(2) ? a.word(2) : join(a.integers(2), "x");
  return quantize(a.value(0), parse_code_type(name_at(a, 1)), parse_block_shape(block),
                  a.has(3) ? parse_scale_type(name_at(a, 3)) : ScaleType::f32);
}

// clang-format off
constexpr Builtin kProductTable[] = {
    {"matmul mm bmm mv dot vdot", "input|x1 other|mat2|vec|x2 out_dtype", call_product},
    {"linear", "input weight bias", FUSEMM_BUILD(linear(a.value(0), a.value(1), a.optional_value(2)))},
    {"addmm baddbmm addmv", "input mat1|batch1|mat mat2|batch2|vec * alpha beta",
     FUSEMM_BUILD(addmm(a.value(0), a.value(1), a.value(2), a.value(3, 1), a.value(4, 1)))},
    {"addbmm", "input batch1 batch2 * alpha beta", call_addbmm},
    {"addr", "input vec1 vec2 * alpha beta", call_addr},
    {"outer", "input|a vec2|b", of_two<outer>},
    {"inner", "input|a other|b", of_two<inner>},
    {"vecdot", "x|x1 y|x2 * dim|axis", call_vecdot},
    {"kron", "input|a other|b", of_two<kron>},
    {"einsum", "equation operands...", call_einsum},
    {"tensordot", "a b dims|axes other_dims", call_tensordot},
    {"grouped_mm _grouped_mm", "a|mat_a|input b|mat_b|mat2 offsets|offs bias out_dtype", call_grouped_mm},
    {"quantize", "t type block scale_dtype", call_quantize},
    {"dequantize", "q", of_one<dequantize>},
};
// clang-format on

}  // namespace

Builtins product_builtins() { return kProductTable; }

}  // namespace fusemm::ir
