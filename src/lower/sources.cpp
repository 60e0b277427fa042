#include "lower/sources.hpp"

#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "ir/shapes.hpp"
#include "lower/passes.hpp"
#include "lower/shared_operands.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

/// Moves `id` back through its layout ops, and gives the position in the node that it ends at.
std::optional<AffineId> follow_layouts(const ir::Graph& graph, Domain& domain, ir::NodeId& id,
                                       std::optional<AffineId> position) {
  for (int length = 0; position && length < kLongestLayoutChain; ++length) {
    const ir::Node& node = graph.nodes[id];
    if (!is_strided_view(node)) return position;
    position = domain.through(*position, layout_view(graph, node));
    id = node.operands[0];
  }
  return std::nullopt;
}

Lookup::Kind lookup_kind(const ir::Node& node) {
  return node.attributes[1] != 0 ? Lookup::Kind::wrapping : Lookup::Kind::checked;
}

/// Splits variables so that none crosses an axis. False if that cannot be done.
bool split_by_axes(Domain& domain, AffineId position, const Dims& shape) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (!domain.through(position, coordinate_view(shape, axis))) return false;
  }
  return true;
}

/// The strides of a table with a row of `length` for each list of an index.
Dims table_strides(const Dims& index, int axis, std::int64_t length) {
  const Dims lists =
      contiguous_strides(ir::spliced(ir::spliced(index, axis, 1), index.size() - 1, 0, {length}));
  return ir::spliced(broadcast_strides(ir::spliced(index, axis, 1), ir::spliced(lists, index.size() - 1, 1)),
                     axis, 0, {1});
}

/// Finds what a node reads, over one domain: a variable for each axis of `shape`, and further ones for K, for
/// groups and for the places that an index gives.
class SourceFinder {
 public:
  SourceFinder(const Problem& problem, const Dims& shape, StoreNode store, bool spares_broadcasts = false)
      : problem_(problem),
        spares_broadcasts_(spares_broadcasts),
        nodes_(problem.graph.nodes),
        shape_(shape),
        store_(std::move(store)),
        position_(domain_.add_variable(element_count(shape))) {
    split_by_axes(domain_, position_, shape);
  }

  OperandView operand(const ir::Node& product, ir::NodeId id, int side, const std::vector<bool>& shared,
                      bool gathers) {
    const ir::Node& node = nodes_[id];
    const int k_axis = node.shape.size() - 1 - side;
    const bool splits_k = ir::groups_split_k(product);
    k_ = domain_.add_variable(node.shape[k_axis]);
    const AffineId group = domain_.add_variable(node.shape.size() > shape_.size() ? node.shape[0] : 1);
    const AffineId position = operand_position(node.shape, k_axis, group);

    const ir::NodeId base = rearranged_from(problem_.graph, id).base;
    const bool is_shared = !shared.empty() && shared[base];
    const bool is_padded = is_shared && needs_padding(nodes_[base]);
    const std::optional<Found> copy = is_padded ? padded(base, id, position) : std::nullopt;
    std::optional<Found> found = copy ? copy : in_input(id, position);
    const bool is_in_input = found && !copy;
    std::optional<ComputedCodes> computed;
    if (!found && is_coded(problem_, id)) found = in_computed_codes(id, position, computed.emplace());
    if (!found && gathers) found = gathered_operand(id, position);
    if (!found && is_shared && !is_padded) {
      if (const auto offset = position_in(base, id, position))
        found = {store_(base, node.dtype, nodes_[base].shape.size() - 1).buffer, node.dtype, *offset};
    }
    // A group may start at any k, so vectors stay aligned only if they run across K.
    if (!found) found = stored(id, node.dtype, splits_k ? side : k_axis, position);

    OperandView view = view_of_found(*found);
    view.groups = domain_.digits(found->offset, domain_.variables_of(group));
    view.is_grouped = product.op == Op::grouped_mm;
    view.computed = computed;
    if (is_in_input && is_coded(problem_, id))
      view.form = &problem_.arguments[view.buffer.index].quantized.value();
    return view;
  }

