#include "support/oracle.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "core/convert.hpp"
#include "core/dtype.hpp"

namespace fusemm::test {
namespace {

using ir::Op;
using Estimates = std::vector<Estimate>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Estimate kUnknown{0, kInfinity};
/// The error allowed to a library function, in units of its register's epsilon.
constexpr double kFunctionUlps = 8;

double epsilon_of(DType registers) { return registers == DType::f64 ? DBL_EPSILON : FLT_EPSILON; }
bool is_unknown(const Estimate& x) { return x.error == kInfinity; }
bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

double distance(double a, double b) {
  if (is_same(a, b)) return 0;
  return std::isfinite(a - b) ? std::abs(a - b) : kInfinity;
}

double cast_to(double value, DType dtype, DType from = DType::f64) {
  const Element element = is_floating(from)
                              ? convert({.real = value}, from, dtype)
                              : convert({.integer = static_cast<std::int64_t>(value)}, from, dtype);
  return is_floating(dtype) ? element.real : static_cast<double>(element.integer);
}

/// Held in a register. Integers may wrap or be too long for a double, and f32 may overflow or underflow.
Estimate in_register(Estimate x, DType registers) {
  if (!std::isfinite(x.value) || registers == DType::boolean) return x;
  const double limit = registers == DType::i32   ? 0x1p31
                       : registers == DType::i64 ? 0x1p53
                       : registers == DType::f32 ? FLT_MAX
                                                 : DBL_MAX;
  if (!(std::abs(x.value) + x.error < limit)) return kUnknown;
  const bool is_exact = x.error == 0 && (registers != DType::f32 || static_cast<float>(x.value) == x.value);
  if (is_floating(registers) && !is_exact) {
    x.error += std::abs(x.value) * epsilon_of(registers) + (registers == DType::f32 ? FLT_MIN : DBL_MIN);
  }
  return x;
}

Estimate converted(const Estimate& x, DType from, DType dtype) {
  if (is_unknown(x)) return x;
  if (is_integer(from) && is_integer(dtype)) {
    // Wrapping keeps no order, and a double does not hold the low bits of the longest integers.
    if (bits_of(dtype) == 64) return x;
    return x.error == 0 && std::abs(x.value) < 0x1p53 ? Estimate{cast_to(x.value, dtype, from), 0} : kUnknown;
  }
  const double value = cast_to(x.value, dtype);
  if (x.error == 0) return {value, 0};
  if (dtype == DType::boolean) return {value, std::abs(x.value) <= x.error ? 1.0 : 0.0};
  return {value, std::max(distance(value, cast_to(x.value - x.error, dtype)),
                          distance(value, cast_to(x.value + x.error, dtype)))};
}

double apply(Op op, double a, double b) {
  switch (op) {
    case Op::neg: return -a;
    case Op::abs: return std::fabs(a);
    case Op::sqrt: return std::sqrt(a);
    case Op::rsqrt: return 1 / std::sqrt(a);
    case Op::floor: return std::floor(a);
    case Op::round: return std::rint(a);
    case Op::exp: return std::exp(a);
    case Op::expm1: return std::expm1(a);
    case Op::log: return std::log(a);
    case Op::log10: return std::log10(a);
    case Op::log1p: return std::log1p(a);
    case Op::tanh: return std::tanh(a);
    case Op::sigmoid: return 1 / (1 + std::exp(-a));
    case Op::erf: return std::erf(a);
    case Op::erfc: return std::erfc(a);
    case Op::sin: return std::sin(a);
    case Op::cos: return std::cos(a);
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::div: return a / b;
    case Op::pow: return std::pow(a, b);
    case Op::floor_divide: return b == 0 ? 0 : std::floor(a / b);
    case Op::remainder: return b == 0 ? 0 : a - b * std::floor(a / b);
    case Op::bitwise_and: return static_cast<double>(std::llround(a) & std::llround(b));
    case Op::bitwise_or: return static_cast<double>(std::llround(a) | std::llround(b));
    case Op::bitwise_xor: return static_cast<double>(std::llround(a) ^ std::llround(b));
    case Op::bitwise_left_shift: return b < 0 || b > 63 ? 0 : a * std::exp2(b);
    case Op::bitwise_right_shift: return std::floor(a / std::exp2(b < 0 ? 64 : std::min(b, 64.0)));
    case Op::maximum: return a > b || std::isnan(a) ? a : b;
    case Op::minimum: return a < b || std::isnan(a) ? a : b;
    case Op::less: return a < b ? 1 : 0;
    case Op::less_equal: return a <= b ? 1 : 0;
    case Op::equal: return a == b ? 1 : 0;
    case Op::not_equal: return a != b ? 1 : 0;
    default: throw std::logic_error("the oracle lacks an op");
  }
}

bool is_library_function(Op op) {
  return (op >= Op::exp && op <= Op::cos) || op == Op::rsqrt || op == Op::pow;
}

/// The error comes from the ends of the operands' ranges, but for the ops that can peak between them.
Estimate pointwise(Op op, const Estimate& a, const Estimate& b, DType registers) {
  if (is_unknown(a) || is_unknown(b)) return kUnknown;
  if (needs_integers(op) && (a.error + b.error > 0 || std::abs(a.value) + std::abs(b.value) > 0x1p30))
    return kUnknown;
  const auto may_be_zero = [](const Estimate& x) { return std::abs(x.value) <= x.error; };
  // The sign of a zero is not tracked.
  if ((op == Op::div && may_be_zero(b)) || (op == Op::rsqrt && may_be_zero(a))) return kUnknown;
  if (op == Op::pow && may_be_zero(a) && b.value <= b.error) return kUnknown;
  Estimate result{apply(op, a.value, b.value), 0};
  if (a.error + b.error > 0) {
    for (const double x : {a.value - a.error, a.value + a.error}) {
      for (const double y : {b.value - b.error, b.value + b.error}) {
        result.error = std::max(result.error, distance(result.value, apply(op, x, y)));
      }
    }
    if (op == Op::sin || op == Op::cos) result.error = a.error;
    if (op == Op::pow && a.value <= a.error && b.error > 0) return kUnknown;
    if ((op == Op::equal || op == Op::not_equal) && may_be_zero({a.value - b.value, a.error + b.error}))
      result.error = 1;
  }
  if (!std::isfinite(result.value)) return result;
  // An f64 product may be fused into a sum, so that only a short one is surely exact.
  const bool long_product = registers == DType::f64 && static_cast<float>(result.value) != result.value;
  if (is_library_function(op) || long_product) {
    const double size = std::abs(result.value) * (op == Op::pow ? 1 + std::abs(b.value) : 1);
    result.error += kFunctionUlps * epsilon_of(registers) * size + DBL_MIN;
  }
  return in_register(result, registers);
}

/// Adds terms that may come in any order.
struct Total {
  double sum = 0;
  double error = 0;
  double magnitude = 0;
  double count = 0;
  bool whole = true;

