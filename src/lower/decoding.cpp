// Turns a problem with quantized arguments into one that the sweep can take.
#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/coded_operand.hpp"
#include "lower/digits.hpp"
#include "lower/passes.hpp"
#include "lower/sources.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::lower {
namespace {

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
  return takes_whole_rows(*operand.form,
                          {operand.start.offset, operand.groups, operand.start.digits, operand.k});
}

/// Whether K runs from row to row, and the operand's last axis through exactly one.
bool runs_down_rows(const OperandView& operand) {
  const auto is_row = [&](const Digit& digit) { return digit.stride % operand.form->padded_k() == 0; };
  Digits across = operand.start.digits;
  std::erase_if(across, is_row);
  return across == normalized({{operand.form->k(), 1}}) && is_row({1, operand.start.offset}) &&
         std::ranges::all_of(joined(operand.groups, operand.k), is_row);
}

/// The quantized argument under the node's layout ops and casts, if those change its type. Only casts that
/// round no more than decoding may are followed.
std::optional<ir::Node> cast_argument(const Problem& problem, ir::NodeId id) {
  constexpr int kLongestChain = 16;
  const DType dtype = problem.graph.nodes[id].dtype;
  for (int length = 0; length < kLongestChain && is_floating(dtype) && bits_of(dtype) >= 16; ++length) {
    const ir::Node& node = problem.graph.nodes[id];
    if (node.op == ir::Op::input)
      return problem.arguments[argument_position(node)].quantized && node.dtype != dtype ? std::optional(node)
                                                                                         : std::nullopt;
    const bool converts = is_conversion(node.op) && node.dtype == dtype;
    if (!converts && !is_strided_view(node)) break;
    id = node.operands[0];
  }
  return std::nullopt;
}

/// Where a quantized operand is cast, as autocast does,
/// drops the cast and has the argument act as the new type.
ir::Graph without_operand_casts(const Problem& problem) {
  const ir::Graph& graph = problem.graph;
  return ir::flattened(ir::rewritten(graph, [&](ir::NodeId id, std::vector<Value> operands) {
    const ir::Node& node = graph.nodes[id];
    for (int side = 0; side < 2 && is_product(node) && node.dtype != DType::f64; ++side) {
      if (std::optional<ir::Node> argument = cast_argument(problem, node.operands[side])) {
        argument->dtype = operands[side].dtype();
        operands[side] = ir::laid_out(graph, node.operands[side], ir::make(*argument));
      }
    }
    return ir::make(node, operands);
  }));
}

/// One operand of a product, and what can be done with it.
struct Side {
  ir::NodeId node = 0;
  OperandView view;  ///< It has a form if it is a quantized argument under layout ops.
  bool is_scaled_later = false;
  bool can_stay_coded = false;
  bool is_transposed = false;  ///< K then runs down its rows.
};

