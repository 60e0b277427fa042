#include "ir/roundings.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
bool is_narrow_integer(DType dtype) { return is_integer(dtype) && register_type(dtype) != dtype; }

/// The operands whose elements the node only moves.
std::span<const NodeId> moved_operands(const Node& node) {
  if (info(node.op).kind == OpKind::annotation || node.op == Op::gather_along)
    return operands_of(node).first(1);
  return info(node.op).kind == OpKind::layout ? operands_of(node) : std::span<const NodeId>();
}

/// The operands whose elements the node chooses among, signs aside.
/// Rounding them gives the same as rounding it.
std::span<const NodeId> chosen_operands(const Node& node) {
  switch (node.op) {
    case Op::where: return operands_of(node).subspan(1);
    case Op::promote:
    case Op::neg:
    case Op::abs:
    case Op::maximum:
    case Op::minimum:
    case Op::amax:
    case Op::amin: return operands_of(node);
    default: return moved_operands(node);
  }
}

/// Whether the low bits of an integer result follow from the low bits of the operands alone.
bool keeps_to_low_bits(const Node& node) {
  return node.op == Op::add || node.op == Op::sub || node.op == Op::mul || node.op == Op::neg ||
         node.op == Op::where || node.op == Op::sum_along || !moved_operands(node).empty();
}

struct Facts {
  std::optional<double> number;  ///< Of a floating-point constant, broadcast or not.
  std::optional<DType> half;     ///< The 16-bit type in which the array library would hold its elements.
  bool fits = false;             ///< No element needs rounding to `half`, or wrapping to a narrow integer.
  bool shows = false;       ///< Some of its elements are among the results, rounded, or a maximum of them is.
  bool is_stored = false;   ///< Some of its elements are rounded already.
  bool only_steers = true;  ///< It is read only to choose a formula.
};

