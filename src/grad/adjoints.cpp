#include "grad/adjoints.hpp"

#include <algorithm>
#include <map>
#include <numbers>
#include <tuple>
#include <utility>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "grad/extremes.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/indexing.hpp"
#include "ir/shapes.hpp"

namespace fusemm::grad {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Op;
using ir::Tie;

/// `x` with zeros before and after it along an axis, up to `size`.
Value padded(const Value& x, int axis, std::int64_t before, std::int64_t size) {
  const auto zeros = [&](std::int64_t count) {
    return full(ir::spliced(x.shape(), axis, 1, {count}), 0, x.dtype());
  };
  return cat({zeros(before), x, zeros(size - before - x.size(axis))}, axis);
}

/// The opposite of a slice: `x` at start, start + step and so on, among zeros.
Value scattered(const Value& x, int axis, std::int64_t start, std::int64_t step, std::int64_t size) {
  const std::int64_t count = x.size(axis);
  if (step < 0) return scattered(slice(x, axis, {}, {}, -1), axis, start + (count - 1) * step, -step, size);
  if (step == 1) return padded(x, axis, start, size);
  // Each element gets a cell of `step` places. Whole cells that fit need no further slice.
  const std::int64_t phase = start % step;
  const std::int64_t inner = element_count(ir::spliced(x.shape(), 0, axis + 1));
  const Value cells = padded(reshape(x, {-1, 1, inner}), 1, phase, step);
  const Value spread = reshape(cells, ir::spliced(x.shape(), axis, 1, {count * step}));
  return padded(slice(spread, axis, 0, size - (start - phase)), axis, start - phase, size);
}

/// The axes along which `small` is broadcast to `large`.
Dims grown_axes(const Dims& small, const Dims& large) {
  Dims axes;
  for (int axis = 0; axis < large.size(); ++axis) {
    if (small[axis] != large[axis]) axes.push_back(axis);
  }
  return axes;
}

/// Matrices with the `summed` batch axes moved into their rows.
Value with_batches_as_rows(const Value& x, const Dims& summed) {
  Dims places;
  for (int place = x.rank() - 2 - summed.size(); place < x.rank() - 2; ++place) places.push_back(place);
  return summed.empty() ? x : flatten(movedim(x, summed, places), places[0], -2);
}

/// Splits `x` into a tensor and a moderate constant factor, if that tensor is already rounded, so that a
/// product can read it in place. With `may_round`, it need not be rounded yet. Otherwise the factor is 1.
std::pair<Value, double> without_constant_factor(const Value& x, bool may_round) {
  constexpr double kLargestFactor = 256;
  const ir::Expression& last = ir::inside(x);
  if (last.node.op == Op::reshape) {
    const auto [inner, factor] = without_constant_factor(last.operand(0), may_round);
    return {reshape(inner, x.shape()), factor};
  }
  for (int side = 0; side < 2 && last.node.op == Op::mul; ++side) {
    const double factor = ir::literal_of(last.operand(side)).value_or(ir::Literal{}).real;
    const Value other = last.operand(1 - side);
    if (std::abs(factor) <= kLargestFactor && std::abs(factor) >= 1 / kLargestFactor &&
        other.dtype() == x.dtype() && (may_round || ir::inside(other).exact == x.dtype()))
      return {other, factor};
  }
  return {x, 1};
}

/// The gradient of one slice of a node.
struct SlicePart {
  int axis;
  std::int64_t start;
  std::int64_t step;
  Value gradient;
};

/// A product in groups of rows, times a column of scales, as a router's shares are.
struct ScaledGroups {
  NodeId product;
  NodeId scales;
};

class Propagation {
 public:
  Propagation(const ir::Graph& graph, const std::vector<bool>& active, const Primal& primal)
      : graph_(graph),
        active_(active),
        primal_(primal),
        gradients_(graph.nodes.size()),
        parts_(graph.nodes.size()),
        uses_(count_uses(graph)) {}

  NodeValues run(const std::vector<Seed>& seeds, const std::vector<bool>& region) {
    for (const Seed& seed : seeds) {
      if (active_[seed.node]) add(seed.node, seed.gradient);
    }
    for (auto id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) {
      add_parts(id);
      const std::optional<Value> gradient = gradients_[id];
      if (gradient && (region.empty() || region[id])) pass_on(id, *gradient);
    }
    return std::move(gradients_);
  }

 private:
  [[nodiscard]] const Node& node(NodeId id) const { return graph_.nodes[id]; }

