// In which kernel each node of a graph would first be known, if every epilogue did all that it can.
#pragma once

#include <compare>
#include <vector>

#include "lower/lower.hpp"

namespace fusemm::lower {

struct Level {
  int product = 0;  ///< From 1. Products of one left operand share a number, and 0 is before any.
  int pass = 0;     ///< 0 is the product's epilogue. Passes over memory follow it.

  friend auto operator<=>(const Level&, const Level&) = default;
};

/// All by node.
struct Levels {
  std::vector<Level> of;
  std::vector<bool> reads_memory;  ///< Its operands are stored for it, as those of a product are.
  std::vector<bool> is_stored;     ///< It is such an operand, or a result.
};

Levels levels_of(const ir::Graph& graph, const Capabilities& capabilities);

}  // namespace fusemm::lower
