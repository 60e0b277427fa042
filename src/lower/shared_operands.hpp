// Which operands are stored once, row-major, and not once for each product with its K contiguous.
#pragma once

#include <vector>

#include "lower/problem.hpp"

namespace fusemm::lower {

/// By node: whether products take it both as it is and transposed, as a backward pass takes a gradient.
///
/// - `spares_transposes` adds the 16-bit nodes whose K runs down their rows,
///   which tensor cores take as they are.
/// - Nodes whose rows need padding are left out. `pads` keeps the 16-bit ones, even arguments.
std::vector<bool> shared_operands(const Problem& problem, bool spares_transposes, bool pads);

struct Rearrangement {
  ir::NodeId base = 0;
  bool permutes = false;  ///< There is a `permute` on the way from it.
};

/// The node under a chain of reshapes and permutations.
Rearrangement rearranged_from(const ir::Graph& graph, ir::NodeId id);

/// Whether rows without gaps would start at addresses that are not multiples of kMaxAlignment.
bool needs_padding(const ir::Node& node);

}  // namespace fusemm::lower