  /// A gradient has its node's type, and like any value is rounded only where it is stored.
  void add(NodeId id, const Value& gradient) {
    const Value typed = ir::promote(gradient, node(id).dtype);
    std::optional<Value>& total = gradients_[id];
    total = total ? *total + typed : typed;
  }

  /// Slices that follow one another, as those of `split` do, are joined and not padded one by one.
  void add_parts(NodeId id) {
    std::multimap<std::pair<int, std::int64_t>, const SlicePart*> in_order;
    for (const SlicePart& part : parts_[id]) in_order.emplace(std::pair(part.axis, part.start), &part);
    while (!in_order.empty()) {
      const SlicePart& first = *in_order.extract(in_order.begin()).mapped();
      std::vector<Value> run = {first.gradient};
      for (std::int64_t end = first.start; first.step == 1;) {
        end += run.back().size(first.axis);
        const auto next = in_order.find({first.axis, end});
        if (next == in_order.end() || next->second->step != 1) break;
        run.push_back(in_order.extract(next).mapped()->gradient);
      }
      add(id,
          scattered(cat(run, first.axis), first.axis, first.start, first.step, node(id).shape[first.axis]));
    }
  }

  void pass_on(NodeId id, const Value& g) {
    const Node& user = node(id);
    if (is_clamp_between_tensors(user)) return through_clamp(user, g);
    if (const auto scaled = as_scaled_groups(user)) return through_scaled_groups(*scaled, g);
    const ir::OpKind kind = ir::info(user.op).kind;
    for (int side = 0; side < ir::info(user.op).operands; ++side) {
      const NodeId operand = user.operands.at(side);
      if (!active_[operand] || is_flat(user, side)) continue;
      if (user.op == Op::matmul) {
        through_product(user, side, g);
      } else if (user.op == Op::grouped_mm) {
        add(operand, through_groups(user, side, g, primal_.stored(user.operands.at(1 - side))));
      } else if (kind == ir::OpKind::indexing) {
        add(operand, through_index(user, side, g));
      } else if (user.op == Op::slice) {
        const Dims& taken = user.attributes;
        parts_[operand].push_back({static_cast<int>(taken[0]), taken[1], taken[2], g});
      } else if (kind == ir::OpKind::layout) {
        add(operand, through_layout(user, side, g));
      } else if (kind == ir::OpKind::reduction) {
        add(operand, through_reduction(id, g));
      } else {
        add(operand, through_pointwise(id, side, g));
      }
    }
  }

  /// The batches that an operand is broadcast over become part of K, so that no sum follows the product.
  void through_product(const Node& product, int side, const Value& scaled) {
    const auto [g, factor] =
        is_adapter(product) ? without_constant_factor(scaled, primal_.may_round) : std::pair(scaled, 1.0);
    NodeId target = product.operands.at(side);
    Dims summed;
    if (node(target).op == Op::expand) {
      const NodeId source = node(target).operands[0];
      const Dims grown = grown_axes(node(source).shape, node(target).shape);
      if (grown[grown.size() - 1] < product.shape.size() - 2)
        std::tie(target, summed) = std::pair(source, grown);
    }
    const Value other = ir::promote(primal_.stored(product.operands.at(1 - side)), product.dtype);
    const Value left = with_batches_as_rows(side == 0 ? transpose(g) : other, summed);
    const Value right = with_batches_as_rows(side == 0 ? transpose(other) : g, summed);
    // The product is made the way round in which it will be stored.
    const Value gradient =
        is_transposed(target) ? transpose(matmul(transpose(right), left)) : matmul(transpose(left), right);
    add(target, reshape(gradient * factor, node(target).shape));
  }

  /// Whether it is the second of a chain of two products, as in LoRA. The gradient that reaches it is then a
  /// multiple of that which reaches the main product.
  [[nodiscard]] bool is_adapter(const Node& product) const {
    const Node* left = &node(product.operands[0]);
    while (left->op == Op::reshape) left = &node(left->operands[0]);
    return left->op == Op::matmul;
  }

  /// The weight's gradient of a product in groups of rows is one in groups of K, and the other way round.
  [[nodiscard]] Value through_groups(const Node& product, int side, const Value& g,
                                     const Value& other_operand) const {
    const Value ends = primal_.stored(product.operands[2]);
    const Value other = transpose(ir::promote(other_operand, product.dtype));
    const Value& left = side == 0 ? g : other;
    const Value& right = side == 0 ? other : g;
    if (left.rank() == 2 && right.rank() == 2 && is_transposed(product.operands[1]))
      return transpose(grouped_mm(transpose(right), transpose(left), ends));
    return grouped_mm(left, right, ends);
  }

