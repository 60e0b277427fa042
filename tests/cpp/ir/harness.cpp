#include "ir/harness.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "ir/arguments.hpp"
#include "ir/builder.hpp"
#include "ir/graph.hpp"
#include "ir/parse.hpp"

namespace fusemm::ir::harness {
namespace {

Value argument_named(Builder& builder, const std::string& name) {
  const auto parts = split(name, "_");
  const auto dtype = name.find('_') == std::string::npos ? std::nullopt : dtype_named(parts[0]);
  if (!dtype) return builder.scalar(name);
  Dims shape;
  for (const std::string_view digits : split(parts[1], "x")) {
    if (!digits.empty()) shape.push_back(to_number<std::int64_t>(digits).value_or(1));
  }
  return builder.tensor(name, *dtype, shape);
}

Graph parsed_back(const Graph& graph) {
  const ParsedProgram program(to_text(graph));
  Builder builder;
  std::vector<Term> arguments;
  for (const std::string& name : program.argument_names()) {
    const auto input = std::find_if(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
      return node.op == Op::input && node.attributes[0] == std::ssize(arguments);
    });
    arguments.emplace_back(input == graph.nodes.end() ? builder.scalar(name)
                                                      : builder.tensor(name, input->dtype, input->shape));
  }
  return builder.finish(program.evaluate(arguments));
}

bool is_one_of(Op op, std::initializer_list<Op> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

bool is_valid_pointwise(const Node& node, std::vector<Node> operands) {
  if (std::any_of(operands.begin(), operands.end(), [&](const Node& x) { return x.shape != node.shape; }))
    return false;
  if (node.op == Op::promote || node.op == Op::cast) return true;
  if (node.op == Op::where && operands[0].dtype != DType::boolean) return false;
  if (node.op == Op::where) operands.erase(operands.begin());
  const DType registers = register_type(operands[0].dtype);
  if (register_type(operands.back().dtype) != registers) return false;
  if (is_one_of(node.op, {Op::less, Op::less_equal, Op::equal, Op::not_equal}))
    return node.dtype == DType::boolean;
  if (register_type(node.dtype) != registers) return false;
  if (is_floating(registers) || is_one_of(node.op, {Op::where, Op::maximum, Op::minimum})) return true;
  return is_integer(registers) &&
         (needs_integers(node.op) || is_one_of(node.op, {Op::neg, Op::abs, Op::add, Op::sub, Op::mul}));
}

bool is_valid_reduction(const Node& node, const Node& operand) {
  Dims shape = operand.shape;
  for (const std::int64_t axis : node.attributes) shape[axis] = 1;
  const bool position = node.op == Op::argmax || node.op == Op::argmin;
  return shape == node.shape && element_count(operand.shape) > 0 && operand.dtype != DType::boolean &&
         !node.attributes.empty() && std::is_sorted(node.attributes.begin(), node.attributes.end()) &&
         node.dtype == (position ? DType::i64 : operand.dtype);
}

bool is_valid_product(const Node& node, const Node& left, const Node& right) {
  const int rank = node.shape.size();
  if (rank < 2 || left.shape.size() != rank) return false;
  Dims left_shape = node.shape;
  Dims right_shape = node.shape;
  left_shape[rank - 1] = right_shape[rank - 2] = left.shape[rank - 1];
  return left.shape == left_shape && right.shape == right_shape && left.shape[rank - 1] > 0;
}

bool is_valid_layout(const Node& node, const Node& operand) {
  if (node.dtype != operand.dtype) return false;
  if (node.op == Op::reshape) return element_count(node.shape) == element_count(operand.shape);
  if (node.op != Op::slice) return node.shape.size() == operand.shape.size();
  const std::int64_t axis = node.attributes[0];
  const std::int64_t last = node.attributes[1] + (node.shape[axis] - 1) * node.attributes[2];
  return std::min(node.attributes[1], last) >= 0 && std::max(node.attributes[1], last) < operand.shape[axis];
}

bool is_valid(const Node& node, const std::vector<Node>& operands) {
  switch (info(node.op).kind) {
    case OpKind::pointwise: return is_valid_pointwise(node, operands);
    case OpKind::reduction: return is_valid_reduction(node, operands[0]);
    case OpKind::product: return is_valid_product(node, operands[0], operands[1]);
    case OpKind::layout: return is_valid_layout(node, operands[0]);
    case OpKind::indexing:
      return is_integer(operands[1].dtype) && operands[1].shape.size() == node.shape.size();
    case OpKind::quantization: return is_floating(operands[0].dtype);
    case OpKind::annotation: return node.dtype == operands[0].dtype && node.shape == operands[0].shape;
    default: return node.op == Op::input || node.shape.size() == (node.op == Op::arange ? 1 : 0);
  }
}

void require(bool condition, std::string_view fault, const Graph& graph) {
  if (!condition) throw std::logic_error(text("{} in:\n{}", fault, to_text(graph)));
}

}  // namespace

Graph build(std::string_view program) {
  const ParsedProgram parsed(program);
  Builder builder;
  std::vector<Term> arguments;
  for (const std::string& name : parsed.argument_names())
    arguments.emplace_back(argument_named(builder, name));
  Graph graph = builder.finish(parsed.evaluate(arguments));
  check(graph);
  return graph;
}

void check(const Graph& graph) {
  std::set<NodeId> needed(graph.results.begin(), graph.results.end());
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) {
    const Node& node = graph.nodes[id];
    std::vector<Node> operands;
    for (int position = 0; position < info(node.op).operands; ++position) {
      const NodeId operand = node.operands.at(position);
      require(operand < id, "an operand after its user", graph);
      needed.insert(operand);
      operands.push_back(graph.nodes[operand]);
    }
    require(needed.contains(id), "a dead node", graph);
    require(is_valid(node, operands), info(node.op).name, graph);
  }
  try {
    require(parsed_back(graph) == graph, "no round trip", graph);
  } catch (const Error& error) {
    require(false, error.what(), graph);
  }
}

std::string signature(const Graph& graph) {
  return join(graph.results, " ", [&](NodeId id) {
    return text("{}{}", to_string(graph.nodes[id].dtype), to_string(graph.nodes[id].shape));
  });
}

std::string operations(const Graph& graph) {
  std::vector<bool> uniform;
  std::vector<std::string_view> names;
  for (const Node& node : graph.nodes) {
    const bool broadcast = node.op == Op::reshape || node.op == Op::expand;
    uniform.push_back(broadcast ? uniform[node.operands[0]]
                                : node.op == Op::constant || node.op == Op::scalar);
    if (!uniform.back() && node.op != Op::input) names.push_back(info(node.op).name);
  }
  return join(names, " ");
}

std::string refusal(std::string_view program) {
  try {
    build(program);
    return "";
  } catch (const InvalidArgument& error) {
    return text("InvalidArgument: {}", error.what());
  } catch (const Unsupported& error) {
    return text("Unsupported: {}", error.what());
  }
}

}  // namespace fusemm::ir::harness
