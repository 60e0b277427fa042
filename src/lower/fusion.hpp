// Whether a piece can compute a product or a reduction itself.
#pragma once

#include <optional>

#include "lower/lower.hpp"
#include "lower/piece.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {

/// Whether one loader can fetch both panels.
bool can_pair(const PieceOperands& a, const PieceOperands& b);

/// Notes which panel each of the piece's pending terms of the node reads. Returns the structure that the
/// piece would then have, or nothing if the node has to come from a temporary.
std::optional<Structure> fuse_product(Piece& piece, const ir::Graph& graph, ir::NodeId id,
                                      std::span<const SegmentView> segments,
                                      const Capabilities& capabilities);

/// The same for a reduction along a row, whose result the program goes on to use.
std::optional<Structure> fuse_row_reduction(Piece& piece, const ir::Graph& graph, ir::NodeId id,
                                            const Capabilities& capabilities);

}  // namespace fusemm::lower
