#include "lower/terms.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "core/dtype.hpp"

namespace fusemm::lower {

std::optional<View> target_of_copy(const Piece& piece, const ir::Node& node, ir::NodeId id) {
  if (piece.pending.at(id).front() != piece.value || piece.structure.fold || piece.target.lookup ||
      piece.target.dtype != node.dtype)
    return std::nullopt;
  Domain domain = piece.domain;
  const AffineId position = piece.terms[piece.value].position;
  domain.make_rising(position);
  const Variables variables = domain.variables_of(position);
  if (!domain.variables_outside(position).empty() || domain.count(variables) != element_count(node.shape))
    return std::nullopt;
  return View{domain[piece.target.offset].offset, domain.digits(piece.target.offset, variables)};
}

void load(Piece& piece, ir::NodeId id, Buffer buffer, DType dtype, int generation,
          const std::optional<View>& place) {
  piece.first_dependency = std::min(piece.first_dependency, generation);
  for (const TermId term : resolve(piece, id)) {
    const AffineId position = piece.terms[term].position;
    piece.terms[term].instruction = {.op = ir::Op::input, .dtype = register_type(dtype)};
    piece.terms[term].source = {buffer, dtype,
                                place ? piece.domain.through(position, *place).value() : position};
  }
}

bool locate(Piece& piece, TermId term, const View& view, AffineId AffineAccess::*field) {
  const auto source = piece.domain.through(piece.terms[term].position, view);
  if (source) piece.terms[term].source.*field = *source;
  return source.has_value();
}

bool locate_terms(Piece& piece, ir::NodeId id, const View& view, AffineId AffineAccess::*field) {
  const std::vector<TermId>& terms = piece.pending.at(id);
  return std::all_of(terms.begin(), terms.end(),
                     [&](TermId term) { return locate(piece, term, view, field); });
}

bool is_folded_into_target(const Piece& piece, ir::NodeId id) {
  return piece.pending.at(id).front() == piece.value && !piece.structure.fold && !piece.target.lookup &&
         piece.domain.variables_outside(piece.terms[piece.value].position).empty();
}

std::vector<TermId> resolve(Piece& piece, ir::NodeId id) {
  std::vector<TermId> terms = std::move(piece.pending.extract(id).mapped());
  piece.resolved.insert(piece.resolved.end(), terms.begin(), terms.end());
  return terms;
}

std::size_t merge_equal_terms(Piece& piece, ir::NodeId id) {
  std::vector<TermId>& terms = piece.pending.at(id);
  if (terms.size() == 1) return 1;
  std::map<Affine, TermId> first_at;
  for (const TermId term : std::exchange(terms, {})) {
    const TermId first = first_at.emplace(piece.domain[piece.terms[term].position], term).first->second;
    (first == term ? terms : piece.resolved).push_back(term);
    piece.terms[term].is_alias = first != term;
    piece.terms[term].instruction.operands[0] = first;
  }
  return terms.size();
}

}  // namespace fusemm::lower
