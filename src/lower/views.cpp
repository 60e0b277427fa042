#include "lower/views.hpp"

#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "lower/digits.hpp"
#include "lower/passes.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

/// Many products may share one chain of layout ops, so a longer one is cheaper to store than to follow.
constexpr int kLongestLayoutChain = 64;

bool is_buffer(const ir::Node& input) { return input.attributes.size() > 1; }

Dims zeros_like(Dims dims) {
  std::fill(dims.begin(), dims.end(), 0);
  return dims;
}

Dims broadcast_strides(const Dims& shape, Dims strides) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

/// The offset in its input of a node that is an input under layout ops, and that input.
std::optional<AffineId> follow_to_input(const Problem& problem, Domain& domain, const ir::Node*& node,
                                        AffineId position) {
  for (int length = 0; length < kLongestLayoutChain; ++length) {
    if (node->op == Op::input) return domain.through(position, source_view(problem, *node));
    if (ir::info(node->op).kind != ir::OpKind::layout || node->op == Op::concat) break;
    const auto next = domain.through(position, operand_view(problem.graph, *node));
    if (!next) break;
    position = *next;
    node = &problem.graph.nodes[node->operands[0]];
  }
  return std::nullopt;
}

/// What a node is a reshape or a permutation of, and whether the way there permutes.
std::pair<ir::NodeId, bool> rearranged_from(const ir::Graph& graph, ir::NodeId id) {
  bool permutes = false;
  for (int length = 0; length < kLongestLayoutChain; ++length) {
    const ir::Node& node = graph.nodes[id];
    if (node.op != Op::reshape && node.op != Op::permute) break;
    permutes |= node.op == Op::permute;
    id = node.operands[0];
  }
  return {id, permutes};
}

/// Finds a product's operands over one domain: a variable for each of its axes, and one for K on each side.
class OperandFinder {
 public:
  OperandFinder(const Problem& problem, const ir::Node& product)
      : problem_(problem), product_(product), position_(domain_.add_variable(element_count(product.shape))) {
    for (int axis = 0; axis < product.shape.size(); ++axis) {
      domain_.through(position_, coordinate_view(product.shape, axis));
    }
  }

  OperandView find(ir::NodeId id, int side, const std::vector<bool>& shared, const StoreNode& store) {
    const ir::Node& node = problem_.graph.nodes[id];
    const int k_axis = node.shape.size() - 1 - side;
    const AffineId k = domain_.add_variable(node.shape[k_axis]);
    const AffineId position = address(k, k_axis, contiguous_strides(node.shape));
    const ir::Node* input = &node;
    if (const auto offset = follow_to_input(problem_, domain_, input, position)) {
      const auto argument = static_cast<int>(input->attributes[0]);
      OperandView found = operand({Buffer::Kind::argument, argument}, node, *offset, k);
      if (is_coded(problem_, id)) found.form = &problem_.arguments[argument].quantized.value();
      return found;
    }
    if (const ir::NodeId base = rearranged_from(problem_.graph, id).first; !shared.empty() && shared[base]) {
      if (const auto offset = position_in(base, id, position)) {
        return operand(store(base, problem_.graph.nodes[base].shape.size() - 1).buffer, node, *offset, k);
      }
    }
    // A broadcast is stored once.
    const ir::NodeId source = node.op == Op::expand ? node.operands[0] : id;
    const StoredNode stored = store(source, k_axis);
    const Dims strides = broadcast_strides(problem_.graph.nodes[source].shape, stored.strides);
    return operand(stored.buffer, node, address(k, k_axis, strides), k);
  }

 private:
  std::optional<AffineId> position_in(ir::NodeId base, ir::NodeId view, std::optional<AffineId> position) {
    for (; position && view != base; view = problem_.graph.nodes[view].operands[0])
      position = domain_.through(*position, operand_view(problem_.graph, problem_.graph.nodes[view]));
    return position;
  }

  /// Never needs a split, since no variable crosses an axis.
  AffineId address(AffineId k, int k_axis, Dims strides) {
    const View along_k = view_of({domain_.range(k).most + 1}, {strides[k_axis]});
    strides[k_axis] = 0;
    const AffineId start = domain_.through(position_, view_of(product_.shape, strides)).value();
    return domain_.sum(start, domain_.through(k, along_k).value());
  }

  [[nodiscard]] OperandView operand(Buffer buffer, const ir::Node& node, AffineId offset, AffineId k) const {
    return {buffer,
            node.dtype,
            {domain_[offset].offset, domain_.digits(offset, domain_.variables_of(position_))},
            domain_.digits(offset, domain_.variables_of(k))};
  }

  const Problem& problem_;
  const ir::Node& product_;
  Domain domain_;
  AffineId position_;
};

}  // namespace

View operand_view(const ir::Graph& graph, const ir::Node& node) {
  if (node.op == Op::reshape) return view_of(node.shape, contiguous_strides(node.shape));
  const Dims& operand_shape = graph.nodes[node.operands[0]].shape;
  const Dims operand_strides = contiguous_strides(operand_shape);
  if (node.op == Op::expand) return view_of(node.shape, broadcast_strides(operand_shape, operand_strides));
  Dims strides = operand_strides;
  if (node.op == Op::permute) {
    for (int axis = 0; axis < strides.size(); ++axis) strides[axis] = operand_strides[node.attributes[axis]];
    return view_of(node.shape, strides);
  }
  const std::int64_t axis = node.attributes[0];
  // The step of a slice of one element may be too large to multiply.
  if (node.shape[axis] > 1) strides[axis] *= node.attributes[2];
  return view_of(node.shape, strides, node.attributes[1] * operand_strides[axis]);
}

