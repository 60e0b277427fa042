// Whether a piece can compute a product or a reduction itself.
#pragma once

#include <optional>

#include "lower/lower.hpp"
#include "lower/piece.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {

/// Whether one loader can fetch both panels.
bool can_pair(const PieceOperands& a, const PieceOperands& b);

/// Notes in the piece's pending terms of the node what they read. Returns what the piece's structure would
/// become, or nothing if the node has to come from a temporary.
std::optional<Structure> fuse_product(Piece& piece, const ir::Graph& graph, ir::NodeId id,
                                      std::span<const SegmentView> segments, const Limits& limits);

/// The same for a reduction, as an instruction of the program.
std::optional<Structure> fuse_row_reduction(Piece& piece, const ir::Graph& graph, ir::NodeId id,
                                            const Limits& limits);

}  // namespace fusemm::lower