  void add(double value, double value_error) {
    sum += value;
    error += value_error;
    magnitude += __builtin_fabs(value);
    count += 1;
    whole = whole && value == __builtin_trunc(value);
  }

  void add_product(const Estimate& x, const Estimate& y) {
    const bool exact = x.error == 0 && y.error == 0;
    add(x.value * y.value, exact ? 0 : x.error * std::abs(y.value) + y.error * (std::abs(x.value) + x.error));
  }

  [[nodiscard]] Estimate in(DType registers) const {
    if (!std::isfinite(error) || is_unknown(in_register({magnitude, 0}, registers))) return kUnknown;
    if (!std::isfinite(sum)) return error > 0 ? kUnknown : Estimate{sum, 0};
    const double epsilon = epsilon_of(registers);
    const bool exact = !is_floating(registers) || (whole && error == 0 && magnitude * epsilon < 2);
    return in_register({sum, error + (exact ? 0 : 2 * std::sqrt(count) * epsilon * magnitude)}, registers);
  }
};

Estimate extreme_of(const Estimates& group, bool largest) {
  Estimate best = group.front();
  for (const Estimate& x : group) {
    best = {apply(largest ? Op::maximum : Op::minimum, best.value, x.value), std::max(best.error, x.error)};
  }
  return best;
}

Estimate position_of_extreme(const Estimates& group, bool largest) {
  const double best = extreme_of(group, largest).value;
  const auto first =
      std::find_if(group.begin(), group.end(), [&](const Estimate& x) { return is_same(x.value, best); });
  for (const Estimate& x : group) {
    const double doubt = x.error + first->error;
    if (&x != &*first && doubt > 0 && distance(x.value, best) <= doubt) return kUnknown;
  }
  return {static_cast<double>(first - group.begin()), 0};
}

Estimate exponential_sum(Op op, const Estimates& group, DType registers) {
  const Estimate top = extreme_of(group, true);
  if (is_unknown(top)) return kUnknown;
  if (!std::isfinite(top.value)) return {op == Op::sumexp ? std::nan("") : top.value, 0};
  double sum = 0;
  for (const Estimate& x : group) sum += std::exp(x.value - top.value);
  const double rounding = (kFunctionUlps * 4 + 2 * std::sqrt(group.size())) * epsilon_of(registers);
  if (op == Op::sumexp) return in_register({sum, sum * (std::expm1(2 * top.error) + rounding)}, registers);
  return in_register({top.value + std::log(sum), top.error + rounding}, registers);
}

Estimate reduce(Op op, const Estimates& group, DType registers) {
  if (op == Op::amax || op == Op::amin) return extreme_of(group, op == Op::amax);
  if (op == Op::argmax || op == Op::argmin) return position_of_extreme(group, op == Op::argmax);
  if (op == Op::logsumexp || op == Op::sumexp) return exponential_sum(op, group, registers);
  Total total;
  for (const Estimate& x : group) total.add(x.value, x.error);
  if (op == Op::sum) return total.in(registers);
  return pointwise(Op::mul, total.in(registers), in_register({1 / total.count, DBL_MIN}, registers),
                   registers);
}

using Index = std::array<std::int64_t, kMaxRank>;

Index index_at(std::int64_t position, const Dims& shape) {
  Index index{};
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  return index;
}

/// An axis of size 1 takes any index.
std::int64_t position_at(const Index& index, const Dims& shape) {
  std::int64_t position = 0;
  const std::int64_t* along = index.data();
  for (const std::int64_t size : shape) position = position * size + *along++ % size;
  return position;
}

class Oracle {
 public:
  Oracle(const ir::Graph& graph, std::span<const HostTensor> tensors, std::span<const double> scalars)
      : graph_(graph), tensors_(tensors), scalars_(scalars) {
    for (const ir::Node& node : graph.nodes) values_.push_back(evaluate(node));
  }

