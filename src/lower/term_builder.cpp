#include "lower/term_builder.hpp"

#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "lower/fusion.hpp"
#include "lower/terms.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

using ir::NodeId;
using ir::Op;
using ir::OpKind;

/// Whether a store to `target` gives the same without the conversion from `from` to `to` before it.
bool store_implies(DType from, DType to, DType target) {
  return to == target || (from == DType::f32 && to == DType::f64) || (from == DType::i32 && to == DType::i64);
}

}  // namespace

TermBuilder::TermBuilder(const Problem& problem, const Capabilities& capabilities,
                         const std::vector<Traits>& traits, const std::vector<bool>& is_behind_wide_result,
                         Frontier& frontier)
    : problem_(problem),
      graph_(problem.graph),
      capabilities_(capabilities),
      short_rows_(capabilities),
      traits_(traits),
      is_behind_wide_result_(is_behind_wide_result),
      frontier_(frontier) {
  short_rows_.long_row_span = 0;
}

std::optional<Structure> TermBuilder::prepare(Piece& piece, NodeId id, const NodeSources& sources) {
  const ir::Node& node = graph_.nodes[id];
  const OpKind kind = ir::info(node.op).kind;
  bool possible = true;
  if (is_product(node)) return fuse_product(piece, graph_, id, sources.segments, capabilities_);
  if (kind == OpKind::reduction) {
    if (!is_folded_into_target(piece, id)) {
      if (capabilities_.halves_rows) cut_into_halves(piece, id);
      return fuse_row_reduction(piece, graph_, id, awaits_product(piece, id) ? short_rows_ : capabilities_);
    }
    possible = locate_terms(piece, id, reduction_views(graph_, node).kept);
  } else if (node.op == Op::concat) {
    for (const TermId term : piece.pending.at(id)) possible = possible && choose_side(piece, node, term);
  } else if (kind == OpKind::layout) {
    possible = locate_terms(piece, id, layout_view(graph_, node));
  } else if (kind == OpKind::indexing) {
    // A gather from an arange only checks its index. Storing it checks each index once, and not again for
    // every element that it is compared with.
    const auto is_repeated = [&](TermId term) {
      return !piece.domain.variables_outside(piece.terms[term].position).empty();
    };
    if (node.op == Op::gather_along && graph_.nodes[node.operands[0]].op == Op::arange &&
        std::ranges::any_of(piece.pending.at(id), is_repeated))
      return std::nullopt;
    possible = locate_terms(piece, id, sources.indexed.start) &&
               locate_terms(piece, id, sources.indexed.lookup.value().start, &AffineAccess::index);
  } else if (node.op == Op::input || node.op == Op::arange) {
    possible = locate_terms(piece, id, source_view(problem_, node));
  }
  return possible ? std::optional(piece.structure) : std::nullopt;
}

/// Whether the piece needs a product that does not lead to the node. A long row would keep that product out.
bool TermBuilder::awaits_product(const Piece& piece, NodeId id) const {
  return std::ranges::any_of(piece.pending, [&](const auto& needed) {
    return traits_[needed.first].in_epilogue && traits_[needed.first].stage >= traits_[id].stage;
  });
}

/// Cuts the piece's rows in two, if it has whole rows and the reduction adds up their pairs (see halve_rows).
void TermBuilder::cut_into_halves(Piece& piece, NodeId id) {
  const Domain& domain = piece.domain;
  const Variables row = domain.variables_outside(piece.terms[piece.pending.at(id).front()].position);
  if (domain.count(row) == 2 * reduction_views(graph_, graph_.nodes[id]).count &&
      domain.extent(row.front()) % 2 == 0)
    frontier_.cut_off(piece, row.front(), domain.extent(row.front()) / 2);
}

/// Cuts the piece until the term of a concat lies on one side of the seam.
bool TermBuilder::choose_side(Piece& piece, const ir::Node& node, TermId term) {
  Domain& domain = piece.domain;
  const auto axis = static_cast<int>(node.attributes[0]);
  const std::int64_t seam = graph_.nodes[node.operands[0]].shape[axis];
  const AffineId position = piece.terms[term].position;
  const auto index = domain.through(position, coordinate_view(node.shape, axis));
  if (!index) return false;
  while (domain.range(*index).least < seam && domain.range(*index).most >= seam) {
    // Equal halves pair up again later. Any other concat that is broadcast is small, so it is stored.
    if (2 * seam != node.shape[axis] && !domain.variables_outside(position).empty()) return false;
    domain.make_rising(*index);
    const int variable = domain.variables_of(*index).front();
    const std::int64_t past_seam = (domain.range(*index).most - seam) / domain[*index].slopes[variable] + 1;
    if (!frontier_.cut_off(piece, variable, std::max<std::int64_t>(domain.extent(variable) - past_seam, 1)))
      return false;
  }
  const int side = domain.range(*index).least < seam ? 0 : 1;
  piece.terms[term].instruction.slot = side;
  return locate(piece, term, concat_view(graph_, node, side));
}

