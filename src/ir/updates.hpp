#pragma once

#include "ir/graph.hpp"

namespace fusemm::ir {

/// Throws unless each `update` is one result, and no two are of one argument.
void check_updates(const Graph& graph);

}  // namespace fusemm::ir
