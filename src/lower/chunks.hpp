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

}  // namespace fusemm::lower