class DecodingRewriter {
 public:
  DecodingRewriter(const Problem& problem, const Capabilities& capabilities, bool transposes)
      : problem_(problem),
        nodes_(problem.graph.nodes),
        capabilities_(capabilities),
        transposes_(transposes) {}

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
      const auto position = argument_position(node);
      const auto& form = problem_.arguments[position].quantized;
      if (form) return values_of(node, *form, position);
    }
    return ir::make(node, operands);
  }

  [[nodiscard]] Value values_of(ir::Node input, const QuantizedForm& form, int position) const {
    const DType dtype = std::exchange(input.dtype, DType::f32);
    const StoredValues stored(form, position);
    if (!capabilities_.decodes_loads) return cast(stored.decoded(), dtype);
    // Even a cast to f32 stays, so that no product or index takes the codes themselves.
    const Value values =
        ir::make({.op = ir::Op::cast, .dtype = dtype, .shape = input.shape}, {ir::make(input)});
    return form.has_column_order ? index_select(values, form.transposed ? -2 : -1, stored.column_order(true))
                                 : values;
  }

  [[nodiscard]] Value product(const ir::Node& node) const {
    const std::array<Side, 2> sides = sides_of(node);
    const std::optional<DType> sum_type = sum_type_of_codes(sides[0], sides[1]);
    const std::array<bool, 2> is_coded =
        sum_type ? std::array{false, false} : choose_coded(sides[0], sides[1]);
    Value sum = sum_type ? sum_of_codes(node, sides, *sum_type) : sum_of(node, sides, is_coded);
    for (int index = 0; index < 2; ++index) {
      const Side& side = sides[index];
      if (const std::optional<Value> scales = scales_after(side, is_coded[index], -1 - index))
        sum = ir::promote(sum, DType::f32) * *scales;
    }
    for (int index = 0; index < 2; ++index) {
      const Side& side = sides[index];
      if (is_coded[index] && side.is_transposed && side.view.form->has_column_order)
        sum = index_select(sum, index - 2, stored(side).column_order(true));
    }
    return ir::promote(sum, node.dtype);
  }

  /// The scales of one side that the program applies to the product.
  [[nodiscard]] std::optional<Value> scales_after(const Side& side, bool is_coded, int k_axis) const {
    if (!side.is_scaled_later) return is_coded ? stored(side).tensor_scale() : std::nullopt;
    const Value scales = stored(side).row_scales();
    return scales.rank() > 0 ? slice(ir::laid_out(problem_.graph, side.node, scales), k_axis, 0, 1) : scales;
  }

  [[nodiscard]] Value sum_of_codes(ir::Node node, const std::array<Side, 2>& sides, DType dtype) const {
    const auto codes = [&](const Side& side) {
      return ir::laid_out(problem_.graph, side.node, stored(side).codes());
    };
    node.dtype = dtype;
    return ir::make(node, {codes(sides[0]), codes(sides[1])});
  }

  [[nodiscard]] Value sum_of(const ir::Node& node, const std::array<Side, 2>& sides,
                             std::array<bool, 2> is_coded) const {
    std::vector operands{operand_of(sides[0], is_coded[0]), operand_of(sides[1], is_coded[1])};
    for (int index = 0; index < 2; ++index) {
      const Side& side = sides[index];
      // The codes lie in their column order, so the other operand is gathered into that order along K.
      if (is_coded[index] && !side.is_transposed && side.view.form->has_column_order)
        operands[1 - index] = index_select(operands[1 - index], index - 2, stored(side).column_order(false));
    }
    if (node.op == ir::Op::grouped_mm) operands.push_back(values_[node.operands[2]]);
    return ir::make(node, operands);
  }

  [[nodiscard]] std::array<Side, 2> sides_of(const ir::Node& node) const {
    const std::array<OperandView, 2> views = unplaced_operands(problem_, node);
    std::array<Side, 2> sides;
    for (int index = 0; index < 2; ++index) {
      Side& side = sides[index] = {node.operands[index], views[index]};
      if (side.view.form == nullptr) continue;
      const bool is_along_rows = runs_along_rows(side.view);
      const Dims& shape = nodes_[side.node].shape;
      side.is_transposed = !is_along_rows && transposes_ && (index == 1 || !side.view.is_grouped) &&
                           runs_down_rows(side.view) &&
                           shape[shape.size() - 2 + index] == side.view.form->k();
      side.can_stay_coded = is_along_rows || side.is_transposed;
      side.is_scaled_later =
          !side.view.is_grouped && leaves_scales_to_program(*side.view.form, !is_along_rows);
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
    return row_length(nodes_[left.node]) <= kLongestIntegerSum ? std::optional(DType::i32) : std::nullopt;
  }

  /// Which sides the main loop decodes: both if it can, or else the larger, which costs more to dequantize.
  [[nodiscard]] std::array<bool, 2> choose_coded(const Side& left, const Side& right) const {
    const auto size = [](const Side& side) { return side.can_stay_coded ? side.view.form->rows() : 0; };
    const bool left_first = !capabilities_.is_batch_invariant && size(left) > size(right);
    for (const auto& [a, b] :
         {std::array{true, true}, {left_first, !left_first}, {!left_first, left_first}}) {
      if (!capabilities_.decodes || (a && !left.can_stay_coded) || (b && !right.can_stay_coded)) continue;
      if (a && b && (left.view.form->has_column_order || right.view.form->has_column_order)) continue;
      if (capabilities_.decodes(as_operand(left, a), as_operand(right, b))) return {a, b};
    }
    return {false, false};
  }

  static Operand as_operand(Side side, bool is_coded) {
    if (!is_coded) side.view.form = nullptr;
    return make_operand(
        side.view,
        {.row = is_coded && side.is_transposed ? normalized({{side.view.form->k(), 1}}) : Digits{}});
  }

  [[nodiscard]] Value operand_of(const Side& side, bool is_coded) const {
    if (is_coded) {
      ir::NodeId id = side.node;
      while (nodes_[id].op != ir::Op::input) id = nodes_[id].operands[0];
      return ir::laid_out(problem_.graph, side.node, ir::make(nodes_[id]));
    }
    if (!side.is_scaled_later) return values_[side.node];
    return ir::laid_out(problem_.graph, side.node, cast(stored(side).codes(), nodes_[side.node].dtype));
  }

  static StoredValues stored(const Side& side) { return {*side.view.form, side.view.buffer.index}; }

  const Problem& problem_;
  const std::vector<ir::Node>& nodes_;
  const Capabilities& capabilities_;
  bool transposes_;
  std::vector<Value> values_;  ///< By node.
};

}  // namespace

void spell_out_decoding(Problem& problem, const Capabilities& capabilities, bool transposes) {
  bool has_codes = false;
  for (Layout& layout : problem.arguments) {
    if (!layout.quantized) continue;
    layout.strides = strides_in_codes(*layout.quantized);
    has_codes = true;
  }
  if (!has_codes) return;
  problem.graph = without_operand_casts(problem);
  problem.graph = DecodingRewriter(problem, capabilities, transposes).run();
}

}  // namespace fusemm::lower
