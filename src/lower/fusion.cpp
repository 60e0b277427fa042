#include "lower/fusion.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

std::optional<PieceOperands> operands_at(Domain& domain, AffineId position,
                                         std::span<const SegmentView> segments, int side,
                                         ir::NodeId product) {
  PieceOperands operands{.product = product};
  for (const SegmentView& segment : segments) {
    const auto start = domain.through(position, segment.operands[side].start);
    const std::optional<LookupView>& lookup = segment.operands[side].lookup;
    const auto index_start = lookup ? domain.through(position, lookup->start) : start;
    if (!start || !index_start) return std::nullopt;
    operands.views.push_back(segment.operands[side]);
    operands.starts.push_back(*start);
    operands.index_starts.push_back(*index_start);
  }
  return operands;
}

bool same_operands(const Domain& domain, const PieceOperands& a, const PieceOperands& b) {
  const auto same_view = [](const OperandView& x, const OperandView& y) {
    return x.buffer == y.buffer && x.k == y.k && x.lookup == y.lookup && x.groups == y.groups;
  };
  const auto same_start = [&](AffineId x, AffineId y) { return domain[x] == domain[y]; };
  return std::ranges::equal(a.views, b.views, same_view) &&
         std::ranges::equal(a.starts, b.starts, same_start) &&
         std::ranges::equal(a.index_starts, b.index_starts, same_start);
}

/// The product at one position, with one panel.
std::optional<PieceProduct> product_at(Domain& domain, AffineId position, ir::NodeId id, const Dims& shape,
                                       std::span<const SegmentView> segments) {
  // Along a broadcast, the same sums would be made many times.
  if (!domain.variables_outside(position).empty()) return std::nullopt;
  const std::int64_t rows = shape[shape.size() - 2];
  const std::int64_t columns = shape[shape.size() - 1];
  const Dims matrices{element_count(shape) / (rows * columns), rows, columns};
  const auto row = domain.through(position, view_of(matrices, {rows, 1, 0}));
  const auto column = domain.through(position, view_of(matrices, {columns, 0, 1}));
  const auto left = operands_at(domain, position, segments, 0, id);
  const auto right = row && column && left ? operands_at(domain, position, segments, 1, id) : std::nullopt;
  if (!right) return std::nullopt;
  PieceProduct product{*left, {*right}, {}, position, *row, *column};
  for (const SegmentView& segment : segments) product.scales.push_back(segment.scale);
  product.groups = segments.front().groups;
  if (!product.groups) return product;
  const bool splits_k = product.groups->axis == Groups::Axis::k;
  const auto grouped = splits_k ? domain.through(position, view_of(matrices, {1, 0, 0})) : row;
  if (!grouped || domain.count(domain.variables_of(*grouped)) != (splits_k ? matrices[0] : rows))
    return std::nullopt;
  product.grouped = *grouped;
  return product;
}

/// The slot of `panel`, which is added if it is new.
int slot_of_panel(const Domain& domain, PieceProduct& product, const PieceOperands& panel) {
  for (int slot = 0; slot < std::ssize(product.panels); ++slot) {
    if (same_operands(domain, product.panels[slot], panel)) return slot;
  }
  product.panels.push_back(panel);
  return static_cast<int>(product.panels.size()) - 1;
}

/// Whether the step's batches, or else its rows, are just what the groups split.
bool suits_groups(const Domain& domain, const Structure& structure, const Axes& axes) {
  const PieceProduct& product = structure.product.value();
  const Variables grouped = domain.variables_of(product.grouped);
  if (product.groups.value().axis == Groups::Axis::k) return axes.batch == grouped;
  const auto is_folded = [&](int variable) { return domain.depends(*structure.fold, variable); };
  return axes.batch.empty() && axes.row == grouped &&
         (!structure.fold ||
          (std::ranges::any_of(axes.column, is_folded) && std::ranges::none_of(axes.row, is_folded)));
}

bool fits_one_step(const Domain& domain, const Structure& structure, const Capabilities& capabilities) {
  if (!structure.product) return true;
  const std::vector<PieceOperands>& panels = structure.product->panels;
  const auto axes = product_axes(domain, structure);
  if (!axes || std::ssize(panels) > capabilities.panels) return false;
  if (structure.product->groups && !suits_groups(domain, structure, *axes)) return false;
  if (structure.span && domain.count(axes->column) * std::ssize(panels) > capabilities.row_span) return false;
  if (!capabilities.column_blocks && (structure.span || structure.fold) &&
      domain.count(axes->column) < domain.count(domain.variables_of(structure.product->column)))
    return false;
  // An axis of one row counts as folded, so a single row would fuse a reduction over batches where several
  // rows could not.
  const auto is_folded = [&](const Variables& axis) {
    return !axis.empty() && domain.depends(*structure.fold, axis[0]);
  };
  if (capabilities.is_batch_invariant && structure.fold && !is_folded(axes->row) && !is_folded(axes->column))
    return false;
  // A panel is the same for every row.
  const auto follows_columns = [&](AffineId start) {
    return std::ranges::all_of(domain.variables_of(start), [&](int variable) {
      return domain.depends(structure.product->column, variable);
    });
  };
  if (!std::ranges::all_of(panels.back().starts, follows_columns) ||
      !std::ranges::all_of(panels.back().index_starts, follows_columns))
    return false;
  return can_pair(panels.front(), panels.back());
}

