// Pipelines that never hold the whole of a wide matrix.
#pragma once

#include <optional>

#include "lower/assembly.hpp"
#include "lower/lower.hpp"

namespace fusemm::lower {

/// A loop over chunks of the rows of the problem's widest matrix, with what comes before and after it.
/// Nothing, unless that is asked for or is better than `whole`, which `drafter` has made of the problem.
/// `unquantized` drafts the gradient of a softmax, which spans more than fp8's range.
std::optional<Draft> draft_in_chunks(const Problem& problem, const Limits& limits, const Draft& whole,
                                     const Drafter& drafter, const Drafter& unquantized);

/// Of a problem whose products take the gradient of a softmax over another product. The gradient is a scale
/// for each row times what that product's epilogue can store, so no pass over it need come between them.
std::optional<Draft> draft_factored(const Problem& problem, const Drafter& drafter);

}  // namespace fusemm::lower