  [[nodiscard]] Estimates stored(ir::NodeId id) const {
    Estimates rounded = values_[id];
    if (graph_.nodes[id].op == Op::input) return rounded;
    for (Estimate& x : rounded) x = converted(x, graph_.nodes[id].dtype, graph_.nodes[id].dtype);
    return rounded;
  }

 private:
  [[nodiscard]] const Dims& shape_of(const ir::Node& node, int operand) const {
    return graph_.nodes[node.operands[operand]].shape;
  }

  [[nodiscard]] Estimates evaluate(const ir::Node& node) const {
    const ir::OpKind kind = ir::info(node.op).kind;
    Estimates result(element_count(node.shape));
    if (result.empty()) return result;
    if (node.op == Op::reshape || kind == ir::OpKind::annotation) return values_[node.operands[0]];
    if (node.op == Op::grouped_mm) return grouped_product(node);
    if (kind == ir::OpKind::product) return product(node);
    if (kind == ir::OpKind::indexing) return indexed(node);
    if (kind == ir::OpKind::reduction) return reduction(node);
    std::int64_t position = 0;
    for (Estimate& x : result) {
      x = kind == ir::OpKind::source   ? source(node, position)
          : kind == ir::OpKind::layout ? moved(node, index_at(position, node.shape))
                                       : computed(node, position);
      ++position;
    }
    return result;
  }

