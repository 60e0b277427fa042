#include "lower/narrow_products.hpp"

#include <algorithm>
#include <map>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/quantizing.hpp"
#include "ir/shapes.hpp"
#include "lower/computed_codes.hpp"
#include "lower/digits.hpp"
#include "lower/encoding.hpp"
#include "lower/sources.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::lower {
namespace {

using ir::NodeId;
using ir::Op;

/// A product with a shorter side is bound by its memory, to which quantizing would only add.
constexpr std::int64_t kShortestFp8Side = 128;

/// One axis of a node.
struct NodeAxis {
  NodeId id = 0;
  int axis = 0;
};

/// How an operand comes by its codes.
struct NarrowSide {
  enum class Origin : std::uint8_t {
    values,     ///< It is 16 bits wide, and is quantized on the way.
    quantized,  ///< It is what a `quantize` gives.
    converted,  ///< It is a conversion of 8-bit numbers.
    argument,   ///< It is a quantized argument, whose scales for whole rows are applied already.
  };
  Origin origin = Origin::values;
  NodeId operand = 0;
  NodeAxis source;  ///< The node that the operand is a view of, and its axis along K.
  DType codes = DType::e4m3;
  std::int64_t group = 0;  ///< 0 if the program applies the scales.
  OperandView view;        ///< Of an argument.
};

using NarrowSides = std::array<NarrowSide, 2>;

class Narrower {
 public:
  Narrower(const Problem& problem, const Capabilities& capabilities)
      : problem_(problem),
        nodes_(problem.graph.nodes),
        capabilities_(capabilities),
        lineages_(lineages_of(problem, capabilities)),
        is_read_across_(nodes_.size()) {
    for (NodeId id = 0; id < std::ssize(nodes_); ++id) {
      if (const std::optional<NarrowSides> sides = sides_of(id)) products_[id] = *sides;
    }
    for (const auto& [id, sides] : products_) {
      for (const NarrowSide& side : sides) {
        if (side.origin == Origin::values && !is_contiguous(side.source))
          is_read_across_[unshaped(side.source.id)] = true;
      }
    }
    for (auto& [id, sides] : products_) choose_groups(nodes_[id], sides);
  }

  [[nodiscard]] bool has_work() const { return !products_.empty(); }
  [[nodiscard]] bool quantizes_values() const {
    return std::ranges::any_of(products_, [](const auto& each) { return has(each.second, Origin::values); });
  }

  ir::Graph run() {
    return ir::flattened(ir::rewritten(problem_.graph, [&](NodeId id, const std::vector<Value>& operands) {
      const auto found = products_.find(id);
      return values_.emplace_back(found == products_.end() ? ir::make(nodes_[id], operands)
                                                           : product(nodes_[id], found->second, operands));
    }));
  }

 private:
  using Origin = NarrowSide::Origin;

  // Which products are narrow

  static bool has(const NarrowSides& sides, Origin origin) {
    return sides[0].origin == origin || sides[1].origin == origin;
  }

  [[nodiscard]] std::int64_t k_of(const ir::Node& product) const { return ir::k_of(problem_.graph, product); }

  /// The same axis in what the node is a view of. Nothing, unless the view keeps all axes whole.
  [[nodiscard]] std::optional<NodeAxis> viewed(NodeAxis at) const {
    const ir::Node& node = nodes_[at.id];
    const NodeId inner = node.operands[0];
    if (node.op == Op::permute) return NodeAxis{inner, static_cast<int>(node.attributes[at.axis])};
    const int added = node.shape.size() - nodes_[inner].shape.size();
    const bool pads = node.op == Op::reshape && added >= 0 && at.axis >= added &&
                      ir::with_rank(nodes_[inner].shape, node.shape.size()) == node.shape;
    const bool repeats = node.op == Op::expand && nodes_[inner].shape[at.axis] == node.shape[at.axis];
    return pads || repeats ? std::optional(NodeAxis{inner, at.axis - added}) : std::nullopt;
  }