  /// Matches only where the left operand is no wider than the product, and has the range to take the scales.
  [[nodiscard]] std::optional<ScaledGroups> as_scaled_groups(const Node& user) const {
    if (user.op != Op::mul || user.shape.size() != 2 || user.dtype == DType::f16) return std::nullopt;
    for (const int side : {0, 1}) {
      const NodeId product = user.operands.at(side);
      const NodeId scales = user.operands.at(1 - side);
      if (node(product).op != Op::grouped_mm || node(scales).op != Op::expand) continue;
      const Node& left = node(node(product).operands[0]);
      if (active_[scales] && uses_[product] == 1 && left.dtype == user.dtype &&
          left.shape[1] <= user.shape[1] && node(node(scales).operands[0]).shape == Dims{user.shape[0], 1})
        return ScaledGroups{product, node(scales).operands[0]};
    }
    return std::nullopt;
  }

  /// Differentiates as if the left operand had been scaled. The scales' gradient then comes from that
  /// operand, and the product need not be saved.
  void through_scaled_groups(const ScaledGroups& scaled, const Value& g) {
    const Node& product = node(scaled.product);
    const auto [left, right, ends] = product.operands;
    const Value rows = reshape(arange(product.shape[0]), {-1, 1});
    const Value is_grouped = rows < slice(primal_.stored(ends), 0, -1, {});
    const Value unscaled = through_groups(product, 0, g, primal_.stored(right));
    const auto scales = [&] { return primal_.value(scaled.scales); };
    add(scaled.scales, where(is_grouped, sum(unscaled * primal_.value(left), {1}, true), 0));
    if (active_[left]) add(left, unscaled * where(is_grouped, scales(), 0));
    if (active_[right]) add(right, through_groups(product, 1, g, primal_.value(left) * scales()));
  }

  /// As in PyTorch, each of repeated copies gets the gradient of its place.
  [[nodiscard]] Value through_index(const Node& user, int side, const Value& g) const {
    const ir::AxisIndex at{user.attributes[0], primal_.stored(user.operands[1]), user.attributes[1] != 0};
    if (user.op == Op::gather_along) return ir::sum_along(g, at, node(user.operands[0]).shape[at.axis]) + 0;
    if (user.op == Op::sum_along || side == 2) return ir::gather_along(g, at);
    return ir::scatter_along(g, at, ir::filled(node(user.operands[2]).shape, g.dtype()));
  }

  [[nodiscard]] bool is_transposed(NodeId id) const {
    const Node& view = node(id).op == Op::reshape ? node(node(id).operands[0]) : node(id);
    const int last = view.shape.size() - 1;
    return view.op == Op::permute && view.attributes[last - 1] == last;
  }

  [[nodiscard]] Value through_layout(const Node& user, int side, const Value& g) const {
    const Dims& shape = node(user.operands[0]).shape;
    if (user.op == Op::reshape) return reshape(g, shape);
    if (user.op == Op::permute) return movedim(g, ir::all_axes(shape.size()), user.attributes);
    if (user.op == Op::expand) return sum(g, grown_axes(shape, user.shape), true);
    const std::int64_t axis = user.attributes[0];
    return side == 0 ? slice(g, axis, 0, shape[axis]) : slice(g, axis, shape[axis], {});
  }

  [[nodiscard]] Value through_reduction(NodeId id, const Value& g) const {
    const Node& reduction = node(id);
    const NodeId operand = reduction.operands[0];
    const Dims& shape = node(operand).shape;
    const Dims& axes = reduction.attributes;
    switch (reduction.op) {
      case Op::sum: return expand(g, shape);
      case Op::mean: return expand(g / (element_count(shape) / element_count(reduction.shape)), shape);
      case Op::logsumexp: return g * exp(primal_.value(operand) - primal_.value(id));
      case Op::sumexp: return g * exp(primal_.value(operand) - detach(largest_of(reduction)));
      default: break;
    }
    // The extreme is found again, since that of the unrounded values may equal none of the stored ones.
    const Value x = primal_.stored(operand);
    const Value is_extreme = x == (reduction.op == Op::amax ? amax(x, axes, true) : amin(x, axes, true));
    const Value share = ir::promote(is_extreme, g.dtype());
    return g / sum(share, axes, true) * share;
  }