  OperandView source(const ir::Node& node, DType dtype) {
    return view_of_found(looked_up(node, position_, dtype));
  }

  /// Of a node that has the finder's shape, with one of its axes as columns and the others as batches.
  IndexTensor listed(ir::NodeId id, int axis) {
    const Found found = index_in_memory(id, position_);
    const Variables columns =
        domain_.variables_of(domain_.through(position_, coordinate_view(shape_, axis)).value());
    Variables batches = domain_.variables_of(position_);
    std::erase_if(batches, [&](int variable) { return std::ranges::count(columns, variable) > 0; });
    return {found.buffer,
            found.dtype,
            {domain_[found.offset].offset,
             domain_.digits(found.offset, batches),
             {},
             domain_.digits(found.offset, columns)}};
  }

  std::optional<OperandView> target(const ir::Node& node, const View& place) {
    const auto axis = static_cast<int>(node.attributes[0]);
    const auto [position, along] = with_free_axis(position_, shape_, node.shape, axis);
    const auto offset = domain_.through(position, place);
    if (!offset) return std::nullopt;
    const AffineId index =
        at(position_, shape_, table_strides(nodes_[node.operands[1]].shape, axis, shape_[axis]));
    const Lookup lookup{
        Lookup::Kind::winner, {}, node.shape[axis], domain_.digits(*offset, domain_.variables_of(along))};
    return view_of_found({{}, node.dtype, *offset, lookup, index});
  }

 private:
  struct Found {
    Buffer buffer;
    DType dtype;
    AffineId offset;
    std::optional<Lookup> lookup;
    AffineId index = 0;
  };

  /// Never needs a split, as long as no variable crosses an axis.
  AffineId at(AffineId position, const Dims& shape, const Dims& strides) {
    return domain_.through(position, view_of(shape, strides)).value();
  }

  AffineId operand_position(const Dims& operand, int k_axis, AffineId group) {
    Dims strides = contiguous_strides(operand);
    const AffineId k = at(k_, {operand[k_axis]}, {std::exchange(strides[k_axis], 0)});
    const AffineId groups = at(group, {domain_.range(group).most + 1}, {strides[0]});
    if (strides.size() > shape_.size()) strides = ir::spliced(strides, 0, 1);
    if (strides.size() < shape_.size()) strides = ir::spliced(strides, 0, 0, {0});
    return domain_.sum(at(position_, shape_, strides), domain_.sum(k, groups));
  }

  /// The position in `other`, whose shape differs along one axis, and the new variable for that axis.
  std::pair<AffineId, AffineId> with_free_axis(AffineId position, const Dims& shape, const Dims& other,
                                               int axis) {
    Dims strides = contiguous_strides(other);
    const AffineId along = domain_.add_variable(other[axis]);
    const AffineId moved = at(along, {other[axis]}, {std::exchange(strides[axis], 0)});
    return {domain_.sum(at(position, shape, strides), moved), along};
  }

  std::optional<Found> in_input(ir::NodeId id, AffineId position) {
    const auto inside = follow_layouts(problem_.graph, domain_, id, position);
    const ir::Node& input = nodes_[id];
    const auto offset = inside && input.op == Op::input
                            ? domain_.through(*inside, source_view(problem_, input))
                            : std::nullopt;
    if (!offset) return std::nullopt;
    return Found{{Buffer::Kind::argument, argument_position(input)}, input.dtype, *offset};
  }

  Found in_computed_codes(ir::NodeId id, AffineId position, ComputedCodes& computed) {
    const AffineId offset = follow_layouts(problem_.graph, domain_, id, position).value();
    const ir::Node& node = nodes_[id];
    const ir::Node& codes = nodes_[node.operands[0]];
    const ir::Node& scales = nodes_[node.operands[1]];
    computed = {codes.dtype == DType::e4m3 ? CodeType::e4m3 : CodeType::e5m2, node.shape[1]};
    if (!scales.shape.empty()) {
      const StoredNode table = store_(node.operands[1], DType::f32, 1);
      computed = {computed.type, node.shape[1] / scales.shape[0], table.buffer, table.strides[0]};
    }
    return {store_(node.operands[0], codes.dtype, 1).buffer, node.dtype, offset};
  }

