#include "support/random_graph.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/dtype.hpp"
#include "core/text.hpp"

namespace fusemm::test {
namespace {

using ir::NodeId;
using ir::Op;

Dims with_size(Dims shape, std::int64_t axis, std::int64_t size) {
  shape[axis] = size;
  return shape;
}

bool is_equal(const ir::Node& a, const ir::Node& b) {
  return a.op == b.op && a.dtype == b.dtype && a.shape == b.shape && a.operands == b.operands &&
         a.attributes == b.attributes && a.literal.integer == b.literal.integer;
}

/// Keeps what the results need, and numbers the arguments that are left.
ir::Graph pruned(const std::vector<ir::Node>& nodes, const std::vector<NodeId>& results) {
  std::vector<bool> needed(nodes.size());
  for (const NodeId id : results) needed[id] = true;
  for (std::size_t id = nodes.size(); id-- > 0;) {
    for (int i = 0; needed[id] && i < ir::info(nodes[id].op).operands; ++i)
      needed[nodes[id].operands[i]] = true;
  }
  ir::Graph graph;
  std::vector<NodeId> moved(nodes.size());
  for (std::size_t id = 0; id < nodes.size(); ++id) {
    if (!needed[id]) continue;
    moved[id] = static_cast<NodeId>(graph.nodes.size());
    ir::Node& node = graph.nodes.emplace_back(nodes[id]);
    for (int i = 0; i < ir::info(node.op).operands; ++i) node.operands[i] = moved[node.operands[i]];
    if (node.op != Op::input && node.op != Op::scalar) continue;
    node.attributes = {std::ssize(graph.argument_names)};
    graph.argument_names.push_back(text("x{}", node.attributes[0]));
  }
  for (const NodeId id : results) graph.results.push_back(moved[id]);
  return graph;
}

/// Grows a graph by applying one operation after another, mostly to the latest value.
class Generator {
 public:
  Generator(Random& random, const GraphSize& size) : random_(random), size_(size) {}

  ir::Graph generate() {
    const NodeId first = input(random_shape(), random_.one_in(4) ? any_type() : float_type());
    values_ = {random_.one_in(4) ? first : product(first)};
    for (int left = random_.below(size_.operations + 1); left > 0; --left) {
      const NodeId made = operation(random_.one_in(5) ? any_value() : values_.back());
      if (count(made) <= size_.elements) values_.push_back(made);
    }
    std::vector<NodeId> results{values_.back()};
    while (random_.one_in(2)) results.push_back(any_value());
    return pruned(nodes_, results);
  }

 private:
  NodeId operation(NodeId x) {
    if (count(x) == 0) return binary(x, partner(x));
    if (rank(x) == 0) return random_.one_in(2) ? unary(x) : reshape(x, {1});
    switch (random_.below(21)) {
      case 0: return unary(x);
      case 1:
      case 2: return binary(x, partner(x));
      case 3: return select(x);
      case 4:
        return add({random_.one_in(2) ? Op::cast : Op::promote,
                    random_.one_in(3) ? any_type() : float_type(),
                    shape(x),
                    {x}});
      case 5: return product(x);
      case 6: return binary(product(x), any_value());
      case 7:
      case 8: return reshape(x, factors_of(count(x)));
      case 9: return permute(x);
      case 10: return slice(x);
      case 11: return concat(x);
      case 12: return pair_up(x);
      case 13: return reduce(x);
      case 14: return binary(x, reduce(x));
      case 15: return gather(x);
      case 16: return random_.one_in(2) ? product(gather(x)) : grouped_product(gather(x));
      case 17: return grouped_product(x);
      case 18: return scatter(x);
      case 19: return on_bits(x);
      default: return add({Op::expand, dtype(x), grown(shape(x)), {x}});
    }
  }

  // Choices