View source_view(const Problem& problem, const ir::Node& node) {
  if (node.op == Op::arange) return view_of(node.shape, {node.attributes[1]}, node.attributes[0]);
  return view_of(node.shape, is_buffer(node) ? Dims{1} : problem.arguments[node.attributes[0]].strides);
}

View coordinate_view(const Dims& shape, int axis) {
  Dims strides = zeros_like(shape);
  strides[axis] = 1;
  return view_of(shape, strides);
}

View concat_view(const ir::Graph& graph, const ir::Node& node, int side) {
  const std::int64_t axis = node.attributes[0];
  const Dims strides = contiguous_strides(graph.nodes[node.operands[side]].shape);
  const std::int64_t start = side == 0 ? 0 : graph.nodes[node.operands[0]].shape[axis];
  return view_of(node.shape, strides, -start * strides[axis]);
}

ReductionViews reduction_views(const ir::Graph& graph, const ir::Node& node) {
  const Dims& shape = graph.nodes[node.operands[0]].shape;
  const Dims strides = contiguous_strides(shape);
  Dims folded_shape;
  Dims folded_strides;
  for (const std::int64_t axis : node.attributes) {
    folded_shape.push_back(shape[axis]);
    folded_strides.push_back(strides[axis]);
  }
  return {view_of(node.shape, strides), view_of(folded_shape, folded_strides), element_count(folded_shape)};
}

std::vector<bool> shared_operands(const ir::Graph& graph) {
  std::vector<bool> as_it_is(graph.nodes.size());
  std::vector<bool> shared(graph.nodes.size());
  for (const ir::Node& node : graph.nodes) {
    if (node.op != Op::matmul) continue;
    for (const SegmentNodes& segment : segments_of(graph, node)) {
      for (const ir::NodeId operand : segment.operands) {
        const auto [base, permutes] = rearranged_from(graph, operand);
        (permutes ? shared : as_it_is)[base] = true;
      }
    }
  }
  for (std::size_t id = 0; id < shared.size(); ++id) {
    const ir::Node& node = graph.nodes[id];
    // Rows that need no padding leave each element at its position.
    shared[id] = shared[id] && as_it_is[id] && node.op != Op::expand && !node.shape.empty() &&
                 node.shape[node.shape.size() - 1] % (kMaxAlignment / bytes_of(node.dtype)) == 0;
  }
  return shared;
}

Operand make_operand(const OperandView& view, IndexMap starts) {
  starts.column = view.k;
  if (view.form == nullptr) return {{{view.buffer, view.dtype, std::move(starts)}}};
  const QuantizedForm& form = *view.form;
  // The same rows in a part of the buffer that starts at `byte`, and whose rows are `pitch` elements apart.
  const auto part = [&](DType dtype, std::int64_t byte, std::int64_t pitch, Digit column) {
    const auto rescale = [&](std::int64_t codes) { return codes / form.padded_k() * pitch; };
    IndexMap map{byte / bytes_of(dtype) + rescale(starts.offset), starts.batch, starts.row,
                 normalized({column})};
    for (Digits* axis : {&map.batch, &map.row}) {
      for (Digit& digit : *axis) digit.stride = rescale(digit.stride);
    }
    return std::vector<Access>{{view.buffer, dtype, map}};
  };
  const Digit groups{form.groups(), form.padded_rows()};
  Decoding decoding{form.type, view.dtype, form.group()};
  if (!form.scales_whole_rows()) decoding.scales = part(DType::f32, form.scales_at(), 1, groups);
  if (form.has_zero_points) decoding.zero_points = part(DType::f32, form.zero_points_at(), 1, groups);
  return {part(DType::u8, 0, form.row_bytes(), {form.row_bytes(), 1}), decoding};
}

bool is_coded(const Problem& problem, ir::NodeId id) {
  const ir::Node* node = &problem.graph.nodes[id];
  while (ir::info(node->op).kind == ir::OpKind::layout && node->op != Op::concat)
    node = &problem.graph.nodes[node->operands[0]];
  return node->op == Op::input && !is_buffer(*node) && problem.arguments[node->attributes[0]].quantized;
}

std::vector<SegmentView> product_operands(const Problem& problem, const ir::Node& product,
                                          const StoreNode& store, const std::vector<bool>& shared) {
  OperandFinder finder(problem, product);
  std::vector<SegmentView> views;
  for (const auto& [operands, scale] : segments_of(problem.graph, product)) {
    // Codes cannot be stored, so they go before the other side's reshapes can split an axis against them.
    const int first = is_coded(problem, operands[1]) && !is_coded(problem, operands[0]) ? 1 : 0;
    SegmentView& view = views.emplace_back(SegmentView{.scale = scale});
    for (const int side : {first, 1 - first})
      view.operands[side] = finder.find(operands[side], side, shared, store);
  }
  return views;
}

}  // namespace fusemm::lower
