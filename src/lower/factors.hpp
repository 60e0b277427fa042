// A wide matrix as a scale for each row, times what is known before its rows are reduced.
#pragma once

#include <optional>
#include <vector>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::lower {

/// The outer product of a value for each row and one for each column.
struct RankOne {
  Value by_row;
  Value by_column;  ///< Of size 1, if it is the same for all.
};

/// The matrix is scale * exp(exponent - shift) * rest + offset, except for at most one element of each row.
struct RowFactors {
  Value exponent;  ///< This and `largest` have their shapes in the graph. The others have two axes.
  Value largest;   ///< The maximum of each row of `exponent`.
  Value rest;
  Value scale;
  std::optional<RankOne> offset;  ///< Of label smoothing. There is none without an exception.
  /// The mask of those excepted elements, and each row's column at which it holds.
  std::optional<std::pair<Value, Value>> exception;
  std::vector<ir::NodeId> normalisers;  ///< Each `sumexp` and `logsumexp` of the exponent's rows.
};

/// `values` has one for each node of the graph, and `shift` one for each row. Nothing, unless `matrix`
/// depends on a reduction of its rows and has the form of RowFactors.
std::optional<RowFactors> factor_rows(const ir::Graph& graph, const std::vector<Value>& values,
                                      ir::NodeId matrix, const Value& shift);

}  // namespace fusemm::lower