  DType any_type() { return static_cast<DType>(random_.below(static_cast<int>(DType::f64) + 1)); }
  DType float_type() { return random_.pick({DType::f16, DType::bf16, DType::f32, DType::f32, DType::f64}); }
  DType index_type() { return random_.pick({DType::i32, DType::i64}); }
  NodeId any_value() { return values_[random_.below(std::ssize(values_))]; }
  int any_axis(NodeId x) { return random_.one_in(2) ? rank(x) - 1 : random_.below(rank(x)); }

  /// Often even, so that it splits, and sometimes wide enough to be a step's columns by itself.
  std::int64_t extent(std::int64_t room) {
    const std::int64_t any = random_.between(1, size_.extent);
    const std::int64_t chosen = random_.one_in(8)   ? random_.pick({1, 32, 64})
                                : random_.one_in(2) ? any + any % 2
                                                    : any;
    return std::clamp<std::int64_t>(room, 1, chosen);
  }

  Dims random_shape() {
    Dims made;
    for (int axes = random_.pick({2, 2, 2, 3, 3, 4}); axes > 0; --axes) {
      const std::int64_t room = size_.elements / 4 / element_count(made);
      made.push_back(extent(axes > 2 ? std::min<std::int64_t>(room, 3) : room));
    }
    return made;
  }

  Dims factors_of(std::int64_t total) {
    Dims made;
    for (int axes = random_.below(4); axes > 0; --axes) {
      std::int64_t factor = random_.between(1, std::min(total, size_.extent));
      while (total % factor != 0) --factor;
      made.push_back(factor);
      total /= factor;
    }
    made.push_back(total);
    if (random_.one_in(3)) std::reverse(made.begin(), made.end());
    return made;
  }

  Dims grown(Dims made) {
    for (std::int64_t& size : made) size = size == 1 ? random_.between(1, 3) : size;
    return made;
  }

  // Sources

  NodeId input(const Dims& made, DType type) {
    return add({Op::input, type, made, {}, {std::ssize(nodes_)}});
  }

  /// A tensor that is sometimes an input under layout ops.
  NodeId side_input(const Dims& made, DType type) {
    if (element_count(made) == 0 || !random_.one_in(3)) return input(made, type);
    return reshape(permute(input(factors_of(element_count(made)), type)), made);
  }

  /// Something that may meet `x` in a pointwise op.
  NodeId partner(NodeId x) {
    Dims made = shape(x);
    const std::int64_t number = random_.between(0, dtype(x) == DType::boolean ? 1 : 3);
    switch (random_.below(8)) {
      case 0: return add({Op::constant, dtype(x), {}, {}, {}, {static_cast<double>(number), number}});
      case 1: return add({Op::scalar, float_type(), {}, {}, {std::ssize(nodes_)}});
      case 2:
        return add({Op::arange,
                    DType::i64,
                    {made.empty() ? 1 : made[any_axis(x)]},
                    {},
                    {number, random_.pick({1, 2, -1})}});
      case 3:
      case 4: return any_value();
      default: break;
    }
    for (std::int64_t& size : made) size = random_.one_in(3) ? 1 : size;
    return side_input(made, random_.one_in(6) ? any_type() : dtype(x));
  }

  // Adapters

  NodeId retyped(NodeId x, DType type) {
    return dtype(x) == type ? x : add({Op::promote, type, shape(x), {x}});
  }
  NodeId floating(NodeId x) { return is_floating(dtype(x)) ? x : retyped(x, DType::f32); }
  NodeId numeric(NodeId x) { return dtype(x) == DType::boolean ? retyped(x, DType::i32) : x; }
  NodeId reshape(NodeId x, const Dims& made) {
    return shape(x) == made ? x : add({Op::reshape, dtype(x), made, {x}});
  }

  /// `x` reshaped or broadcast to a shape and type, or else a new input.
  NodeId fitted(NodeId x, const Dims& made, DType type) {
    if (count(x) == element_count(made)) return reshape(retyped(x, type), made);
    Dims vector = made;  // All of x along the first axis that has room for just that.
    std::int64_t unplaced = count(x);
    bool broadcasts = rank(x) == made.size();
    for (int axis = 0; axis < made.size(); ++axis) {
      broadcasts = broadcasts && (shape(x)[axis] == 1 || shape(x)[axis] == made[axis]);
      vector[axis] = made[axis] == unplaced ? std::exchange(unplaced, 1) : 1;
    }
    if (!broadcasts && unplaced != 1) return side_input(made, type);
    return add({Op::expand, type, made, {reshape(retyped(x, type), broadcasts ? shape(x) : vector)}});
  }

