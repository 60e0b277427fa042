// A piece's terms of one node, while they are pending.
#pragma once

#include <optional>
#include <vector>

#include "lower/piece.hpp"

namespace fusemm::lower {

/// From the node's positions to the piece's target, if the piece only copies all of the node there.
std::optional<View> target_of_copy(const Piece& piece, const ir::Node& node, ir::NodeId id);

/// Has the piece load its terms of the node from what `generation` writes: row-major, or else by `place`.
void load(Piece& piece, ir::NodeId id, Buffer buffer, DType dtype, int generation,
          const std::optional<View>& place = {});

/// Sets the term's source to where `view` puts its position. False if no split keeps that affine.
bool locate(Piece& piece, TermId term, const View& view,
            AffineId AffineAccess::*field = &AffineAccess::offset);

bool locate_terms(Piece& piece, ir::NodeId id, const View& view,
                  AffineId AffineAccess::*field = &AffineAccess::offset);

/// Whether the piece only stores this reduction, each element once, and so can fold straight into its target.
bool is_folded_into_target(const Piece& piece, ir::NodeId id);

/// Moves the piece's terms of the node from pending to resolved, and returns them.
std::vector<TermId> resolve(Piece& piece, ir::NodeId id);

/// Leaves one pending term for each position, and counts those.
std::size_t merge_equal_terms(Piece& piece, ir::NodeId id);

}  // namespace fusemm::lower