  [[nodiscard]] NodeAxis source_of(const ir::Node& product, int index) const {
    NodeAxis source{product.operands[index], nodes_[product.operands[index]].shape.size() - 1 - index};
    while (const std::optional<NodeAxis> inner = viewed(source)) source = *inner;
    return source;
  }

  [[nodiscard]] NodeId unshaped(NodeId id) const {
    while (nodes_[id].op == Op::reshape) id = nodes_[id].operands[0];
    return id;
  }

  /// Whether the axis is contiguous in the argument that the node converts, or else in a row-major result.
  [[nodiscard]] bool is_contiguous(NodeAxis at) const {
    for (;; at.id = nodes_[at.id].operands[0]) {
      const ir::Node& node = nodes_[at.id];
      const bool is_last = at.axis == node.shape.size() - 1;
      if (node.op == Op::input && !is_buffer(node))
        return problem_.arguments[argument_position(node)].strides[at.axis] == 1;
      if (node.op == Op::permute) {
        at.axis = static_cast<int>(node.attributes[at.axis]);
      } else if (!is_conversion(node.op) && node.op != Op::slice) {
        return is_last;
      }
    }
  }

  [[nodiscard]] std::optional<NarrowSide> side_of(const ir::Node& product, int index) const {
    const NodeId operand = product.operands[index];
    NarrowSide side{.operand = operand, .source = source_of(product, index)};
    if (is_coded(problem_, operand)) return argument_side(product, index, side);
    const ir::Node& source = nodes_[side.source.id];
    if (ir::is_quantized_as(source, ir::QuantizedAs::tensor)) return quantized_side(side);
    const DType converted = nodes_[source.operands[0]].dtype;
    if (source.op == Op::promote &&
        (converted == DType::e4m3 || converted == DType::e5m2 || converted == DType::i8)) {
      side.origin = Origin::converted;
      side.codes = converted;
      return side;
    }
    // What has been quantized once is not rounded again.
    const Lineage& lineage = lineages_[operand];
    if (bits_of(source.dtype) != 16 || (lineage.reads_codes && !lineage.reads_values)) return std::nullopt;
    return side;
  }

  [[nodiscard]] std::optional<NarrowSide> quantized_side(NarrowSide side) const {
    const ir::Node& source = nodes_[side.source.id];
    const QuantizedForm form = ir::form_of(source, source.shape);
    if (bits_of(form.type) != 8 || side.source.axis != source.shape.size() - 1 ||
        (form.groups() > 1 && form.k() % form.group() != 0))
      return std::nullopt;
    side.origin = Origin::quantized;
    side.codes = dtype_of_codes(form.type);
    side.group = form.groups() > 1 ? form.group() : 0;
    return side;
  }

  [[nodiscard]] std::optional<NarrowSide> argument_side(const ir::Node& product, int index,
                                                        NarrowSide side) const {
    side.view = unplaced_operands(problem_, product)[index];
    const QuantizedForm& form = *side.view.form;
    if (bits_of(form.type) != 8 || side.view.k != normalized({{form.k(), 1}})) return std::nullopt;
    side.origin = Origin::argument;
    side.codes = dtype_of_codes(form.type);
    side.group = make_operand(side.view, {}).decoding->scales.empty() ? 0 : form.group();
    return side;
  }

  [[nodiscard]] bool is_worth_quantizing(NodeId id) const {
    const ir::Node& product = nodes_[id];
    if (!capabilities_.quantizes_operands || lineages_[id].is_exponent || k_of(product) < kShortestFp8Side)
      return false;
    // The choice must not follow the number of rows, and either side may hold those.
    if (capabilities_.is_batch_invariant) return true;
    const NodeId right = source_of(product, 1).id;
    const std::int64_t rows =
        element_count(product.shape) / (element_count(nodes_[right].shape) / k_of(product));
    return std::min(rows, row_length(product)) >= kShortestFp8Side;
  }

