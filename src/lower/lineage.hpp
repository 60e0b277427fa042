// What the nodes before a node, or after it, say of how to quantize it.
#pragma once

#include <vector>

#include "lower/lower.hpp"

namespace fusemm::lower {

struct Lineage {
  bool follows_product = false;
  bool in_epilogue = false;     ///< As in Traits.
  bool follows_groups = false;  ///< The last of those products is a grouped one.
  bool reads_codes = false;     ///< It is made from a quantized tensor.
  bool reads_values = false;    ///< It is made from any other.
  bool is_exponent = false;     ///< As logits are. An error in it grows into a factor.
};

/// By node.
std::vector<Lineage> lineages_of(const Problem& problem, const Limits& limits);

/// Whether an epilogue makes the node, and can reduce runs of this length in its rows of `k`.
bool epilogue_spans(const Lineage& lineage, std::int64_t run, std::int64_t k, const Limits& limits);

}  // namespace fusemm::lower
