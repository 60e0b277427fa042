// What a node is made from and what it feeds, as far as that decides how to quantize it.
#pragma once

#include <vector>

#include "lower/lower.hpp"

namespace fusemm::lower {

struct Lineage {
  bool follows_product = false;
  bool in_epilogue = false;     ///< As in Traits.
  bool follows_groups = false;  ///< The last of those products is a grouped one.
  bool reads_codes = false;     ///< It is made from a quantized tensor.
  bool reads_values = false;    ///< It is made from a tensor that is not quantized.
  bool is_exponent = false;     ///< It is exponentiated, as logits are, so an error in it becomes a factor.
};

/// By node.
std::vector<Lineage> lineages_of(const Problem& problem, const Capabilities& capabilities);

/// Whether an epilogue makes the node, and can reduce runs of this length in its rows of `k`.
bool epilogue_spans(const Lineage& lineage, std::int64_t run, std::int64_t k,
                    const Capabilities& capabilities);

}  // namespace fusemm::lower
