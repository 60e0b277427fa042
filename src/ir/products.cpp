#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/annotations.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/indexing.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

DType product_type(DType a, DType b) {
  const auto is_fp8 = [](DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; };
  if (is_fp8(a) && is_fp8(b)) return DType::f32;
  if (a != b) {
    throw InvalidArgument(text("matmul: the operands are {} and {}, and must have one type: cast one of them",
                               to_string(a), to_string(b)));
  }
  if (is_floating(a)) return a;
  if (a == DType::i8) return DType::i32;
  throw Unsupported(text("matmul does not take {}: operands are int8 or of a floating type", to_string(a)));
}

Dims batch_of(const Value& matrix) { return ir::spliced(matrix.shape(), matrix.rank() - 2, 2); }

[[noreturn]] void refuse_shapes(const Value& a, const Value& b, std::string_view rule) {
  throw InvalidArgument(
      text("matmul: shapes {} and {} do not fit: {}", to_string(a.shape()), to_string(b.shape()), rule));
}

}  // namespace

Value matmul(const Value& a, const Value& b) {
  if (a.rank() == 0 || b.rank() == 0) refuse_shapes(a, b, "each operand needs an axis");
  const Value left = a.rank() == 1 ? unsqueeze(a, 0) : a;
  const Value right = b.rank() == 1 ? unsqueeze(b, 1) : b;
  const std::int64_t m = left.size(-2);
  const std::int64_t k = left.size(-1);
  const std::int64_t n = right.size(-1);
  if (k != right.size(-2))
    refuse_shapes(a, b, text("the inner sizes, {} and {}, must be equal", k, right.size(-2)));
  const auto batch = ir::try_broadcast(batch_of(left), batch_of(right));
  if (!batch) refuse_shapes(a, b, "batch sizes must be equal or 1");

  const auto batched = [&](const Dims& last) { return ir::spliced(last, 0, 0, *batch); };
  const DType dtype = product_type(a.dtype(), b.dtype());
  const Value product =
      k == 0 ? ir::with_zero_gradient(ir::with_zero_gradient(ir::filled(batched({m, n}), dtype), a), b)
             : ir::make({.op = ir::Op::matmul, .dtype = dtype, .shape = batched({m, n})},
                        {expand(left, batched({m, k})), expand(right, batched({k, n}))});
  Dims shape = *batch;
  if (a.rank() > 1) shape.push_back(m);
  if (b.rank() > 1) shape.push_back(n);
  return reshape(product, shape);
}

Value grouped_mm(const Value& a, const Value& b, const Value& offsets) {
  const auto require = [&](bool holds, std::string_view rule) {
    if (holds) return;
    throw InvalidArgument(text("grouped_mm: shapes {} and {} with offsets of shape {} do not fit: {}",
                               to_string(a.shape()), to_string(b.shape()), to_string(offsets.shape()), rule));
  };
  require(std::min(a.rank(), b.rank()) == 2 && std::max(a.rank(), b.rank()) <= 3,
          "one operand has rank 2, and the other rank 2 or 3");
  require(a.size(-1) == b.size(-2), "the inner sizes must be equal");
  const Value& stacked = a.rank() == 3 ? a : b;
  require(offsets.rank() == 1 && (stacked.rank() == 2 || stacked.size(0) == offsets.size(0)),
          "offsets is a vector with one end for each group");
  if (a.rank() == 3) return transpose(grouped_mm(transpose(b), transpose(a), offsets));
  const Value ends = ir::as_index("grouped_mm", offsets);
  const DType dtype = product_type(a.dtype(), b.dtype());
  Dims shape{a.size(0), b.size(-1)};
  if (b.rank() == 2) shape = ir::spliced(shape, 0, 0, {ends.size(0)});
  if (a.size(1) == 0 || ends.size(0) == 0)
    return ir::with_zero_gradient(ir::with_zero_gradient(ir::filled(shape, dtype), a), b);
  return ir::make({.op = ir::Op::grouped_mm, .dtype = dtype, .shape = shape}, {a, b, ends});
}

Value linear(const Value& x, const Value& weight, const std::optional<Value>& bias) {
  const Value product = matmul(x, weight.rank() < 2 ? weight : transpose(weight));
  return bias ? product + *bias : product;
}

Value addmm(const Value& c, const Value& a, const Value& b, const Value& alpha, const Value& beta) {
  const Value product = alpha * matmul(a, b);
  const Value addend = beta * ir::widened_for(c, ir::result_type(product, c));
  if (ir::try_broadcast(addend.shape(), product.shape()) != product.shape()) {
    throw InvalidArgument(text("addmm: c has shape {}, which must broadcast to the product's, {}",
                               to_string(addend.shape()), to_string(product.shape())));
  }
  const auto literal = ir::literal_of(beta);
  if (!literal) return product + where(beta == 0, false, addend);
  if (literal->real != 0 || literal->integer != 0) return product + addend;
  return ir::with_zero_gradient(ir::promote(product, ir::result_type(product, addend)), c);
}

}  // namespace fusemm