  // Operations

  NodeId unary(NodeId x) {
    const auto op = static_cast<Op>(random_.between(static_cast<int>(Op::neg), static_cast<int>(Op::cos)));
    x = op <= Op::abs ? numeric(x) : floating(x);
    const bool needs_positive =
        op == Op::sqrt || op == Op::rsqrt || op == Op::log || op == Op::log10 || op == Op::log1p;
    if (needs_positive && !random_.one_in(4)) x = add({Op::abs, dtype(x), shape(x), {x}});
    return add({op, dtype(x), shape(x), {x}});
  }

  NodeId binary(NodeId x, NodeId other) {
    const Op op = random_.one_in(8)
                      ? random_.pick({Op::div, Op::pow})
                      : random_.pick({Op::add, Op::add, Op::sub, Op::sub, Op::mul, Op::maximum, Op::minimum});
    x = op == Op::div || op == Op::pow ? floating(x) : op >= Op::maximum ? x : numeric(x);
    return add({op, dtype(x), shape(x), {x, fitted(other, shape(x), dtype(x))}});
  }

  NodeId select(NodeId x) {
    x = numeric(x);
    const Op op = random_.pick({Op::less, Op::less_equal, Op::equal, Op::not_equal});
    const NodeId condition = add({op, DType::boolean, shape(x), {x, fitted(partner(x), shape(x), dtype(x))}});
    if (random_.one_in(5)) return condition;
    return add({Op::where, dtype(x), shape(x), {condition, x, fitted(partner(x), shape(x), dtype(x))}});
  }

  NodeId product(NodeId x) {
    if (!is_floating(dtype(x))) x = retyped(x, DType::i8);
    if (rank(x) == 1) x = reshape(x, {1, count(x)});
    const bool on_left = !random_.one_in(4);
    const int free_axis = rank(x) - (on_left ? 1 : 2);
    const int depth_axis = rank(x) - (on_left ? 2 : 1);
    const std::int64_t depth = shape(x)[free_axis];
    const std::int64_t width = extent(size_.elements / (count(x) / depth));
    const Dims other_shape = with_size(with_size(shape(x), free_axis, width), depth_axis, depth);
    const auto multiply = [&] {
      Dims stored = other_shape;
      for (int axis = 0; axis < rank(x) - 2; ++axis) stored[axis] = random_.one_in(2) ? 1 : stored[axis];
      const NodeId other =
          fitted(random_.one_in(6) && !values_.empty() ? any_value() : side_input(stored, dtype(x)),
                 other_shape, dtype(x));
      const DType type = bits_of(dtype(x)) == 8 ? register_type(dtype(x)) : dtype(x);
      return add({Op::matmul,
                  type,
                  with_size(shape(x), free_axis, width),
                  {on_left ? x : other, on_left ? other : x}});
    };
    const NodeId first = multiply();
    if (random_.one_in(5)) return plus_products(first, dtype(x));
    return random_.one_in(6) ? binary(first, multiply()) : first;
  }

  /// Adds products that each have a K of their own, and sometimes a side input between them.
  NodeId plus_products(NodeId first, DType operand_type) {
    const Dims made = shape(first);
    const int last = made.size() - 1;
    NodeId sum = sometimes_scaled(first);
    for (int more = random_.pick({1, 1, 1, 2, 3}); more > 0; --more) {
      const std::int64_t k = extent(size_.elements / (count(first) / std::min(made[last], made[last - 1])));
      const NodeId left = side_input(with_size(made, last, k), operand_type);
      const NodeId right = side_input(with_size(made, last - 1, k), operand_type);
      NodeId next = sometimes_scaled(add({Op::matmul, dtype(first), made, {left, right}}));
      if (random_.one_in(4)) sum = binary(sum, side_input(with_size(made, last - 1, 1), dtype(sum)));
      sum = retyped(sum, dtype(first));
      if (random_.one_in(2)) std::swap(sum, next);
      sum = add({Op::add, dtype(first), made, {sum, next}});
    }
    return sum;
  }