  [[nodiscard]] Estimate source(const ir::Node& node, std::int64_t position) const {
    const DType registers = register_type(node.dtype);
    switch (node.op) {
      case Op::input: return {tensors_[node.attributes[0]].get(position), 0};
      case Op::scalar: return {cast_to(scalars_[node.attributes[0]], registers), 0};
      case Op::arange: return {static_cast<double>(node.attributes[0] + position * node.attributes[1]), 0};
      default: break;
    }
    return {is_floating(registers) ? cast_to(node.literal.real, registers)
                                   : static_cast<double>(node.literal.integer),
            0};
  }

  [[nodiscard]] Estimate moved(const ir::Node& node, const Index& index) const {
    const Dims& attributes = node.attributes;
    Index from = index;
    int side = 0;
    if (node.op == Op::permute) {
      for (int axis = 0; axis < attributes.size(); ++axis) from[attributes[axis]] = index[axis];
    } else if (node.op == Op::slice) {
      from[attributes[0]] = attributes[1] + index[attributes[0]] * attributes[2];
    } else if (node.op == Op::concat && index[attributes[0]] >= shape_of(node, 0)[attributes[0]]) {
      from[attributes[0]] -= shape_of(node, 0)[attributes[0]];
      side = 1;
    }
    return values_[node.operands[side]][position_at(from, shape_of(node, side))];
  }

  [[nodiscard]] Estimate computed(const ir::Node& node, std::int64_t position) const {
    const DType registers = register_type(node.dtype);
    const Estimate& a = values_[node.operands[0]][position];
    const DType from = graph_.nodes[node.operands[0]].dtype;
    if (node.op == Op::promote) return converted(a, from, registers);
    if (node.op == Op::cast) return converted(a, from, node.dtype);
    if (node.op == Op::where)
      return a.error > 0 ? kUnknown : values_[node.operands[a.value != 0 ? 1 : 2]][position];
    const Estimate b = ir::info(node.op).operands == 2 ? values_[node.operands[1]][position] : Estimate{};
    return pointwise(node.op, a, b, registers);
  }

  [[nodiscard]] Estimates product(const ir::Node& node) const {
    const Estimates left = stored(node.operands[0]);
    const Estimates right = stored(node.operands[1]);
    const int last = node.shape.size() - 1;
    const std::int64_t rows = node.shape[last - 1];
    const std::int64_t columns = node.shape[last];
    const std::int64_t depth = shape_of(node, 0)[last];
    Estimates result(element_count(node.shape));
    for (std::int64_t position = 0; position < std::ssize(result); ++position) {
      const Estimate* a = &left[position / columns * depth];
      const Estimate* b = &right[position / columns / rows * depth * columns + position % columns];
      Total total;
      for (std::int64_t k = 0; k < depth; ++k) total.add_product(a[k], b[k * columns]);
      result[position] = total.in(register_type(node.dtype));
    }
    return result;
  }