  /// Whether a main loop takes them, with the scales that it has to apply itself.
  [[nodiscard]] bool takes_tables(const ir::Node& product, const NarrowSides& sides) const {
    const auto as_operand = [&](const NarrowSide& side) {
      if (side.origin == Origin::argument) return make_operand(side.view, {});
      const CodeType type = side.codes == DType::e4m3 ? CodeType::e4m3 : CodeType::e5m2;
      return make_operand({.dtype = nodes_[side.operand].dtype,
                           .computed = ComputedCodes{type, side.group > 0 ? side.group : kFp8Group}},
                          {});
    };
    return capabilities_.takes_computed_codes && capabilities_.decodes && k_of(product) % kFp8Group == 0 &&
           capabilities_.decodes(as_operand(sides[0]), as_operand(sides[1]));
  }

  static bool needs_tables(const ir::Node& product, const NarrowSides& sides) {
    return product.op == Op::grouped_mm || sides[0].group > 0 || sides[1].group > 0;
  }

  [[nodiscard]] std::optional<NarrowSides> sides_of(NodeId id) const {
    const ir::Node& product = nodes_[id];
    if (!is_product(product) || groups_split_k(product) || product.dtype == DType::f64) return std::nullopt;
    const std::optional<NarrowSide> left = side_of(product, 0);
    const std::optional<NarrowSide> right = side_of(product, 1);
    if (!left || !right) return std::nullopt;
    const NarrowSides sides{*left, *right};
    const bool is_wanted =
        has(sides, Origin::values) ? is_worth_quantizing(id) : has(sides, Origin::quantized);
    return is_wanted && can_multiply(product, sides) ? std::optional(sides) : std::nullopt;
  }

  [[nodiscard]] bool can_multiply(const ir::Node& product, const NarrowSides& sides) const {
    const auto integers = std::ranges::count(sides, DType::i8, &NarrowSide::codes);
    if (integers > 0)
      return integers == 2 && !needs_tables(product, sides) && k_of(product) <= kLongestIntegerSum;
    return needs_tables(product, sides) ? takes_tables(product, sides) : capabilities_.takes_computed_codes;
  }

  /// Whether the epilogue that makes the side can reduce runs of this length, and store their codes.
  [[nodiscard]] bool fits_its_epilogue(const NarrowSide& side, std::int64_t run) const {
    const NodeId id = unshaped(side.source.id);
    return !is_read_across_[id] &&
           epilogue_spans(lineages_[id], run, nodes_[side.source.id].shape[side.source.axis], capabilities_);
  }

  /// An epilogue cannot scale a long row, since no tile holds one. But it can scale groups of 128.
  void choose_groups(const ir::Node& product, NarrowSides& sides) const {
    if (capabilities_.is_batch_invariant || k_of(product) == kFp8Group) return;
    for (NarrowSide& side : sides) {
      if (side.origin == Origin::values && fits_its_epilogue(side, kFp8Group) && takes_tables(product, sides))
        side.group = kFp8Group;
    }
  }

  // How they are rewritten

  /// With a row for each run along K. `x` has the source's elements.
  [[nodiscard]] Value as_matrix(const NarrowSide& side, const Value& x) const {
    const Value runs = movedim(reshape(x, nodes_[side.source.id].shape), {side.source.axis}, {-1});
    return reshape(runs, {-1, runs.size(-1)});
  }

  /// The reverse of as_matrix(), and then the operand's own layout ops.
  [[nodiscard]] Value as_operand(const NarrowSide& side, const Value& matrix) const {
    const auto& [id, axis] = side.source;
    const Dims& shape = nodes_[id].shape;
    const Dims runs = ir::spliced(ir::spliced(shape, axis, 1), shape.size() - 1, 0, {shape[axis]});
    return ir::laid_out(problem_.graph, side.operand, movedim(reshape(matrix, runs), {-1}, {axis}), id);
  }

