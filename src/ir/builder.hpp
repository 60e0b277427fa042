// From values to a graph.
#pragma once

#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::ir {

struct Trace;

/// One trace. It makes the arguments, whose positions are the order of the calls and whose names must differ.
/// The trace ends with `finish`, or with the builder.
class Builder {
 public:
  explicit Builder(bool is_batch_invariant = false);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  Value tensor(const std::string& name, DType dtype, const Dims& shape);
  /// A run-time scalar, weakly typed as a Python float is. Its nodes have the types that it meets, so one
  /// argument may have several: each is the argument's double, converted to the node's register type.
  Value scalar(const std::string& name);

  /// A weak floating-point result becomes f32. The graph has the roundings of ir/roundings.hpp.
  Graph finish(const std::vector<Value>& results);

 private:
  Value argument(const std::string& name, Node node);

  std::shared_ptr<Trace> trace_;
  std::vector<std::string> names_;
  std::unordered_set<std::string> taken_;
};

/// The graph of values that the library itself has made, with no argument names and no limit on its size.
Graph flattened(const std::vector<Value>& results);

/// Whether `x` is traced under `batch_invariant`, so that no formula may be chosen by the number of rows.
bool is_batch_invariant(const Value& x);

/// Whether `x` is a number, a run-time scalar or arithmetic on those alone. Its dtype is then f64, i64 or
/// bool, and gives way to that of any tensor of the same kind.
bool is_weak(const Value& x);

/// `x` with another nominal type, and not rounded to it. The kind (bool, integer, floating) may only rise.
Value promote(const Value& x, DType dtype);

/// The primitive sum(exp(x - amax(x))).
Value sumexp(const Value& x, const Dims& axes, bool keepdim);

/// `extreme`, whose whole gradient goes to the element of `x` at `position`. Both keep the axis, at size 1.
Value chosen_at(const Value& extreme, const Value& position, const Value& x, std::int64_t axis);

}  // namespace fusemm::ir