  [[nodiscard]] Estimates grouped_product(const ir::Node& node) const {
    const Estimates left = stored(node.operands[0]);
    const Estimates right = stored(node.operands[1]);
    const bool splits_k = groups_split_k(node);
    const std::int64_t rows = shape_of(node, 0)[0];
    const std::int64_t depth = shape_of(node, 0)[1];
    const std::int64_t columns = node.shape[node.shape.size() - 1];
    std::vector<Total> totals(element_count(node.shape));
    std::int64_t along = 0;
    for (std::int64_t group = 0; const Estimate& end : values_[node.operands[2]]) {
      for (; along < std::llround(end.value); ++along) {
        for (std::int64_t across = 0; across < (splits_k ? rows : depth) * columns; ++across) {
          const std::int64_t row = splits_k ? across / columns : along;
          const std::int64_t k = splits_k ? along : across / columns;
          const std::int64_t column = across % columns;
          totals[((splits_k ? group * rows : 0) + row) * columns + column].add_product(
              left[row * depth + k], right[((splits_k ? 0 : group * depth) + k) * columns + column]);
        }
      }
      ++group;
    }
    return finished(totals, node);
  }

  static Estimates finished(const std::vector<Total>& totals, const ir::Node& node) {
    Estimates result;
    for (const Total& total : totals) result.push_back(total.in(register_type(node.dtype)));
    return result;
  }

  /// What an index moves may or may not have been stored on the way.
  [[nodiscard]] Estimates perhaps_stored(ir::NodeId id) const {
    Estimates either = stored(id);
    for (std::size_t at = 0; at < either.size(); ++at) {
      const Estimate& held = values_[id][at];
      either[at].error = std::max(either[at].error, held.error + distance(held.value, either[at].value));
    }
    return either;
  }

  [[nodiscard]] Estimates indexed(const ir::Node& node) const {
    const auto axis = static_cast<int>(node.attributes[0]);
    const bool gathers = node.op == Op::gather_along;
    const Dims& listed = gathers ? node.shape : shape_of(node, node.op == Op::sum_along ? 0 : 2);
    const Dims& whole = gathers ? shape_of(node, 0) : node.shape;
    const Estimates first = perhaps_stored(node.operands[0]);
    const Estimates copies = node.op == Op::scatter_along ? perhaps_stored(node.operands[2]) : Estimates();
    Estimates result = gathers ? Estimates() : first;
    std::vector<Total> totals(element_count(node.shape));
    for (std::int64_t position = 0; position < element_count(listed); ++position) {
      Index index = index_at(position, listed);
      const Estimate& place = values_[node.operands[1]][position_at(index, shape_of(node, 1))];
      if (place.error > 0) return {totals.size(), kUnknown};
      index[axis] = std::llround(place.value) + whole[axis];
      const std::int64_t far = position_at(index, whole);
      if (gathers) result.push_back(first[far]);
      if (node.op == Op::sum_along) totals[far].add(first[position].value, first[position].error);
      if (node.op == Op::scatter_along) result[far] = copies[position];
    }
    return node.op == Op::sum_along ? finished(totals, node) : result;
  }

  [[nodiscard]] Estimates reduction(const ir::Node& node) const {
    std::vector<Estimates> groups(element_count(node.shape));
    std::int64_t position = 0;
    for (const Estimate& x : values_[node.operands[0]]) {
      groups[position_at(index_at(position++, shape_of(node, 0)), node.shape)].push_back(x);
    }
    Estimates result;
    for (const Estimates& group : groups) result.push_back(reduce(node.op, group, register_type(node.dtype)));
    return result;
  }

  const ir::Graph& graph_;
  std::span<const HostTensor> tensors_;
  std::span<const double> scalars_;
  std::vector<Estimates> values_;
};

}  // namespace

bool Estimate::admits(double actual) const { return distance(value, actual) <= error; }

std::vector<std::vector<Estimate>> expected_results(const ir::Graph& graph,
                                                    std::span<const HostTensor> tensors,
                                                    std::span<const double> scalars) {
  const Oracle oracle(graph, tensors, scalars);
  std::vector<Estimates> results;
  for (const ir::NodeId id : graph.results) results.push_back(oracle.stored(id));
  return results;
}

}  // namespace fusemm::test