  NodeId sometimes_scaled(NodeId x) {
    if (!random_.one_in(3)) return x;
    const std::int64_t number = random_.pick({-1, 2, 3});
    const NodeId scale =
        random_.one_in(2) ? add({Op::constant, dtype(x), {}, {}, {}, {static_cast<double>(number), number}})
                          : add({Op::scalar, DType::f64, {}, {}, {std::ssize(nodes_)}});
    return add({Op::mul, dtype(x), shape(x), {x, fitted(scale, shape(x), dtype(x))}});
  }

  NodeId on_bits(NodeId x) {
    const auto op = static_cast<Op>(
        random_.between(static_cast<int>(Op::floor_divide), static_cast<int>(Op::bitwise_right_shift)));
    x = retyped(x, index_type());
    return add({op, dtype(x), shape(x), {x, fitted(partner(x), shape(x), dtype(x))}});
  }

  /// For a tensor of shape `listed`. It is an argument, which a Call keeps in range, or else a remainder.
  NodeId index(Dims listed, int axis, std::int64_t places) {
    const bool is_vector = !random_.one_in(3);
    for (int other = 0; other < listed.size(); ++other) {
      if (other != axis && (is_vector || random_.one_in(2))) listed[other] = 1;
    }
    const DType type = index_type();
    if (!random_.one_in(3)) return input(listed, type);
    const NodeId size = add({Op::constant, type, {}, {}, {}, {static_cast<double>(places), places}});
    return add(
        {Op::remainder, type, listed, {fitted(any_value(), listed, type), fitted(size, listed, type)}});
  }

  NodeId gather(NodeId x) {
    const int axis = random_.below(rank(x));
    const Dims made = with_size(shape(x), axis, extent(size_.elements / (count(x) / shape(x)[axis])));
    return add(
        {Op::gather_along, dtype(x), made, {x, index(made, axis, shape(x)[axis])}, {axis, random_.below(2)}});
  }

  /// `x` is what is added or copied, or what is overwritten.
  NodeId scatter(NodeId x) {
    const int axis = random_.below(rank(x));
    const Dims other = with_size(shape(x), axis, extent(size_.elements / (count(x) / shape(x)[axis])));
    const Dims attributes{axis, random_.below(2)};
    if (random_.one_in(2)) {
      x = numeric(x);
      return add({Op::sum_along, dtype(x), other, {x, index(shape(x), axis, other[axis])}, attributes});
    }
    NodeId values = fitted(any_value(), other, dtype(x));
    if (random_.one_in(2)) std::swap(x, values);
    return add({Op::scatter_along,
                dtype(x),
                shape(x),
                {x, index(shape(values), axis, shape(x)[axis]), values},
                attributes});
  }

  NodeId grouped_product(NodeId x) {
    if (!is_floating(dtype(x))) x = retyped(x, DType::i8);
    const std::int64_t rows = shape(x)[0];
    const std::int64_t depth = count(x) / rows;
    x = reshape(x, {rows, depth});
    const std::int64_t groups = random_.between(1, 4);
    const std::int64_t width = extent(size_.elements / groups / std::max(rows, depth));
    const NodeId ends = input({groups}, index_type());
    const DType type = bits_of(dtype(x)) == 8 ? register_type(dtype(x)) : dtype(x);
    if (!random_.one_in(3))
      return add(
          {Op::grouped_mm, type, {rows, width}, {x, side_input({groups, depth, width}, dtype(x)), ends}});
    const NodeId left =
        add({Op::permute, dtype(x), {width, rows}, {side_input({rows, width}, dtype(x))}, {1, 0}});
    return add({Op::grouped_mm, type, {groups, width, depth}, {left, x, ends}});
  }

