#include "ir/expression.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/annotations.hpp"
#include "ir/fold.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

DType exact_type(const Expression& expression) {
  const Node& node = expression.node;
  const DType registers = register_type(node.dtype);
  // `as_stored` comes after its users are built, and must not change them when the graph's text is parsed.
  if (node.op == Op::input || node.op == Op::scatter_along || (node.op == Op::cast && !is_as_stored(node)))
    return node.dtype;
  const OpKind kind = info(node.op).kind;
  const bool only_moves = kind == OpKind::layout || kind == OpKind::annotation || node.op == Op::gather_along;
  if (node.op != Op::promote && !only_moves) return registers;
  const DType inherited = expression.operands[0]->exact;
  if (node.op == Op::concat && expression.operands[1]->exact != inherited) return registers;
  return holds(registers, inherited) ? inherited : registers;
}

Expression linked(const Node& node, std::span<const Value> operands) {
  Expression expression;
  expression.node = node;
  expression.weak = info(node.op).kind == OpKind::pointwise && !is_conversion(node.op);
  auto* slot = expression.operands.begin();
  for (const Value& value : operands) {
    const Expression& operand = inside(value);
    if (!expression.trace) expression.trace = operand.trace;
    check_trace(value, expression.trace.get());
    expression.weak &= operand.weak;
    expression.depth = std::max(expression.depth, literal_of(value) ? 1 : operand.depth + 1);
    *slot++ = Expression::of(value);
  }
  // Refusing here stops a runaway loop long before its graph would be finished.
  if (expression.depth > kMaxNodes) refuse_size();
  expression.exact = exact_type(expression);
  return expression;
}

Value number(DType dtype, Literal literal) { return with_weakness(filled({}, dtype, literal), true); }

}  // namespace

Expression::~Expression() {
  std::vector<std::shared_ptr<const Expression>> orphans;
  const auto adopt = [&orphans](const Expression& parent) {
    for (auto& operand : parent.operands) {
      if (operand.use_count() == 1) orphans.push_back(std::move(operand));
      operand.reset();
    }
  };
  adopt(*this);
  while (!orphans.empty()) {
    const auto orphan = std::move(orphans.back());
    orphans.pop_back();
    adopt(*orphan);
  }
}

Value make(const Node& node, std::span<const Value> operands) {
  const Expression expression = linked(node, operands);
  if (info(node.op).kind == OpKind::annotation || node.op == Op::quantize) return expression.to_value();
  if (element_count(node.shape) == 0 && node.op != Op::input) {
    Value empty = filled(node.shape, node.dtype);
    for (const Value& operand : operands)
      empty = is_detach(node) ? empty : with_zero_gradient(empty, operand);
    return empty;
  }
  if (is_strided_view(node)) {
    if (const auto literal = literal_of(*operands.begin())) return filled(node.shape, node.dtype, *literal);
  }
  if (expression.weak && std::all_of(operands.begin(), operands.end(), literal_of)) {
    std::array<Literal, 3> literals;
    std::transform(operands.begin(), operands.end(), literals.begin(),
                   [](const Value& operand) { return inside(operand).node.literal; });
    return number(node.dtype, fold(node.op, is_floating(operands.back().dtype()), literals));
  }
  return expression.to_value();
}

std::vector<Value> rewritten(const Graph& graph, const Rewrite& rewrite) {
  std::vector<Value> values;
  const auto values_at = [&values](std::span<const NodeId> ids) {
    std::vector<Value> found;
    for (const NodeId id : ids) found.push_back(values[id]);
    return found;
  };
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id)
    values.push_back(rewrite(id, values_at(operands_of(graph.nodes[id]))));
  return values_at(graph.results);
}

Value laid_out(const Graph& graph, NodeId id, const Value& x, std::optional<NodeId> source) {
  Node node = graph.nodes[id];
  if (id == source || node.op == Op::input) return x;
  Value operand = laid_out(graph, node.operands[0], x, source);
  if (info(node.op).kind != OpKind::layout) return operand;
  node.dtype = x.dtype();
  return make(node, {operand});
}

std::vector<Value> values_of(const Graph& graph) {
  std::vector<Value> values;
  rewritten(graph, [&](NodeId id, const std::vector<Value>& operands) {
    return values.emplace_back(make(graph.nodes[id], operands));
  });
  return values;
}

Value filled(const Dims& shape, DType dtype, Literal literal) {
  element_count(shape);
  // The text form has one spelling for NaN.
  if (std::isnan(literal.real)) literal.real = std::numeric_limits<double>::quiet_NaN();
  Value x = linked({.op = Op::constant, .dtype = dtype, .literal = literal}, {}).to_value();
  const Dims ones = with_rank({}, shape.size());
  if (!shape.empty()) x = linked({.op = Op::reshape, .dtype = dtype, .shape = ones}, {&x, 1}).to_value();
  if (shape != ones) x = linked({.op = Op::expand, .dtype = dtype, .shape = shape}, {&x, 1}).to_value();
  return x;
}

std::optional<Literal> literal_of(const Value& x) {
  const Expression* source = &inside(x);
  if (source->node.op == Op::expand) source = source->operands[0].get();
  if (source->node.op == Op::reshape) source = source->operands[0].get();
  return source->node.op == Op::constant ? std::optional(source->node.literal) : std::nullopt;
}

Value kept(const Value& x) {
  return make({.op = Op::reshape, .dtype = x.dtype(), .shape = x.shape(), .attributes = {mark::kKept}}, {x});
}

Value with_weakness(const Value& x, bool weak) {
  if (inside(x).weak == weak) return x;
  Expression copy = inside(x);
  copy.weak = weak;
  return copy.to_value();
}

void check_trace(const Value& x, const Trace* trace) {
  const Trace* own = inside(x).trace.get();
  if (own == nullptr || (own == trace && own->open)) return;
  throw InvalidArgument(
      text("a traced value of shape {} is used {}: it is valid only inside the one call of the function that "
           "made it",
           to_string(x.shape()), own->open ? "in another trace" : "after its trace has ended"));
}

void refuse_size() { throw InvalidArgument(text("the graph is past the limit of {} nodes", kMaxNodes)); }

}  // namespace fusemm::ir

namespace fusemm {

Value Value::from_number(bool number) { return ir::number(DType::boolean, {.integer = number ? 1 : 0}); }
Value Value::from_number(std::int64_t number) { return ir::number(DType::i64, {.integer = number}); }
Value Value::from_number(double number) { return ir::number(DType::f64, {.real = number}); }

DType Value::dtype() const { return expression_->node.dtype; }
Dims Value::shape() const { return expression_->node.shape; }
int Value::rank() const { return expression_->node.shape.size(); }
std::int64_t Value::size(std::int64_t axis) const { return shape()[ir::axis_in(shape(), axis)]; }

}  // namespace fusemm
