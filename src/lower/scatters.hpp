// How the sweep lowers copies and sums by index.
#pragma once

#include "lower/frontier.hpp"

namespace fusemm::lower {

/// A `scatter_along` is always in memory: one piece writes its first operand there, a later one writes its
/// values over that, and the pieces that wait for the node load it.
void visit_scatter(const Problem& problem, Frontier& frontier, ir::NodeId id);

/// Adds the step that inverts the index of a `sum_along` or a `scatter_along`, in this generation or an
/// earlier one. Equal ones are shared.
Inversion invert(const Problem& problem, Frontier& frontier, const ir::Node& node, int generation);

}  // namespace fusemm::lower