  [[nodiscard]] CodeMatrix quantized_on_the_way(const NarrowSide& side, std::int64_t k) const {
    const NodeId id = unshaped(side.source.id);
    // An f16 may overflow where it is stored, and a row's bits must not depend on whether it is.
    const bool rounds = nodes_[id].dtype == DType::f16 || capabilities_.is_batch_invariant;
    const Value x = rounds ? cast(values_[id], nodes_[id].dtype) : values_[id];
    const std::int64_t run = side.group > 0 ? side.group : k;
    if (!is_read_across_[id] && spans(capabilities_, run)) {
      const bool is_kept = lineages_[id].in_epilogue && !fits_its_epilogue(side, run);
      return fp8_in_one_pass(as_matrix(side, is_kept ? ir::kept(x) : x), run);
    }
    // Arithmetic on arguments is cheaper to do twice than to store.
    const Value loaded = lineages_[id].follows_product ? ir::kept(x) : x;
    return fp8_in_two_passes(as_matrix(side, lineages_[id].follows_groups ? loaded : x),
                             as_matrix(side, loaded));
  }

  [[nodiscard]] CodeMatrix quantized_by_node(const ir::Node& quantize) const {
    const NodeId x = quantize.operands[0];
    const Encoding encoding(quantize, values_[x], lineages_[x], capabilities_);
    return {encoding.codes(), encoding.scales()};
  }

  struct NarrowOperand {
    Value codes;
    std::optional<Value> scales;  ///< That the program is to apply.
  };

  [[nodiscard]] NarrowOperand operand_of(const ir::Node& product, const NarrowSide& side,
                                         bool has_tables) const {
    if (side.origin == Origin::argument) {
      if (has_tables) return {values_[side.operand]};
      const Value codes = StoredValues(*side.view.form, side.view.buffer.index).codes();
      return {ir::laid_out(problem_.graph, side.operand, codes)};
    }
    const NodeId source = side.source.id;
    const auto for_main_loop = [&](const Value& codes, const std::optional<Value>& scales) {
      if (!has_tables) return as_operand(side, codes);
      const ir::Node node{.op = Op::scaled_codes, .dtype = nodes_[source].dtype, .shape = codes.shape()};
      return as_operand(side,
                        ir::make(node, {codes, scales ? transpose(*scales) : ir::filled({}, DType::f32)}));
    };
    if (side.origin == Origin::converted)
      return {for_main_loop(as_matrix(side, values_[nodes_[source].operands[0]]), {})};
    const auto [codes, scales] = side.origin == Origin::values ? quantized_on_the_way(side, k_of(product))
                                                               : quantized_by_node(nodes_[source]);
    if (side.group > 0 || product.op == Op::grouped_mm) return {for_main_loop(codes, scales)};
    return {for_main_loop(codes, {}), as_operand(side, expand(ir::kept(scales), codes.shape()))};
  }

  [[nodiscard]] Value product(const ir::Node& original, const NarrowSides& sides,
                              std::vector<Value> operands) const {
    const bool has_tables = needs_tables(original, sides);
    std::optional<Value> scale;
    for (const int index : {0, 1}) {
      const auto [codes, scales] = operand_of(original, sides[index], has_tables);
      operands[index] = codes;
      if (!scales) continue;
      // One scale may be huge where the other is tiny, so they are multiplied together first.
      const Value own = slice(*scales, -1 - index, 0, 1);
      scale = scale ? *scale * own : own;
    }
    ir::Node node = original;
    if (!has_tables) node.dtype = sides[0].codes == DType::i8 ? DType::i32 : DType::f32;
    const Value sums = ir::promote(ir::make(node, operands), DType::f32);
    return ir::promote(scale ? sums * *scale : sums, original.dtype);
  }

  const Problem& problem_;
  const std::vector<ir::Node>& nodes_;
  const Capabilities& capabilities_;
  /// These three are by node.
  std::vector<Lineage> lineages_;
  std::vector<bool> is_read_across_;  ///< Some product's K runs across its memory.
  std::vector<Value> values_;
  std::map<NodeId, NarrowSides> products_;
};

}  // namespace

bool narrow_products(Problem& problem, const Capabilities& capabilities) {
  Narrower narrower(problem, capabilities);
  if (narrower.has_work()) problem.graph = narrower.run();
  return narrower.quantizes_values();
}

}  // namespace fusemm::lower
