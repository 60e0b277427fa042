#include "lower/quantized.hpp"

#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/digits.hpp"
#include "lower/stored_values.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

/// The most int8 products whose sum always fits an int32.
constexpr std::int64_t kLongestIntegerSum = (std::int64_t{1} << 17) - 1;

/// Whether a row's codes can be multiplied as they are, and the sum scaled.
bool scales_after_sum(const QuantizedForm& form) { return form.groups() == 1 && !form.has_zero_points; }

Dims strides_in_codes(const QuantizedForm& form) {
  const int last = form.shape.size() - 1;
  Dims padded = form.shape;
  padded[last] = form.padded_depth();
  Dims strides = contiguous_strides(padded);
  if (form.transposed) std::swap(strides[last - 1], strides[last]);
  return strides;
}

/// Whether K runs through exactly one row, wherever in the product.
bool runs_along_rows(const Operand& operand) {
  const auto is_row = [&](std::int64_t codes) { return codes % operand.form->padded_depth() == 0; };
  const Digits& digits = operand.start.digits;
  return operand.depth == normalized({{operand.form->depth(), 1}}) && is_row(operand.start.offset) &&
         std::all_of(digits.begin(), digits.end(), [&](const Digit& digit) { return is_row(digit.stride); });
}

/// One operand of a product, and what can be done with it.
struct Side {
  ir::NodeId node = 0;
  int position = 0;                     ///< Of its argument, if it has a form.
  const QuantizedForm* form = nullptr;  ///< Null unless it is a quantized argument under layout ops.
  bool is_scaled_later = false;
  bool can_stay_coded = false;
};

class Rewriter {
 public:
  Rewriter(const Problem& problem, const Limits& limits)
      : in_codes_(problem), nodes_(problem.graph.nodes), limits_(limits) {
    for (Layout& layout : in_codes_.arguments) {
      if (layout.quantized) layout.strides = strides_in_codes(*layout.quantized);
    }
  }

  Problem run() {
    const std::vector<Value> results =
        ir::rewritten(in_codes_.graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
          return values_.emplace_back(rewrite(nodes_[id], operands));
        });
    Problem rewritten{ir::flattened(results), {}, in_codes_.results};
    for (const Layout& layout : in_codes_.arguments) {
      rewritten.arguments.push_back(layout.quantized ? Layout{.strides = {1}} : layout);
    }
    for (const Layout& layout : in_codes_.arguments) rewritten.arguments.push_back(layout);
    return rewritten;
  }

 private:
  [[nodiscard]] Value rewrite(const ir::Node& node, std::span<const Value> operands) const {
    if (node.op == ir::Op::matmul && node.dtype != DType::f64) return product(node);
    if (node.op == ir::Op::input && element_count(node.shape) > 0) {
      const auto position = static_cast<int>(node.attributes[0]);
      const auto& form = in_codes_.arguments[position].quantized;
      if (form) return cast(StoredValues(*form, position).decoded(), node.dtype);
    }
    return ir::make(node, operands);
  }

  [[nodiscard]] Value product(const ir::Node& node) const {
    const std::array<Side, 2> sides = sides_of(node);
    Value sum = sum_of(node, sides);
    for (int index = 0; index < 2; ++index) {
      const Side& side = sides[index];
      if (!side.is_scaled_later) continue;
      Value scales = stored(side).row_scales();
      if (scales.rank() > 0) scales = slice(laid_out(side.node, scales), -1 - index, 0, 1);
      sum = ir::promote(sum, DType::f32) * scales;
    }
    return ir::promote(sum, node.dtype);
  }

  [[nodiscard]] Value sum_of(ir::Node node, const std::array<Side, 2>& sides) const {
    const auto& [left, right] = sides;
    if (const auto dtype = sum_type_of_codes(left, right)) {
      node.dtype = *dtype;
      return ir::make(
          node, {laid_out(left.node, stored(left).codes()), laid_out(right.node, stored(right).codes())});
    }
    const auto [left_is_coded, right_is_coded] = choose_coded(left, right);
    return ir::make(node, {operand_of(left, left_is_coded), operand_of(right, right_is_coded)});
  }

  [[nodiscard]] std::array<Side, 2> sides_of(const ir::Node& node) const {
    const auto operands = product_operands(in_codes_, node, [&](ir::NodeId id, int /*axis*/) {
      return StoredNode{{Buffer::Kind::temporary}, contiguous_strides(nodes_[id].shape)};
    });
    std::array<Side, 2> sides;
    for (int index = 0; index < 2; ++index) {
      const Operand& operand = operands[index];
      Side& side = sides[index] = {node.operands[index], operand.buffer.index, operand.form};
      if (side.form == nullptr) continue;
      side.can_stay_coded = runs_along_rows(operand);
      side.is_scaled_later = scales_after_sum(*side.form) &&
                             (side.can_stay_coded || side.form->block.kind == BlockShape::Kind::tensor);
    }
    return sides;
  }

  /// Nothing, unless the codes are the operands of a plain int8 or fp8 product.
  [[nodiscard]] std::optional<DType> sum_type_of_codes(const Side& left, const Side& right) const {
    const auto is_byte = [](const Side& side) {
      return side.is_scaled_later && bits_of(side.form->type) == 8;
    };
    if (!is_byte(left) || !is_byte(right)) return std::nullopt;
    if (is_integer(left.form->type) != is_integer(right.form->type)) return std::nullopt;
    if (!is_integer(left.form->type)) return DType::f32;
    const Dims& shape = nodes_[left.node].shape;
    return shape[shape.size() - 1] <= kLongestIntegerSum ? std::optional(DType::i32) : std::nullopt;
  }

  /// Both if they can be; otherwise the larger, which costs more to dequantize.
  [[nodiscard]] std::array<bool, 2> choose_coded(const Side& left, const Side& right) const {
    const auto size = [](const Side& side) { return side.can_stay_coded ? side.form->rows() : 0; };
    const bool left_first = size(left) > size(right);
    for (const auto& [a, b] :
         {std::array{true, true}, {left_first, !left_first}, {!left_first, left_first}}) {
      if (!limits_.decodes || (a && !left.can_stay_coded) || (b && !right.can_stay_coded)) continue;
      if (limits_.decodes(type_of(left, a), type_of(right, b))) return {a, b};
    }
    return {false, false};
  }

  [[nodiscard]] OperandType type_of(const Side& side, bool is_coded) const {
    const DType dtype = nodes_[side.node].dtype;
    if (!is_coded) return {dtype};
    return {dtype, side.form->type, side.form->group(), !side.is_scaled_later, side.form->has_zero_points};
  }

  [[nodiscard]] Value operand_of(const Side& side, bool is_coded) const {
    if (is_coded) {
      ir::NodeId id = side.node;
      while (nodes_[id].op != ir::Op::input) id = nodes_[id].operands[0];
      ir::Node stand_in = nodes_[id];
      stand_in.attributes[0] += std::ssize(in_codes_.arguments);
      return laid_out(side.node, ir::make(stand_in));
    }
    if (!side.is_scaled_later) return values_[side.node];
    return laid_out(side.node, cast(stored(side).codes(), nodes_[side.node].dtype));
  }

  static StoredValues stored(const Side& side) { return {*side.form, side.position}; }

  /// The layout ops that lead from an input to the node, applied to `source` instead.
  [[nodiscard]] Value laid_out(ir::NodeId id, const Value& source) const {
    ir::Node node = nodes_[id];
    if (node.op == ir::Op::input) return source;
    node.dtype = source.dtype();
    return ir::make(node, {laid_out(node.operands[0], source)});
  }

  Problem in_codes_;  ///< With strides that count codes.
  const std::vector<ir::Node>& nodes_;
  const Limits& limits_;
  std::vector<Value> values_;  ///< By node.
};

