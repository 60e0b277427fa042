// The reasons for Detours. The first is known before the sweep. The others show only in its steps, so they
// mark what is to be stored, and return true if the sweep must run again.
#pragma once

#include <vector>

#include "lower/passes.hpp"

namespace fusemm::lower {

/// By node: whether it reads too many tensors and scalars for one kernel.
std::vector<bool> nodes_of_many_sources(const ir::Graph& graph);

/// Marks the products of which the steps compute over a quarter more than the whole.
bool mark_repeated_products(const ir::Graph& graph, const Grouping& grouping, std::vector<bool>& stored);

/// Marks the sums that are added up in two orders, if a choice could then contradict itself: the largest of
/// a normalised row would not be found in that row.
bool mark_repeated_sums(const ir::Graph& graph, const Grouping& grouping, std::vector<bool>& stored);

/// Marks the updates whose steps would overwrite an element that is yet to be read.
bool mark_early_updates(const Problem& problem, const std::vector<Step>& steps, std::vector<bool>& buffered);

}  // namespace fusemm::lower
