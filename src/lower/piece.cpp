#include "lower/piece.hpp"

#include <algorithm>

namespace fusemm::lower {
namespace {

/// If `reduced` runs along only the innermost part of `axis`, moves the rest into `batch`. False if it runs
/// along another part, or too narrow a one.
bool narrow_to(const Domain& domain, AffineId reduced, Variables& axis, Variables& batch) {
  const auto is_reduced = [&](int variable) { return domain.depends(reduced, variable); };
  const auto first = std::find_if(axis.begin(), axis.end(), is_reduced);
  if (first == axis.end()) return true;
  if (!std::all_of(first, axis.end(), is_reduced)) return false;
  if (first == axis.begin()) return true;
  batch.insert(batch.end(), axis.begin(), first);
  axis.erase(axis.begin(), first);
  return domain.count(axis) >= kNarrowestAxis;
}

}  // namespace

std::optional<Axes> product_axes(const Domain& domain, const Structure& structure) {
  const PieceProduct& product = structure.product.value();
  Axes axes;
  for (const int variable : domain.variables_of(product.position)) {
    const bool moves_row = domain.depends(product.row, variable);
    const bool moves_column = domain.depends(product.column, variable);
    (moves_row == moves_column ? axes.batch : moves_row ? axes.row : axes.column).push_back(variable);
  }
  const auto& fold = structure.fold;
  const auto& span = structure.span;
  if (fold && !narrow_to(domain, *fold, axes.row, axes.batch)) return std::nullopt;
  if (fold && !narrow_to(domain, *fold, axes.column, axes.batch)) return std::nullopt;
  if (span) {
    if (!narrow_to(domain, *span, axes.column, axes.batch)) return std::nullopt;
    const Variables spanned = domain.variables_of(*span);
    if (!std::is_permutation(spanned.begin(), spanned.end(), axes.column.begin(), axes.column.end())) {
      return std::nullopt;
    }
  }
  const auto is_folded = [&](const Variables& axis) {
    return axis.empty() || domain.depends(*fold, axis[0]);
  };
  if (structure.top) {
    const Digits in_order{{domain.range(fold.value()).most + 1, 1}};
    const auto rises = [&](int variable) { return domain[product.position].slopes[variable] > 0; };
    if (domain.digits(*fold, axes.column) != in_order || !std::ranges::all_of(axes.column, rises))
      return std::nullopt;
  }
  if (fold && !is_folded(axes.row) && !is_folded(axes.column)) return std::nullopt;
  return axes;
}

std::optional<Piece> cut(Piece& piece, int variable, std::int64_t count) {
  for (const auto& reduced : {piece.structure.fold, piece.structure.span}) {
    if (reduced && piece.domain.depends(*reduced, variable)) return std::nullopt;
  }
  const auto& product = piece.structure.product;
  if (product && product->groups && piece.domain.depends(product->grouped, variable)) return std::nullopt;
  Piece rest = piece;
  rest.domain.keep(variable, count, piece.domain.extent(variable) - count);
  piece.domain.keep(variable, 0, count);
  return rest;
}

}  // namespace fusemm::lower