/// The same rows in a part of the buffer that starts at `offset`, and whose rows are `pitch` apart.
IndexMap rows_in_part(IndexMap map, const QuantizedForm& form, std::int64_t offset, std::int64_t pitch,
                      Digit column) {
  const auto rescale = [&](std::int64_t codes) { return codes / form.padded_depth() * pitch; };
  map.offset = offset + rescale(map.offset);
  for (Digits* axis : {&map.batch, &map.row}) {
    for (Digit& digit : *axis) digit.stride = rescale(digit.stride);
  }
  map.column = normalized({column});
  return map;
}

/// Points a stand-in's access at the codes, and says how to read them.
Coding code_operand(Access& operand, const Problem& problem) {
  operand.buffer.index -= static_cast<int>(problem.arguments.size());
  const QuantizedForm& form = problem.arguments[operand.buffer.index].quantized.value();
  const auto table_at = [&](std::int64_t byte) {
    return Access{
        operand.buffer, DType::f32,
        rows_in_part(operand.map, form, byte / bytes_of(DType::f32), 1, {form.groups(), form.padded_rows()})};
  };
  Coding coding{form.type, operand.dtype, form.group()};
  if (!scales_after_sum(form)) coding.scales = table_at(form.scales_at());
  if (form.has_zero_points) coding.zero_points = table_at(form.zero_points_at());
  operand.dtype = DType::u8;
  operand.map = rows_in_part(operand.map, form, 0, form.row_bytes(), {form.row_bytes(), 1});
  return coding;
}

}  // namespace

Problem with_explicit_decoding(const Problem& problem, const Limits& limits) {
  return Rewriter(problem, limits).run();
}

bool replace_stand_ins(Pipeline& pipeline, const Problem& problem) {
  const auto is_stand_in = [&](const Access& access) {
    return access.buffer.kind == Buffer::Kind::argument &&
           access.buffer.index >= std::ssize(problem.arguments);
  };
  for (Step& step : pipeline.steps) {
    if (std::any_of(step.loads.begin(), step.loads.end(), is_stand_in)) return false;
    if (!step.product) continue;
    Product& product = *step.product;
    if (is_stand_in(product.left)) product.left_coding = code_operand(product.left, problem);
    for (Access& panel : product.panels) {
      if (is_stand_in(panel)) product.panel_codings.push_back(code_operand(panel, problem));
    }
  }
  return true;
}

}  // namespace fusemm::lower