  /// A broadcast is stored once.
  Found stored(ir::NodeId id, DType dtype, int axis, AffineId position) {
    const ir::Node& node = nodes_[id];
    const ir::NodeId source = node.op == Op::expand ? node.operands[0] : id;
    const StoredNode place = store_(source, dtype, axis);
    return {place.buffer, dtype,
            at(position, node.shape, broadcast_strides(nodes_[source].shape, place.strides))};
  }

  std::optional<Found> padded(ir::NodeId base, ir::NodeId view, AffineId position) {
    const ir::Node& node = nodes_[base];
    const auto inside = position_in(base, view, position);
    if (!inside || !split_by_axes(domain_, *inside, node.shape)) return std::nullopt;
    return stored(base, node.dtype, node.shape.size() - 1, *inside);
  }

  /// Kernels take int32 as well, so an index need not be widened.
  Found index_in_memory(ir::NodeId id, AffineId position) {
    ir::NodeId source = id;
    const auto inside = follow_layouts(problem_.graph, domain_, source, position);
    const ir::Node& node = nodes_[source];
    if (inside && node.op == Op::promote && nodes_[node.operands[0]].dtype == DType::i32) {
      if (const std::optional<Found> found = in_input(node.operands[0], *inside)) return *found;
    }
    return in_memory(id, nodes_[id].dtype, position);
  }

  Found in_memory(ir::NodeId id, DType dtype, AffineId position) {
    std::optional<Found> found = in_input(id, position);
    if (!found && spares_broadcasts_) found = under_broadcast(id, dtype, position);
    return found ? *found : stored(id, dtype, nodes_[id].shape.size() - 1, position);
  }

  /// Stores what the node is a broadcast of, so that a token's gradient is not
  /// stored for each of its experts.
  std::optional<Found> under_broadcast(ir::NodeId id, DType dtype, AffineId position) {
    ir::NodeId base = id;
    const auto inside = follow_layouts(problem_.graph, domain_, base, position);
    const Dims& shape = nodes_[base].shape;
    if (!inside || shape.empty() || element_count(shape) >= element_count(nodes_[id].shape) ||
        !split_by_axes(domain_, *inside, shape))
      return std::nullopt;
    return stored(base, dtype, shape.size() - 1, *inside);
  }

  Found looked_up(const ir::Node& node, AffineId position, DType dtype) {
    const auto axis = static_cast<int>(node.attributes[0]);
    const Dims& source = nodes_[node.operands[0]].shape;
    const ir::Node& index = nodes_[node.operands[1]];
    const auto [in_source, along] = with_free_axis(position, node.shape, source, axis);
    Found found = in_memory(node.operands[0], dtype, in_source);
    Lookup& lookup = found.lookup.emplace(Lookup{Lookup::Kind::list,
                                                 {.dtype = DType::i32},
                                                 source[axis],
                                                 domain_.digits(found.offset, domain_.variables_of(along))});
    if (node.op == Op::sum_along) {
      found.index = at(position, node.shape, table_strides(index.shape, axis, node.shape[axis] + 1));
      return found;
    }
    const Found places = index_in_memory(
        node.operands[1],
        at(position, node.shape, broadcast_strides(index.shape, contiguous_strides(index.shape))));
    lookup.kind = lookup_kind(node);
    lookup.index = {places.buffer, places.dtype};
    found.index = places.offset;
    return found;
  }

  /// Only whole rows, or whole steps of K, are worth gathering in a main loop.
  std::optional<Found> gathered_operand(ir::NodeId id, AffineId position) {
    const auto inside = follow_layouts(problem_.graph, domain_, id, position);
    const ir::Node& node = nodes_[id];
    if (!inside || node.op != Op::gather_along || !split_by_axes(domain_, *inside, node.shape))
      return std::nullopt;
    const Dims& index = nodes_[node.operands[1]].shape;
    const Variables moving =
        domain_.variables_of(at(*inside, node.shape, broadcast_strides(index, contiguous_strides(index))));
    const auto all_in = [&](AffineId axes) {
      return std::ranges::all_of(moving, [&](int variable) { return domain_.depends(axes, variable); });
    };
    if (!all_in(position_) && !all_in(k_)) return std::nullopt;
    return looked_up(node, *inside, node.dtype);
  }

