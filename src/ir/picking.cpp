#include "ir/picking.hpp"

#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

/// Whether each element comes from the same column of the same row of each operand.
bool keeps_columns(const Expression& x) {
  if (x.node.op == Op::reshape) return row_length(x.node) == row_length(x.operands[0]->node);
  return info(x.node.op).kind == OpKind::pointwise || x.node.op == Op::with_gradient;
}

bool repeats_column(const Expression& x) {
  return x.node.op == Op::expand && row_length(x.operands[0]->node) == 1;
}

/// Whether a node that `is_sought` can be reached by way of those that `leads_on`.
template <class LeadsOn, class IsSought>
bool reaches(const Expression& start, LeadsOn leads_on, IsSought is_sought) {
  std::unordered_set<const Expression*> seen{&start};
  for (std::vector waiting{&start}; !waiting.empty();) {
    const Expression& next = *waiting.back();
    waiting.pop_back();
    if (is_sought(next)) return true;
    if (!leads_on(next)) continue;
    for (const auto& operand : next.operands) {
      if (operand && seen.insert(operand.get()).second) waiting.push_back(operand.get());
    }
  }
  return false;
}

/// Whether the node repeats a reduction along its rows, or arithmetic on one.
bool repeats_reduction(const Expression& x) {
  const auto is_of = [](OpKind kind) {
    return [kind](const Expression& y) { return info(y.node.op).kind == kind; };
  };
  return repeats_column(x) && reaches(x, std::not_fn(is_of(OpKind::product)), is_of(OpKind::reduction));
}

class Picker {
 public:
  explicit Picker(const Value& mask) : mask_(mask) {}

  /// Operands come before their users, with no recursion, since chains may be long.
  Value pick(const Value& root) {
    for (std::vector path{root}; !path.empty();) {
      const Value x = path.back();
      const std::size_t depth = path.size();
      for (int side = 0; keeps_columns(inside(x)) && side < info(inside(x).node.op).operands; ++side) {
        if (!picks_.contains(inside(x).operands.at(side).get())) path.push_back(inside(x).operand(side));
      }
      if (path.size() > depth) continue;
      path.pop_back();
      picks_.try_emplace(&inside(x), pick_of(x));
    }
    return picks_.at(&inside(root)).value;
  }

 private:
  struct Pick {
    Value value;
    bool is_late;  ///< The whole row is known only once the row has been reduced.
  };

  [[nodiscard]] Pick pick_of(const Value& x) const {
    const Expression& whole = inside(x);
    const Dims column = spliced(x.shape(), x.rank() - 1, 1, {1});
    if (&whole == &inside(mask_)) return {filled(column, DType::boolean, {.integer = 1}), true};
    if (repeats_column(whole)) return {expand(whole.operand(0), column), repeats_reduction(whole)};
    std::vector<Value> operands;
    bool is_late = false;
    for (int side = 0; keeps_columns(whole) && side < info(whole.node.op).operands; ++side) {
      const Pick& operand = picks_.at(whole.operands.at(side).get());
      operands.push_back(operand.value);
      is_late |= operand.is_late;
    }
    if (!is_late) return {masked_sum(x), false};
    Node node = whole.node;
    node.shape = column;
    return {node.op == Op::reshape && !is_detach(node) ? reshape(operands[0], column) : make(node, operands),
            true};
  }

  [[nodiscard]] Value masked_sum(const Value& x) const {
    const Value total = sum(where(reshape(mask_, x.shape()), x, false), {-1}, true);
    return is_floating(x.dtype()) ? total : cast(total, x.dtype());
  }

  Value mask_;
  std::unordered_map<const Expression*, Pick> picks_;
};

}  // namespace

bool follows_product(const Value& x) {
  const auto leads_on = [](const Expression& y) { return keeps_columns(y) || y.node.op == Op::slice; };
  return reaches(inside(x), leads_on, [](const Expression& y) { return y.node.op == Op::matmul; });
}

bool follows_row_reduction(const Value& x) { return reaches(inside(x), keeps_columns, repeats_reduction); }

Value picked(const Value& x, const Value& mask) { return Picker(mask).pick(x); }

}  // namespace fusemm::ir
