// Turns a problem with quantized arguments into one that the sweep can take.
#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/digits.hpp"
#include "lower/passes.hpp"
#include "lower/sources.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::lower {
namespace {

/// The most int8 products whose sum always fits an int32.
constexpr std::int64_t kLongestIntegerSum = (std::int64_t{1} << 17) - 1;

Dims strides_in_codes(const QuantizedForm& form) {
  const int last = form.shape.size() - 1;
  Dims padded = form.shape;
  padded[last] = form.padded_k();
  Dims strides = contiguous_strides(padded);
  if (form.transposed) std::swap(strides[last - 1], strides[last]);
  return strides;
}

/// Whether K runs through exactly one row, wherever in the product.
bool runs_along_rows(const OperandView& operand) {
  const auto is_row = [&](std::int64_t codes) { return codes % operand.form->padded_k() == 0; };
  return operand.k == normalized({{operand.form->k(), 1}}) && is_row(operand.start.offset) &&
         std::ranges::all_of(joined(operand.groups, operand.start.digits), is_row, &Digit::stride);
}

/// One operand of a product, and what can be done with it.
struct Side {
  ir::NodeId node = 0;
  OperandView view;  ///< It has a form if it is a quantized argument under layout ops.
  bool is_scaled_later = false;
  bool can_stay_coded = false;
};

class Rewriter {
 public:
  Rewriter(const Problem& problem, const Limits& limits)
      : problem_(problem), nodes_(problem.graph.nodes), limits_(limits) {}

  ir::Graph run() {
    return ir::flattened(
        ir::rewritten(problem_.graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
          return values_.emplace_back(rewrite(nodes_[id], operands));
        }));
  }

 private:
  [[nodiscard]] Value rewrite(const ir::Node& node, std::span<const Value> operands) const {
    if (is_product(node) && !groups_split_k(node) && node.dtype != DType::f64) return product(node);
    if (node.op == ir::Op::input && element_count(node.shape) > 0) {
      const auto position = static_cast<int>(node.attributes[0]);
      const auto& form = problem_.arguments[position].quantized;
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
    std::vector operands{operand_of(left, left_is_coded), operand_of(right, right_is_coded)};
    if (node.op == ir::Op::grouped_mm) operands.push_back(values_[node.operands[2]]);
    return ir::make(node, operands);
  }

  [[nodiscard]] std::array<Side, 2> sides_of(const ir::Node& node) const {
    const auto segments = product_operands(problem_, node, [&](ir::NodeId id, DType /*dtype*/, int /*axis*/) {
      return StoredNode{{Buffer::Kind::temporary}, contiguous_strides(nodes_[id].shape)};
    });
    std::array<Side, 2> sides;
    for (int index = 0; index < 2; ++index) {
      Side& side = sides[index] = {node.operands[index], segments.front().operands[index]};
      if (side.view.form == nullptr) continue;
      side.can_stay_coded = runs_along_rows(side.view);
      side.is_scaled_later = !side.view.is_grouped && side.view.form->scales_whole_rows() &&
                             (side.can_stay_coded || side.view.form->block.kind == BlockShape::Kind::tensor);
    }
    return sides;
  }

  /// Nothing, unless the codes are the operands of a plain int8 or fp8 product.
  [[nodiscard]] std::optional<DType> sum_type_of_codes(const Side& left, const Side& right) const {
    const auto is_byte = [](const Side& side) {
      return side.is_scaled_later && bits_of(side.view.form->type) == 8;
    };
    if (!is_byte(left) || !is_byte(right)) return std::nullopt;
    if (is_integer(left.view.form->type) != is_integer(right.view.form->type)) return std::nullopt;
    if (!is_integer(left.view.form->type)) return DType::f32;
    const Dims& shape = nodes_[left.node].shape;
    return shape[shape.size() - 1] <= kLongestIntegerSum ? std::optional(DType::i32) : std::nullopt;
  }

  /// Both if they can be; otherwise the larger, which costs more to dequantize.
  [[nodiscard]] std::array<bool, 2> choose_coded(const Side& left, const Side& right) const {
    const auto size = [](const Side& side) { return side.can_stay_coded ? side.view.form->rows() : 0; };
    const bool left_first = !limits_.is_batch_invariant && size(left) > size(right);
    for (const auto& [a, b] :
         {std::array{true, true}, {left_first, !left_first}, {!left_first, left_first}}) {
      if (!limits_.decodes || (a && !left.can_stay_coded) || (b && !right.can_stay_coded)) continue;
      if (limits_.decodes(as_operand(left, a), as_operand(right, b))) return {a, b};
    }
    return {false, false};
  }

  static Operand as_operand(Side side, bool is_coded) {
    if (!is_coded) side.view.form = nullptr;
    return make_operand(side.view, {});
  }

  [[nodiscard]] Value operand_of(const Side& side, bool is_coded) const {
    if (is_coded) {
      ir::NodeId id = side.node;
      while (nodes_[id].op != ir::Op::input) id = nodes_[id].operands[0];
      return laid_out(side.node, ir::make(nodes_[id]));
    }
    if (!side.is_scaled_later) return values_[side.node];
    return laid_out(side.node, cast(stored(side).codes(), nodes_[side.node].dtype));
  }

  static StoredValues stored(const Side& side) { return {*side.view.form, side.view.buffer.index}; }

  /// The layout ops that lead from an input to the node, applied to `source` instead.
  [[nodiscard]] Value laid_out(ir::NodeId id, const Value& source) const {
    ir::Node node = nodes_[id];
    if (node.op == ir::Op::input) return source;
    node.dtype = source.dtype();
    return ir::make(node, {laid_out(node.operands[0], source)});
  }

  const Problem& problem_;
  const std::vector<ir::Node>& nodes_;
  const Limits& limits_;
  std::vector<Value> values_;  ///< By node.
};

}  // namespace

void spell_out_decoding(Problem& problem, const Limits& limits) {
  bool has_codes = false;
  for (Layout& layout : problem.arguments) {
    if (!layout.quantized) continue;
    layout.strides = strides_in_codes(*layout.quantized);
    has_codes = true;
  }
  if (has_codes) problem.graph = Rewriter(problem, limits).run();
}

}  // namespace fusemm::lower
