// Values stay in wide registers, except where a function would then contradict itself.
#pragma once

#include <optional>
#include <vector>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::ir {

/// `x` as a store to `dtype` would leave it: a cast that the numerical rules ask for, and not the program.
Value as_stored(const Value& x, DType dtype);

/// The graph's results with `as_stored` wherever it is missing, or nothing if it is missing nowhere:
///
/// - A narrow integer wraps before anything reads its high bits.
/// - A 16-bit value is rounded before it is compared with infinity. So are both sides of a comparison if
///   one of them is rounded or returned.
std::optional<std::vector<Value>> with_needed_roundings(const Graph& graph);

}  // namespace fusemm::ir
