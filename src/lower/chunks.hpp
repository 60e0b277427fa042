// Pipelines that never hold the whole of a wide matrix.
#pragma once

#include <optional>

#include "lower/assembly.hpp"
#include "lower/lower.hpp"

namespace fusemm::lower {

/// A loop over chunks of the rows of the problem's widest matrix, with what comes before and after it.
/// Nothing, unless `chunk_rows` asks for one or it beats `whole`, which is the draft without a loop.
/// `unquantized` drafts the gradient of a softmax, whose range is too wide for fp8.
std::optional<Draft> draft_in_chunks(const Problem& problem, const Capabilities& capabilities,
                                     const Draft& whole, const Drafter& drafter, const Drafter& unquantized);

}  // namespace fusemm::lower
