// A wide matrix as a scale for each row, times what is known before its rows are reduced.
#pragma once

#include <optional>
#include <vector>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::lower {

/// The matrix is scale * exp(exponent - shift) * rest, but for at most one element of each row.
struct RowFactors {
  Value exponent;  ///< In the shape that it has in the graph, as the next is. All else has two axes.
  Value largest;   ///< Of each row of that.
  Value rest;
  Value scale;
  /// The mask of those elements, and the column that it compares with.
  std::optional<std::pair<Value, Value>> exception;
  std::vector<ir::NodeId> normalisers;  ///< Each `sumexp` and `logsumexp` of the exponent's rows.
};

/// `values` has one for each node of the graph, and `shift` one for each row. Nothing, unless the node waits
/// for a reduction of its rows, and has that form.
std::optional<RowFactors> factor_rows(const ir::Graph& graph, const std::vector<Value>& values,
                                      ir::NodeId matrix, const Value& shift);

}  // namespace fusemm::lower