  std::optional<AffineId> position_in(ir::NodeId base, ir::NodeId view, std::optional<AffineId> position) {
    for (; position && view != base; view = nodes_[view].operands[0])
      position = domain_.through(*position, layout_view(problem_.graph, nodes_[view]));
    return position;
  }

  [[nodiscard]] OperandView view_of_found(const Found& found) const {
    const auto start = [&](AffineId id) {
      return View{domain_[id].offset, domain_.digits(id, domain_.variables_of(position_))};
    };
    const auto along_k = [&](AffineId id) { return domain_.digits(id, domain_.variables_of(k_)); };
    OperandView view{found.buffer, found.dtype, start(found.offset), along_k(found.offset)};
    if (found.lookup) view.lookup = {*found.lookup, start(found.index), along_k(found.index)};
    return view;
  }

  const Problem& problem_;
  bool spares_broadcasts_;
  const std::vector<ir::Node>& nodes_;
  Dims shape_;
  StoreNode store_;
  Domain domain_;
  AffineId position_;
  AffineId k_ = domain_.add_variable(1);
};

}  // namespace

std::vector<SegmentView> product_operands(const Problem& problem, const ir::Node& product,
                                          const StoreNode& store, const std::vector<bool>& shared,
                                          bool gathers) {
  SourceFinder finder(problem, product.shape, store);
  std::vector<SegmentView> views;
  for (const auto& [operands, scale] : segments_of(problem.graph, product)) {
    // A coded operand has no stored copy to fall back on. So it goes first, before the other side's reshapes
    // can split a variable in a way that does not suit it.
    const int first = is_coded(problem, operands[1]) && !is_coded(problem, operands[0]) ? 1 : 0;
    SegmentView& view = views.emplace_back(SegmentView{.scale = scale});
    for (const int side : {first, 1 - first})
      view.operands[side] = finder.operand(product, operands[side], side, shared, gathers);
  }
  if (product.op == Op::grouped_mm) {
    const Dims& shape = problem.graph.nodes[product.operands[2]].shape;
    IndexTensor ends = SourceFinder(problem, shape, store).listed(product.operands[2], 0);
    std::swap(ends.map.batch, ends.map.column);
    views.front().groups = {ir::groups_split_k(product) ? Groups::Axis::k : Groups::Axis::rows, shape[0],
                            ends};
  }
  return views;
}

std::array<OperandView, 2> unplaced_operands(const Problem& problem, const ir::Node& product) {
  const StoreNode anywhere = [&](ir::NodeId id, DType /*dtype*/, int /*axis*/) {
    return StoredNode{{Buffer::Kind::temporary}, contiguous_strides(problem.graph.nodes[id].shape)};
  };
  return product_operands(problem, product, anywhere).front().operands;
}

OperandView indexed_source(const Problem& problem, const ir::Node& node, DType dtype, const StoreNode& store,
                           bool spares_broadcasts) {
  return SourceFinder(problem, node.shape, store, spares_broadcasts).source(node, dtype);
}

Lookup listed_index(const Problem& problem, const ir::Node& node, const StoreNode& store) {
  const auto axis = static_cast<int>(node.attributes[0]);
  SourceFinder finder(problem, problem.graph.nodes[node.operands[1]].shape, store);
  return {lookup_kind(node), finder.listed(node.operands[1], axis), node.shape[axis]};
}

std::optional<OperandView> scatter_target(const Problem& problem, const ir::Node& node, const View& place) {
  return SourceFinder(problem, problem.graph.nodes[node.operands[2]].shape, {}).target(node, place);
}

}  // namespace fusemm::lower
