// A graph without what only differentiation needs.
#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace fusemm::lower {

/// Annotations give way to their values. Where a value is rounded only to be held against a number, the
/// number moves instead. Nothing, if that would change nothing.
std::optional<ir::Graph> bare_graph(const ir::Graph& graph);

}  // namespace fusemm::lower
