// From one piece to its step.
#include <algorithm>

#include "lower/axes.hpp"
#include "lower/digits.hpp"
#include "lower/merge.hpp"
#include "lower/piece.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

/// An axis shorter than this takes in the next variable even if some map gains a digit by it.
constexpr std::int64_t kShortAxis = 32;

/// Chooses the axes of a piece with no product.
class FreeAxes {
 public:
  explicit FreeAxes(Piece& piece)
      : domain_(piece.domain),
        structure_(piece.structure),
        maps_{piece.target.offset},
        keeps_order_(piece.keeps_order || piece.structure.top) {
    // A row's scale is one store for the whole row, so the order of its target need not shape the axes.
    if (structure_.span && structure_.fold && piece.reducer == Op::amax) maps_.clear();
    if (piece.target.lookup) maps_.push_back(piece.target.index);
    // The axes follow the memory order of the store. A reduction writes little,
    // so it follows its largest load.
    AffineId guide = piece.target.offset;
    std::int64_t largest = 0;
    for (const TermId id : piece.resolved) {
      const PieceTerm& term = piece.terms[id];
      const Op op = term.instruction.op;
      if (term.is_alias || (op != Op::input && op != Op::arange)) continue;
      maps_.push_back(term.source.offset);
      if (term.source.lookup) maps_.push_back(term.source.index);
      const std::int64_t size = domain_.count(domain_.variables_of(term.source.offset));
      if ((structure_.fold || piece.follows_loads) && op == Op::input && size > largest) {
        largest = size;
        guide = term.source.offset;
      }
    }
    piece.domain.make_rising(guide);
    if (structure_.top) piece.domain.make_rising(structure_.fold.value());
    unplaced_ = domain_.variables_outside(guide);
    for (const int variable : domain_.variables_of(guide)) unplaced_.push_back(variable);
  }

  Axes choose() {
    Axes axes;
    const auto& reduced = structure_.span || !keeps_order_ ? structure_.span : structure_.fold;
    axes.column = reduced ? take_all_of(*reduced) : take_run();
    if (reduced && keeps_order_)
      axes.column = domain_.variables_of(structure_.top ? *structure_.fold : *reduced);
    const bool must_fold_rows = structure_.fold && !axes.column.empty() && !is_folded(axes.column[0]);
    axes.row = must_fold_rows ? take_all_of(*structure_.fold) : take_run();
    axes.batch = unplaced_;
    return axes;
  }

 private:
  [[nodiscard]] bool is_folded(int variable) const {
    return structure_.fold && domain_.depends(*structure_.fold, variable);
  }

  [[nodiscard]] bool extends(const Variables& run, int variable) const {
    if (run.empty()) return true;
    if (is_folded(variable) != is_folded(run[0])) return false;
    const auto merges = [&](AffineId map) { return domain_.digits(map, {variable, run[0]}).size() == 1; };
    return domain_.count(run) < kShortAxis || std::all_of(maps_.begin(), maps_.end(), merges);
  }

  Variables take_run() {
    Variables run;
    while (!unplaced_.empty() && extends(run, unplaced_.back())) {
      run.insert(run.begin(), unplaced_.back());
      unplaced_.pop_back();
    }
    return run;
  }

  Variables take_all_of(AffineId id) {
    Variables taken;
    Variables others;
    for (const int variable : unplaced_) (domain_.depends(id, variable) ? taken : others).push_back(variable);
    unplaced_ = others;
    return taken;
  }

  const Domain& domain_;
  const Structure& structure_;
  std::vector<AffineId> maps_;
  bool keeps_order_;
  Variables unplaced_;  ///< Not yet on an axis, the most contiguous last.
};

Axes axes_of(Piece& piece) {
  if (!piece.structure.product) return FreeAxes(piece).choose();
  piece.domain.make_rising(piece.structure.product->position);
  return product_axes(piece.domain, piece.structure).value();
}

class Emitter {
 public:
  Emitter(const Piece& piece, Axes axes) : piece_(piece), domain_(piece.domain), axes_(std::move(axes)) {}

  Step emit() {
    step_ = {domain_.count(axes_.batch), domain_.count(axes_.row), domain_.count(axes_.column)};
    if (const auto& product = piece_.structure.product) {
      step_.product = with_panel(*product, product->panels.front());
      if (product->panels.size() > 1) add_panel(*step_.product, with_panel(*product, product->panels.back()));
    }
    const int value = emit_terms();
    if (const auto& fold = piece_.structure.fold) {
      const int position = is_arg_reduction(piece_.reducer) ? add_index(*fold) : 0;
      step_.reductions.push_back({.op = piece_.reducer,
                                  .value = value,
                                  .position = position,
                                  .target = access(piece_.target),
                                  .may_approximate = piece_.may_approximate,
                                  .top = piece_.structure.top});
      classify_reductions(step_);
    } else {
      step_.stores.push_back({value, access(piece_.target)});
    }
    return std::move(step_);
  }

 private:
  /// Gives the instruction that holds the piece's value.
  int emit_terms() {
    std::vector<int> instruction_of(piece_.terms.size());
    for (auto id = piece_.resolved.rbegin(); id != piece_.resolved.rend(); ++id) {
      const PieceTerm& term = piece_.terms[*id];
      Instruction instruction = term.instruction;
      if (term.is_alias) {
        instruction_of[*id] = instruction_of[instruction.operands[0]];
      } else if (instruction.op == Op::arange) {
        instruction_of[*id] = add_index(term.source.offset);
      } else {
        for (int i = 0; i < operand_count(instruction); ++i) {
          instruction.operands[i] = instruction_of[instruction.operands[i]];
        }
        if (instruction.op == Op::input) instruction.slot = append(step_.loads, access(term.source));
        instruction_of[*id] = append(step_.program, instruction);
      }
    }
    return instruction_of[piece_.value];
  }

  int add_index(AffineId id) {
    return append(step_.program,
                  {.op = Op::arange, .dtype = DType::i64, .slot = append(step_.indices, map(id))});
  }

  template <class T>
  static int append(std::vector<T>& list, T item) {
    list.push_back(std::move(item));
    return static_cast<int>(list.size()) - 1;
  }

  [[nodiscard]] IndexMap map(AffineId id) const {
    return {domain_[id].offset, domain_.digits(id, axes_.batch), domain_.digits(id, axes_.row),
            domain_.digits(id, axes_.column)};
  }

  [[nodiscard]] Access access(const AffineAccess& place) const {
    Access found{place.buffer, place.dtype, map(place.offset), place.lookup, place.is_decoded};
    if (found.lookup) found.lookup->index.map = map(place.index);
    return found;
  }

  [[nodiscard]] Product with_panel(const PieceProduct& source, const PieceOperands& panel) const {
    Product product{.groups = source.groups};
    for (std::size_t segment = 0; segment < source.scales.size(); ++segment) {
      const auto operand = [&](const PieceOperands& side, const Variables& rows) {
        const auto starts = [&](AffineId id) {
          return IndexMap{domain_[id].offset, domain_.digits(id, axes_.batch), domain_.digits(id, rows)};
        };
        return make_operand(side.views[segment], starts(side.starts[segment]),
                            starts(side.index_starts[segment]));
      };
      product.segments.push_back({extent_of(panel.views[segment].k), operand(source.left, axes_.row),
                                  operand(panel, axes_.column), source.scales[segment]});
    }
    return product;
  }

  const Piece& piece_;
  const Domain& domain_;
  Axes axes_;
  Step step_;
};

}  // namespace

Step emit(Piece& piece) { return Emitter(piece, axes_of(piece)).emit(); }

}  // namespace fusemm::lower