  /// The maximum that a `sumexp` subtracts. A softmax has it already.
  [[nodiscard]] Value largest_of(Node reduction) const {
    reduction.op = Op::amax;
    const auto found = std::find(graph_.nodes.begin(), graph_.nodes.end(), reduction);
    if (found != graph_.nodes.end()) return primal_.value(static_cast<NodeId>(found - graph_.nodes.begin()));
    return amax(primal_.value(reduction.operands[0]), reduction.attributes, true);
  }

  /// Each rule asks only for the values that it uses, since those are what the forward pass must keep.
  [[nodiscard]] Value through_pointwise(NodeId id, int side, const Value& g) const {
    constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;
    const Node& user = node(id);
    const auto a = [&] { return primal_.value(user.operands[0]); };
    const auto b = [&] { return primal_.value(user.operands[1]); };
    const auto y = [&] { return primal_.value(id); };
    switch (user.op) {
      case Op::promote:
      case Op::cast:
      case Op::with_gradient:
      case Op::with_zero_gradient:
      case Op::add: return g;
      case Op::neg: return -g;
      case Op::sub: return side == 0 ? g : -g;
      case Op::mul: return g * (side == 0 ? b() : a());
      case Op::div: return side == 0 ? g / b() : -(g / b()) * (a() / b());
      // Unlike sign, this gives 0 for a NaN that a later `where` leaves out.
      case Op::abs: return g * where(a() > 0, 1, where(a() < 0, -1, 0));
      case Op::sqrt: return 0.5 * g / y();
      case Op::rsqrt: return -0.5 * g * y() * square(y());
      case Op::exp: return g * y();
      case Op::expm1: return g * exp(a());
      case Op::log: return g / a();
      case Op::log10: return g * std::numbers::log10e / a();
      case Op::log1p: return g / (1 + a());
      case Op::tanh: return g * (1 - square(y()));
      case Op::sigmoid: return g * y() * (1 - y());
      case Op::erf: return g * kErfSlope * exp(-square(a()));
      case Op::erfc: return g * -kErfSlope * exp(-square(a()));
      case Op::sin: return g * cos(a());
      case Op::cos: return -g * sin(a());
      case Op::pow:
        if (side == 0) return where(b() == 0, 0, g * b() * pow(a(), b() - 1));
        return where((a() == 0) & (b() >= 0), 0, g * y() * log(a()));
      case Op::maximum:
      case Op::minimum: return through_extreme(id, side, g);
      case Op::where: return side == 1 ? where(a(), g, 0) : where(a(), 0, g);
      default: throw Unsupported(text("{} has no gradient", ir::info(user.op).name));
    }
  }

  [[nodiscard]] Value through_extreme(NodeId id, int side, const Value& g) const {
    const Node& user = node(id);
    const Tie tie = ir::tie_of(user);
    const NodeId rival = user.operands.at(1 - side);
    NodeId source = rival;
    while (node(source).op == Op::expand || node(source).op == Op::reshape) source = node(source).operands[0];
    const bool is_zero = node(source).op == Op::constant && node(source).literal.real == 0;
    // Against 0, the result shows which side won as well as the operand does, and it is often stored anyway.
    const Value own = primal_.value(is_zero && gives_nothing(tie) ? id : user.operands.at(side));
    return extreme_gradient({user.op, tie, side, own, primal_.value(rival)}, g);
  }

  [[nodiscard]] bool is_clamp_between_tensors(const Node& user) const {
    if (user.op != Op::minimum || node(user.operands[0]).op != Op::maximum) return false;
    return ir::tie_of(user) == Tie::closed_range || ir::tie_of(user) == Tie::open_range;
  }

  void through_clamp(const Node& user, const Value& g) {
    const Node& raised = node(user.operands[0]);
    const std::array operands = {raised.operands[0], raised.operands[1], user.operands[1]};
    const std::array gradients = clamp_gradients(primal_.value(operands[0]), primal_.value(operands[1]),
                                                 primal_.value(operands[2]), g, ir::tie_of(user));
    for (std::size_t index = 0; index < operands.size(); ++index) {
      if (active_[operands.at(index)]) add(operands.at(index), gradients.at(index));
    }
  }

  const ir::Graph& graph_;
  const std::vector<bool>& active_;
  const Primal& primal_;
  NodeValues gradients_;
  std::vector<std::vector<SlicePart>> parts_;  ///< By node.
  std::vector<int> uses_;                      ///< By node.
};

}  // namespace

NodeValues propagate(const ir::Graph& graph, const std::vector<bool>& active, const std::vector<Seed>& seeds,
                     const Primal& primal, const std::vector<bool>& region) {
  return Propagation(graph, active, primal).run(seeds, region);
}

}  // namespace fusemm::grad
