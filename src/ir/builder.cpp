#include "ir/builder.hpp"

#include <functional>
#include <limits>
#include <unordered_map>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/expression.hpp"
#include "ir/quantizing.hpp"
#include "ir/roundings.hpp"
#include "ir/types.hpp"
#include "ir/updates.hpp"

namespace fusemm::ir {
namespace {

struct NodeHash {
  std::size_t operator()(const Node& node) const {
    std::size_t hash = std::hash<double>()(node.literal.real);
    const auto mix = [&hash](std::int64_t word) {
      hash = (hash ^ static_cast<std::size_t>(word)) * 0x100000001b3;
    };
    mix(static_cast<int>(node.op));
    mix(static_cast<int>(node.dtype));
    mix(node.literal.integer);
    for (const NodeId operand : node.operands) mix(operand);
    for (const std::int64_t size : node.shape) mix(size);
    for (const std::int64_t attribute : node.attributes) mix(attribute);
    return hash;
  }
};

/// Numbers nodes depth first from the results. So the graph depends on what a function computes, and not on
/// the order in which it did so.
class Flattener {
 public:
  explicit Flattener(int limit) : limit_(limit) {}

  /// Expressions are known by address, so the results must outlive the call.
  Graph graph_of(const std::vector<Value>& results) {
    Graph graph;
    for (const Value& result : results) graph.results.push_back(add(result));
    graph.nodes = std::move(nodes_);
    return graph;
  }

 private:
  NodeId add(const Value& root) {
    std::vector<Value> path = {root};
    while (!path.empty()) {
      if (const auto operand = first_unnumbered_operand(inside(path.back()))) {
        path.push_back(*operand);
      } else {
        number(path.back());
        path.pop_back();
      }
    }
    return ids_.at(&inside(root));
  }

  [[nodiscard]] std::optional<Value> first_unnumbered_operand(const Expression& expression) const {
    for (int position = 0; position < info(expression.node.op).operands; ++position) {
      if (!ids_.contains(expression.operands.at(position).get())) return expression.operand(position);
    }
    return std::nullopt;
  }

  void number(const Value& value) {
    const Expression& expression = inside(value);
    Node node = expression.node;
    for (int position = 0; position < info(node.op).operands; ++position) {
      node.operands.at(position) = ids_.at(expression.operands.at(position).get());
    }
    const auto [entry, fresh] = distinct_.try_emplace(node, static_cast<NodeId>(nodes_.size()));
    ids_[&expression] = entry->second;
    if (!fresh) return;
    nodes_.push_back(node);
    if (!literal_of(value) && !is_as_stored(node) && ++counted_ > limit_) refuse_size();
  }

  int limit_;
  std::vector<Node> nodes_;
  std::unordered_map<const Expression*, NodeId> ids_;
  std::unordered_map<Node, NodeId, NodeHash> distinct_;
  int counted_ = 0;
};

}  // namespace

Builder::Builder(bool is_batch_invariant) : trace_(std::make_shared<Trace>()) {
  trace_->is_batch_invariant = is_batch_invariant;
}
Builder::~Builder() { trace_->open = false; }

Value Builder::tensor(const std::string& name, DType dtype, const Dims& shape) {
  element_count(shape);
  return argument(name, {.op = Op::input, .dtype = dtype, .shape = shape});
}

Value Builder::scalar(const std::string& name) {
  return argument(name, {.op = Op::scalar, .dtype = DType::f64});
}

Value Builder::argument(const std::string& name, Node node) {
  if (!taken_.insert(name).second) throw InvalidArgument(text("two arguments are named '{}'", name));
  node.attributes = {std::ssize(names_)};
  names_.push_back(name);
  Expression expression;
  expression.node = node;
  expression.trace = trace_;
  expression.exact = node.dtype;
  expression.weak = node.op == Op::scalar;
  return expression.to_value();
}

Graph Builder::finish(const std::vector<Value>& results) {
  if (results.empty()) throw InvalidArgument("a function must return at least one value");
  std::vector<Value> tensors;
  for (const Value& result : results) {
    check_trace(result, trace_.get());
    tensors.push_back(as_result(settled(result)));
  }
  Graph graph = Flattener(kMaxNodes).graph_of(tensors);
  if (const auto rounded = with_needed_roundings(graph)) graph = flattened(*rounded);
  graph.argument_names = names_;
  check_updates(graph);
  trace_->open = false;
  return graph;
}

bool is_batch_invariant(const Value& x) { return inside(x).trace && inside(x).trace->is_batch_invariant; }

Graph flattened(const std::vector<Value>& results) {
  return Flattener(std::numeric_limits<int>::max()).graph_of(results);
}

}  // namespace fusemm::ir