bool are_coded_alike(const QuantizedForm* a, const QuantizedForm* b) {
  if (a == nullptr || b == nullptr) return a == b;
  return a->type == b->type && a->group() == b->group() && a->has_zero_points == b->has_zero_points &&
         a->table_dtype() == b->table_dtype() && a->block_rows() == b->block_rows() &&
         a->scales_whole_rows() == b->scales_whole_rows();
}

bool are_computed_alike(const std::optional<ComputedCodes>& a, const std::optional<ComputedCodes>& b) {
  if (!a || !b) return !a && !b;
  return a->type == b->type && a->group == b->group && a->pitch == b->pitch;
}

}  // namespace

bool can_pair(const PieceOperands& a, const PieceOperands& b) {
  const auto is_contiguous = [](const Digits& k) { return k.empty() || k.back().stride == 1; };
  return std::ranges::equal(a.views, b.views, [&](const OperandView& x, const OperandView& y) {
    return x.dtype == y.dtype && is_contiguous(x.k) == is_contiguous(y.k) &&
           are_coded_alike(x.form, y.form) && are_computed_alike(x.computed, y.computed);
  });
}

std::optional<Structure> fuse_product(Piece& piece, const ir::Graph& graph, ir::NodeId id,
                                      std::span<const SegmentView> segments,
                                      const Capabilities& capabilities) {
  Domain& domain = piece.domain;
  Structure structure = piece.structure;
  for (const TermId term : piece.pending.at(id)) {
    const auto product = product_at(domain, piece.terms[term].position, id, graph.nodes[id].shape, segments);
    if (!product) return std::nullopt;
    if (!structure.product) structure.product = product;
    if (!same_operands(domain, structure.product->left, product->left) ||
        structure.product->scales != product->scales || structure.product->groups != product->groups)
      return std::nullopt;
    if (product->groups && domain[structure.product->grouped] != domain[product->grouped])
      return std::nullopt;
    piece.terms[term].instruction.slot = slot_of_panel(domain, *structure.product, product->panels.front());
    if (!fits_one_step(domain, structure, capabilities)) return std::nullopt;
  }
  return structure;
}

std::optional<Structure> fuse_row_reduction(Piece& piece, const ir::Graph& graph, ir::NodeId id,
                                            const Capabilities& capabilities) {
  const ir::Node& node = graph.nodes[id];
  const ReductionViews views = reduction_views(graph, node);
  if (is_arg_reduction(node.op)) return std::nullopt;
  if (views.count == 1 || views.count > std::max(capabilities.row_span, capabilities.long_row_span))
    return std::nullopt;
  const bool is_long = views.count > capabilities.row_span;
  // A long reduction along any other axis would stride through memory. Under batch_invariant a short one is
  // refused too, so that the choice is the same for one row as for many.
  if ((is_long || capabilities.is_batch_invariant) && !reduces_last_axis(node)) return std::nullopt;
  Domain& domain = piece.domain;
  Structure structure = piece.structure;
  for (const TermId term_id : piece.pending.at(id)) {
    PieceTerm& term = piece.terms[term_id];
    // The piece's elements that share a reduced value must match, one for one, the elements that it folds.
    const Variables sharing = domain.variables_outside(term.position);
    if (domain.count(sharing) != views.count) return std::nullopt;
    if (!structure.span) structure.span = domain.numbering(sharing);
    if (domain.variables_of(*structure.span) != sharing) return std::nullopt;
    const auto kept = domain.through(term.position, views.kept);
    const auto folded = domain.through(*structure.span, views.folded);
    if (!kept || !folded) return std::nullopt;
    term.source.offset = domain.sum(*kept, *folded);
  }
  if (structure.top && domain.range(structure.fold.value()).most + 1 != views.count) return std::nullopt;
  if (structure.fold) {
    const Variables columns = domain.variables_of(structure.span.value());
    const auto folded = std::count_if(columns.begin(), columns.end(), [&](int variable) {
      return domain.depends(*structure.fold, variable);
    });
    if ((is_long || structure.top || folded != 0) && folded != std::ssize(columns)) return std::nullopt;
  }
  if (!fits_one_step(domain, structure, capabilities)) return std::nullopt;
  return structure;
}

}  // namespace fusemm::lower
