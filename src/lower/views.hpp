// Where in its operand, or in its input, each element of a node comes from.
#pragma once

#include <vector>

#include "lower/domain.hpp"
#include "lower/problem.hpp"

namespace fusemm::lower {

/// Many products may share one chain of layout ops, so a longer one is cheaper to store than to follow.
inline constexpr int kLongestLayoutChain = 64;

/// From a position in a reshape, permute, expand or slice to the one in its operand.
View layout_view(const ir::Graph& graph, const ir::Node& node);

/// From a position in an input to its offset in memory, or from one in an arange to its value.
View source_view(const Problem& problem, const ir::Node& node);

/// From a position to its index along one axis.
View coordinate_view(const Dims& shape, int axis);

/// From a position in a concat to the one in operand `side`, for the elements that come from there.
View concat_view(const ir::Graph& graph, const ir::Node& node, int side);

/// A position in a reduction's operand is the sum of these two.
struct ReductionViews {
  View kept;               ///< Of the position in the reduction.
  View folded;             ///< Of the position among the reduced axes.
  std::int64_t count = 1;  ///< Of the elements that fold into one.
};

ReductionViews reduction_views(const ir::Graph& graph, const ir::Node& node);

inline bool reduces_last_axis(const ir::Node& reduction) {
  return reduction.attributes[reduction.attributes.size() - 1] == reduction.shape.size() - 1;
}

/// Whether an `input` is a quantized argument's buffer, as a vector of some plain type.
inline bool is_buffer(const ir::Node& input) { return input.attributes.size() > 1; }

/// Whether the node is a quantized argument, but not its buffer, or `scaled_codes`, under layout ops.
bool is_coded(const Problem& problem, ir::NodeId id);

/// With 0 for each axis of size 1.
Dims broadcast_strides(const Dims& shape, Dims strides);

}  // namespace fusemm::lower