void TermBuilder::compute(Piece& piece, NodeId id, const NodeSources& sources, Structure structure) {
  const ir::Node& node = graph_.nodes[id];
  const OpKind kind = ir::info(node.op).kind;
  piece.structure = std::move(structure);
  // A reduction over the first axis mixes rows anyway, so its order need not be fixed.
  if (kind == OpKind::reduction && capabilities_.is_batch_invariant)
    piece.keeps_order |= node.attributes[0] > 0 || reduces_last_axis(node);
  if (kind == OpKind::reduction && is_folded_into_target(piece, id)) return fold_into_target(piece, id);
  if (kind == OpKind::reduction) piece.reductions.emplace(id, false);
  for (const TermId term_id : resolve(piece, id)) {
    PieceTerm term = piece.terms[term_id];
    Instruction& instruction = term.instruction;
    instruction = {node.op, converted_type(node), {}, instruction.slot, node.literal};
    instruction.is_as_stored = ir::is_as_stored(node);
    instruction.is_rough = (node.op == Op::exp || node.op == Op::abs) && !node.attributes.empty();
    instruction.is_exact = node.op == Op::div && !node.attributes.empty();
    piece.follows_loads |= instruction.is_rough && node.op == Op::abs;
    if (kind == OpKind::layout || kind == OpKind::reduction) {
      const int side = std::exchange(instruction.slot, 0);
      instruction.operands[0] = frontier_.demand(piece, node.operands[side], term.source.offset);
    } else if (kind == OpKind::pointwise) {
      for (int i = 0; i < ir::info(node.op).operands; ++i) {
        instruction.operands[i] = frontier_.demand(piece, node.operands[i], term.position);
      }
    } else if (node.op == Op::input) {
      term.source = {{Buffer::Kind::argument, argument_position(node)}, node.dtype, term.source.offset};
      term.source.is_decoded = is_coded(problem_, id);
    } else if (kind == OpKind::indexing) {
      instruction.op = Op::input;
      term.source = {sources.indexed.buffer, sources.indexed.dtype, term.source.offset,
                     sources.indexed.lookup.value().lookup, term.source.index};
    } else if (kind == OpKind::product) {
      instruction.op = Op::matmul;
    } else if (node.op == Op::scalar) {
      instruction.slot = argument_position(node);
    }
    const bool is_stored = term_id == piece.value && !piece.structure.fold;
    term.is_alias =
        kind == OpKind::layout || is_needless_conversion(node, is_stored ? &piece.target : nullptr);
    if (is_stored && term.is_alias) piece.value = instruction.operands[0];
    piece.terms[term_id] = term;
  }
}

/// `store` is where the node's value goes, if it goes nowhere else.
bool TermBuilder::is_needless_conversion(const ir::Node& node, const AffineAccess* store) const {
  if (!is_conversion(node.op)) return false;
  const DType from = register_type(graph_.nodes[node.operands[0]].dtype);
  const DType to = converted_type(node);
  return from == to || (store != nullptr && store_implies(from, to, store->dtype));
}

void TermBuilder::fold_into_target(Piece& piece, NodeId id) {
  const ir::Node& node = graph_.nodes[id];
  const ReductionViews views = reduction_views(graph_, node);
  const AffineId fold = piece.domain.add_variable(views.count);
  const AffineId folded = piece.domain.through(fold, views.folded).value();
  const AffineId position = piece.domain.sum(piece.terms[piece.value].source.offset, folded);
  piece.pending.erase(id);
  // Only aliases that led to the reduction were there.
  piece.resolved.clear();
  piece.structure.fold = fold;
  piece.reducer = node.op;
  if (piece.target.buffer.kind == Buffer::Kind::temporary) piece.reductions.emplace(id, true);
  // The sums within a backward pass have rounded terms anyway.
  piece.may_approximate =
      problem_.has_new_results && node.op == Op::sum && !is_behind_wide_result_[id] &&
      (piece.target.buffer.kind == Buffer::Kind::temporary || capabilities_.rounds_intermediates);

  piece.value = frontier_.demand(piece, node.operands[0], position);
}

}  // namespace fusemm::lower