class Rounder {
 public:
  explicit Rounder(const Graph& graph) : graph_(graph), facts_(graph.nodes.size()) {
    for (const NodeId result : graph.results) {
      facts_[result].shows = is_half(node(result).dtype);
      facts_[result].only_steers = false;
    }
    for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) tell_operands(id);
    for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) learn_from_operands(id);
  }

  [[nodiscard]] std::optional<std::vector<Value>> results() const {
    bool is_complete = true;
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      for (const NodeId operand : operands_of(node(id))) is_complete &= !rounding(id, operand);
    }
    if (is_complete) return std::nullopt;
    return rewritten(graph_, [&](NodeId id, std::vector<Value> operands) {
      for (std::size_t side = 0; side < operands.size(); ++side) {
        if (const auto dtype = rounding(id, node(id).operands.at(side)))
          operands[side] = promote(as_stored(operands[side], *dtype), operands[side].dtype());
      }
      return make(node(id), operands);
    });
  }

 private:
  [[nodiscard]] const Node& node(NodeId id) const { return graph_.nodes[id]; }

  /// Activations choose by a sign, and `std` stops a gradient by where(x == 0, 0, x).
  [[nodiscard]] bool chooses_formula(const Node& user) const {
    if (user.op != Op::where) return false;
    const Node& test = node(user.operands[0]);
    return test.op == Op::less || (test.op == Op::equal && user.operands[1] == test.operands[1] &&
                                   user.operands[2] == test.operands[0]);
  }

  void tell_operands(NodeId id) {
    const Node& user = node(id);
    for (int side = 0; side < info(user.op).operands; ++side)
      facts_[user.operands.at(side)].only_steers &= side == 0 && chooses_formula(user);
    const bool casts = user.op == Op::cast && !is_as_stored(user);
    for (const NodeId operand : casts ? operands_of(user) : chosen_operands(user)) {
      // The branches of a `where` show only in part, and its condition is often about them.
      if (node(operand).dtype != user.dtype || user.op == Op::where) continue;
      facts_[operand].shows |= facts_[id].shows;
    }
  }

  void learn_from_operands(NodeId id) {
    const Node& user = node(id);
    Facts& facts = facts_[id];
    if (is_narrow_integer(user.dtype)) facts.fits = stays_in_range(user);
    if (!is_floating(user.dtype)) return;
    if (user.op == Op::constant) facts.number = user.literal.real;
    if (user.op == Op::expand || user.op == Op::reshape) facts.number = facts_[user.operands[0]].number;
    facts.half = half_of(user);
    if (!facts.half) return;
    if (facts.number) {
      facts.fits = fits(id, *facts.half);
      facts.shows = false;
      return;
    }
    const std::span<const NodeId> chosen = chosen_operands(user);
    facts.is_stored = user.op == Op::input || user.op == Op::cast || user.op == Op::scatter_along;
    facts.fits = facts.is_stored || !chosen.empty();
    for (const NodeId operand : chosen) {
      facts.fits &= fits(operand, *facts.half);
      if (facts_[operand].half != facts.half) continue;
      facts.shows |= facts_[operand].shows;
      facts.is_stored |= facts_[operand].is_stored;
    }
  }

  [[nodiscard]] bool stays_in_range(const Node& user) const {
    if (user.op == Op::promote) return holds(user.dtype, node(user.operands[0]).dtype);
    if (!keeps_to_low_bits(user))
      return user.op != Op::abs && user.op != Op::floor_divide && user.op != Op::bitwise_left_shift;
    const std::span<const NodeId> chosen = chosen_operands(user);
    return user.op != Op::neg && !chosen.empty() &&
           std::all_of(chosen.begin(), chosen.end(), [&](NodeId operand) { return facts_[operand].fits; });
  }

  /// The node's 16-bit type. A wider node takes that of the values that it chooses among, if they agree.
  [[nodiscard]] std::optional<DType> half_of(const Node& user) const {
    if (is_half(user.dtype)) return user.dtype;
    const std::span<const NodeId> chosen = chosen_operands(user);
    for (const NodeId candidate : chosen) {
      const std::optional<DType> half = facts_[candidate].half;
      const auto agrees = [&](NodeId operand) {
        return facts_[operand].half == half || fits(operand, *half);
      };
      if (half && holds(user.dtype, *half) && std::all_of(chosen.begin(), chosen.end(), agrees)) return half;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool fits(NodeId id, DType half) const {
    const Facts& facts = facts_[id];
    if (facts.number) return std::isnan(*facts.number) || rounded_to(half, *facts.number) == *facts.number;
    if (!is_floating(node(id).dtype)) return holds(half, node(id).dtype);
    return facts.half == half && facts.fits;
  }

  [[nodiscard]] bool compares_rounded(NodeId id) const {
    const Node& comparison = node(id);
    const DType dtype = node(comparison.operands[0]).dtype;
    if (comparison.operands[0] == comparison.operands[1]) return false;
    bool meets_rounded = false;
    for (const NodeId operand : operands_of(comparison)) {
      const Facts& facts = facts_[operand];
      // A test against 0 that only chooses a formula stays unrounded, as that formula's operand does.
      if (facts.number == 0 && facts_[id].only_steers) return false;
      const bool is_infinite = facts.number && is_half(dtype) && std::isinf(rounded_to(dtype, *facts.number));
      meets_rounded |= is_infinite || facts.is_stored || facts.shows;
    }
    return meets_rounded;
  }

  /// The type that the node needs one of its operands rounded to.
  [[nodiscard]] std::optional<DType> rounding(NodeId id, NodeId operand) const {
    const Node& user = node(id);
    const Facts& facts = facts_[operand];
    const DType dtype = node(operand).dtype;
    if (facts.fits) return std::nullopt;
    if (is_narrow_integer(dtype)) {
      const bool narrows =
          is_conversion(user.op) && is_integer(user.dtype) && bits_of(user.dtype) <= bits_of(dtype);
      return narrows || is_product(user) || keeps_to_low_bits(user) ? std::nullopt : std::optional(dtype);
    }
    return is_comparison(user.op) && compares_rounded(id) ? facts.half : std::nullopt;
  }

  const Graph& graph_;
  std::vector<Facts> facts_;  ///< By node.
};

}  // namespace

Value as_stored(const Value& x, DType dtype) {
  const auto literal = literal_of(x);
  if (literal && is_floating(x.dtype()) && is_floating(dtype))
    return filled(x.shape(), dtype, {.real = rounded_to(dtype, literal->real)});
  if (dtype == DType::boolean) return cast(x, dtype);
  return make({.op = Op::cast, .dtype = dtype, .shape = x.shape(), .attributes = {mark::kAsStored}}, {x});
}

std::optional<std::vector<Value>> with_needed_roundings(const Graph& graph) {
  return Rounder(graph).results();
}

}  // namespace fusemm::ir