  NodeId permute(NodeId x) {
    const Dims order = random_.permutation(rank(x));
    Dims made;
    for (const std::int64_t axis : order) made.push_back(shape(x)[axis]);
    return add({Op::permute, dtype(x), made, {x}, order});
  }

  NodeId slice(NodeId x, int axis, std::int64_t start, std::int64_t step, std::int64_t length) {
    return add({Op::slice, dtype(x), with_size(shape(x), axis, length), {x}, {axis, start, step}});
  }

  NodeId slice(NodeId x) {
    const int axis = any_axis(x);
    const std::int64_t size = shape(x)[axis];
    const std::int64_t step = random_.pick({1, 1, 1, 2, 3, -1, -2});
    const std::int64_t start = random_.one_in(2) ? random_.below(size) : step > 0 ? 0 : size - 1;
    const std::int64_t most = (step > 0 ? (size - 1 - start) / step : start / -step) + 1;
    return slice(x, axis, start, step, random_.one_in(2) ? most : random_.between(0, most));
  }

  NodeId concat(NodeId a, NodeId b, int axis) {
    return add(
        {Op::concat, dtype(a), with_size(shape(a), axis, shape(a)[axis] + shape(b)[axis]), {a, b}, {axis}});
  }

  NodeId concat(NodeId x) {
    const int axis = any_axis(x);
    const Dims made = random_.one_in(2) ? shape(x) : with_size(shape(x), axis, random_.between(0, 5));
    const NodeId other = fitted(any_value(), made, dtype(x));
    return random_.one_in(2) ? concat(x, other, axis) : concat(other, x, axis);
  }

  /// Gates and rotations, on halves or on neighbours.
  NodeId pair_up(NodeId x) {
    const int axis = any_axis(x);
    const std::int64_t half = shape(x)[axis] / 2;
    if (half == 0) return x;
    const bool neighbours = random_.one_in(2);
    const NodeId low = slice(x, axis, 0, neighbours ? 2 : 1, half);
    const NodeId high = slice(x, axis, neighbours ? 1 : half, neighbours ? 2 : 1, half);
    const NodeId first = binary(low, high);
    return random_.one_in(2) ? first : concat(first, retyped(binary(high, low), dtype(first)), axis);
  }

  NodeId reduce(NodeId x) {
    const auto op = static_cast<Op>(random_.between(static_cast<int>(Op::sum), static_cast<int>(Op::sumexp)));
    x = op == Op::mean || op >= Op::logsumexp ? floating(x) : numeric(x);
    const int surely = any_axis(x);
    Dims axes;
    Dims made = shape(x);
    for (int axis = 0; axis < rank(x); ++axis) {
      if (axis != surely && !random_.one_in(5)) continue;
      axes.push_back(axis);
      made[axis] = 1;
    }
    return add({op, op == Op::argmax || op == Op::argmin ? DType::i64 : dtype(x), made, {x}, axes});
  }

  NodeId add(const ir::Node& node) {
    const auto equal =
        std::find_if(nodes_.begin(), nodes_.end(), [&](const ir::Node& old) { return is_equal(old, node); });
    const auto id = static_cast<NodeId>(equal - nodes_.begin());
    if (equal == nodes_.end()) nodes_.push_back(node);
    return id;
  }

  [[nodiscard]] Dims shape(NodeId x) const { return nodes_[x].shape; }
  [[nodiscard]] DType dtype(NodeId x) const { return nodes_[x].dtype; }
  [[nodiscard]] int rank(NodeId x) const { return nodes_[x].shape.size(); }
  [[nodiscard]] std::int64_t count(NodeId x) const { return element_count(nodes_[x].shape); }

  Random& random_;
  GraphSize size_;
  std::vector<ir::Node> nodes_;
  std::vector<NodeId> values_;  ///< What each operation gave.
};

}  // namespace

ir::Graph random_graph(Random& random, const GraphSize& size) { return Generator(random, size).generate(); }

}  // namespace fusemm::test
