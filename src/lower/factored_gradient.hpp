// The gradient of a softmax over a product, as a scale for each row times what the product's epilogue can
// store. The products that take it then need no pass over it first.
#pragma once

#include <optional>

#include "lower/assembly.hpp"

namespace fusemm::lower {

/// Nothing, unless the largest operand of the problem is such a gradient.
std::optional<Draft> draft_factored(const Problem& problem, const Drafter& drafter);

}  // namespace fusemm::lower
