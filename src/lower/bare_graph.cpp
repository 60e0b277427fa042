// Drops what only differentiation needs.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

/// The least f32 that rounds to `bound` or above.
double first_to_reach(double bound, DType dtype) {
  // The bits of magnitudes are in the order of their values.
  const auto at = [](std::int64_t place) {
    const auto magnitude = std::bit_cast<float>(static_cast<std::int32_t>(std::abs(place)));
    return place < 0 ? -magnitude : magnitude;
  };
  std::int64_t high = std::bit_cast<std::int32_t>(std::numeric_limits<float>::infinity());
  for (std::int64_t low = -high; low < high;) {
    const std::int64_t middle = low + (high - low) / 2;
    if (convert({.real = at(middle)}, DType::f32, dtype).real >= bound) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return at(high);
}

/// Turns round(x) < bound into x < another bound. Rounding keeps order, so the two tests agree.
void move_bound(Op op, std::vector<Value>& operands) {
  for (const int side : {0, 1}) {
    const auto bound = ir::literal_of(operands[1 - side]);
    const ir::Expression& outer = ir::inside(operands[side]);
    const Value rounded = outer.node.op == Op::promote ? outer.operand(0) : operands[side];
    if (!bound || std::isnan(bound->real) || !ir::is_as_stored(ir::inside(rounded).node)) continue;
    const Value unrounded = ir::inside(rounded).operand(0);
    const auto is_in_f32 = [](const Value& x) { return register_type(x.dtype()) == DType::f32; };
    if (!is_in_f32(unrounded) || !is_in_f32(rounded) || !is_in_f32(operands[side])) continue;
    const double sign = (op == Op::less) == (side == 0) ? 1 : -1;
    const double moved = sign * first_to_reach(sign * bound->real, rounded.dtype());
    operands[side] = unrounded;
    operands[1 - side] = ir::filled(unrounded.shape(), unrounded.dtype(), {.real = moved});
    return;
  }
}

}  // namespace

std::optional<ir::Graph> bare_graph(const ir::Graph& graph) {
  const auto may_go = [](const ir::Node& node) {
    return ir::info(node.op).kind == ir::OpKind::annotation || ir::is_as_stored(node);
  };
  if (std::none_of(graph.nodes.begin(), graph.nodes.end(), may_go)) return std::nullopt;
  ir::Graph bare = ir::flattened(ir::rewritten(graph, [&](ir::NodeId id, std::vector<Value> operands) {
    const ir::Node& node = graph.nodes[id];
    if (ir::info(node.op).kind == ir::OpKind::annotation) return operands[0];
    // An annotation may have hidden a factor of 1.
    if (node.op == Op::mul) return operands[0] * operands[1];
    if (node.op == Op::less || node.op == Op::less_equal) move_bound(node.op, operands);
    return ir::make(node, operands);
  }));
  bare.argument_names = graph.argument_names;
  return bare;
}

}  // namespace fusemm::lower
