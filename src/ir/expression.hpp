// What a Value points to. Expressions form an immutable DAG, which Builder::finish flattens into a Graph.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::ir {

struct Trace {
  std::atomic<bool> open = true;
  bool is_batch_invariant = false;
  /// How many have been traced. Each one's number is part of its key.
  mutable std::atomic<int> dropouts = 0;
};

struct Expression {
  Node node;  ///< Its own `operands` are unused.
  /// Mutable only for the destructor, which takes long chains apart without recursion.
  mutable std::array<std::shared_ptr<const Expression>, 3> operands;
  std::shared_ptr<const Trace> trace;  ///< Null if no argument is involved.
  DType exact = DType::f64;            ///< A type that holds the value with no rounding.
  bool weak = false;
  int depth = 0;

  Expression() = default;
  Expression(const Expression&) = default;
  Expression& operator=(const Expression&) = delete;
  ~Expression();

  [[nodiscard]] Value operand(int position) const { return Value(operands.at(position)); }
  [[nodiscard]] Value to_value() const { return Value(std::make_shared<const Expression>(*this)); }
  static const std::shared_ptr<const Expression>& of(const Value& value) { return value.expression_; }
};

inline const Expression& inside(const Value& value) { return *Expression::of(value); }

/// The one way to make a node from operands, which must already obey the rules in graph.hpp. Weak constants
/// fold. A value with no elements, or a rearranged constant, becomes a broadcast constant.
Value make(const Node& node, std::span<const Value> operands);
inline Value make(const Node& node, std::initializer_list<Value> operands = {}) {
  return make(node, std::span(operands.begin(), operands.size()));
}

/// Gives a node's new value, from those of its operands.
using Rewrite = std::function<Value(NodeId, std::vector<Value>)>;

/// The results of a graph whose nodes are each rewritten, in order.
std::vector<Value> rewritten(const Graph& graph, const Rewrite& rewrite);

/// The layout ops that lead from `source`, or else from an input, to the node, applied to `x` instead. Casts
/// are left out.
Value laid_out(const Graph& graph, NodeId id, const Value& x, std::optional<NodeId> source = {});

/// The graph as expressions: a value for each node.
std::vector<Value> values_of(const Graph& graph);

/// A constant, broadcast to `shape`. The literal must fit register_type(dtype).
Value filled(const Dims& shape, DType dtype, Literal literal = {});

/// The literal of a constant, broadcast or not.
std::optional<Literal> literal_of(const Value& x);

/// For lowering: `x`, which one step stores in its own type and later ones load.
Value kept(const Value& x);

/// `x`, marked as weak or not. See is_weak().
Value with_weakness(const Value& x, bool weak);

/// Throws unless `x` involves no trace, or involves `trace` and that is open.
void check_trace(const Value& x, const Trace* trace);

[[noreturn]] void refuse_size();

}  // namespace fusemm::ir
