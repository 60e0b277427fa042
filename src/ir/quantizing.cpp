#include "ir/quantizing.hpp"

#include "core/dtype.hpp"
#include "core/quantized_blocks.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/expression.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

Value with_role(const Value& quantized, ir::QuantizedAs role, DType dtype, const Dims& shape) {
  ir::Node node = ir::inside(quantized).node;
  node.attributes[0] = static_cast<int>(role);
  node.dtype = dtype;
  node.shape = shape;
  return ir::make(node, {ir::inside(quantized).operand(0)});
}

}  // namespace

QuantizedForm ir::form_of(const Node& quantize, const Dims& shape) {
  const Dims& given = quantize.attributes;
  return {static_cast<CodeType>(given[1]),
          shape,
          {static_cast<BlockShape::Kind>(given[3]), given[4], given[5]},
          static_cast<ScaleType>(given[2])};
}

Value ir::as_result(const Value& x) {
  const Node& node = inside(x).node;
  if (!is_quantized_as(node, QuantizedAs::tensor)) return x;
  return with_role(x, QuantizedAs::memory, DType::u8, {form_of(node, node.shape).bytes()});
}

Value quantize(const Value& x, CodeType type, const BlockShape& block, ScaleType scale_type) {
  const Value tensor = ir::settled(x);
  quantization::check_form({type, tensor.shape(), block, scale_type}, tensor.dtype());
  const bool is_tile = block.kind == BlockShape::Kind::tile;
  return ir::make({.op = ir::Op::quantize,
                   .dtype = tensor.dtype(),
                   .shape = tensor.shape(),
                   .attributes = {static_cast<int>(ir::QuantizedAs::tensor), static_cast<int>(type),
                                  static_cast<int>(scale_type), static_cast<int>(block.kind),
                                  is_tile ? block.rows : 1, is_tile ? block.columns : 1}},
                  {tensor});
}

Value dequantize(const Value& quantized) {
  const ir::Expression& given = ir::inside(quantized);
  if (element_count(quantized.shape()) == 0) return ir::filled(quantized.shape(), DType::f32);
  if (given.node.op == ir::Op::permute) return permute(dequantize(given.operand(0)), given.node.attributes);
  if (ir::is_quantized_as(given.node, ir::QuantizedAs::tensor))
    return with_role(quantized, ir::QuantizedAs::values, DType::f32, quantized.shape());
  if (given.node.op != ir::Op::input || !is_floating(quantized.dtype())) {
    throw InvalidArgument(text("dequantize takes a quantized argument or what quantize gives, but got {} {}",
                               to_string(quantized.dtype()), to_string(quantized.shape())));
  }
  return ir::make({.op = ir::Op::dequantize, .dtype = DType::f32, .shape = quantized.shape()}, {quantized});
}

}  // namespace fusemm
