// A piece is part of one tensor that must be written, with the expression that gives each of its elements.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "lower/sources.hpp"

namespace fusemm::lower {

using TermId = int;

/// An axis is narrowed for the sake of a reduction only if this much of it is left to fill a tile.
inline constexpr std::int64_t kNarrowestAxis = 32;

/// An Access over a piece's domain.
struct AffineAccess {
  Buffer buffer;
  DType dtype = DType::f32;
  AffineId offset = 0;
  std::optional<Lookup> lookup;
  AffineId index = 0;  ///< In place of the map of the lookup's index.
  bool is_decoded = false;
};

/// One node's value at one position.
struct PieceTerm {
  AffineId position = 0;    ///< Row-major, in the node.
  Instruction instruction;  ///< Its operands are terms. The slot of a concat is the side that it takes.
  bool is_alias = false;    ///< Of its first operand.
  /// What a load reads. For an arange, `offset` is its value. For a layout op or a reduction, it is the
  /// position in the operand.
  AffineAccess source;
};

/// One operand of each of a product's segments.
struct PieceOperands {
  std::vector<OperandView> views;
  std::vector<AffineId> starts;
  std::vector<AffineId> index_starts;  ///< The same as `starts` where there is no index.
  ir::NodeId product = 0;
};

struct PieceProduct {
  PieceOperands left;
  std::vector<PieceOperands> panels;
  std::vector<Scale> scales;
  AffineId position = 0;  ///< In the first panel's product.
  AffineId row = 0;       ///< That position's row, counted through all batches.
  AffineId column = 0;    ///< And its column, likewise.
  std::optional<Groups> groups;
  AffineId grouped = 0;  ///< With groups: the row, or the group of K. The piece must cover all of them.
};

/// The product and reductions that a piece has taken on. They decide its step's rows and columns.
struct Structure {
  std::optional<PieceProduct> product;
  std::optional<AffineId> span;  ///< Numbers the elements that the program's own reductions fold.
  std::optional<AffineId> fold;  ///< Numbers the elements that are folded into one of the target.
  std::optional<TopK> top;       ///< With it, those elements must be the step's columns, in order.
};

/// A reduction's node, and whether it is folded into a temporary. If not, the program has it in place.
using ReductionUse = std::pair<ir::NodeId, bool>;

struct Piece {
  Domain domain;
  Structure structure;
  std::vector<PieceTerm> terms;
  std::map<ir::NodeId, std::vector<TermId>> pending;  ///< Terms whose instruction is not yet known.
  std::vector<TermId> resolved;                       ///< The others, each before its operands.

  AffineAccess target;
  TermId value = 0;              ///< What is stored, or folded.
  ir::Op reducer = ir::Op::sum;  ///< These two are used if the structure has a fold.
  bool may_approximate = false;
  /// Without a product, what it reduces must be the step's columns, in order, whatever the strides.
  bool keeps_order = false;
  /// It makes the scales or the codes of an fp8 operand. Its axes then follow its loads and not its store,
  /// and it joins other steps that load the same.
  bool follows_loads = false;
  std::set<ReductionUse> reductions;  ///< Those that it computes, for its own terms or for other pieces.

  std::optional<int> updates;      ///< The argument whose memory the target is.
  bool is_scattered_over = false;  ///< A later piece overwrites some of what it writes.
  bool is_dropped = false;         ///< A scatter has taken over its target, so it becomes no step.
  int root = 0;                    ///< Pieces that were cut from one tensor share it.
  /// Pieces run from the highest generation down to 0. Those of one generation are independent.
  int generation = 0;
  /// The lowest generation of a temporary that it loads.
  int first_dependency = std::numeric_limits<int>::max();
};

/// The variables that make up each axis of a step.
struct Axes {
  Variables batch;
  Variables row;
  Variables column;
};

/// Nothing, if the structure's reductions cannot follow its product in one step.
std::optional<Axes> product_axes(const Domain& domain, const Structure& structure);

/// Leaves the first `count` values of a variable in `piece`, and returns a piece with the rest. Nothing, if a
/// reduction or the product's groups run along the variable.
std::optional<Piece> cut(Piece& piece, int variable, std::int64_t count);

/// A step that does just this piece. Its program may repeat itself. May reverse variables of the piece.
Step emit(Piece& piece);

}  // namespace fusemm::lower
