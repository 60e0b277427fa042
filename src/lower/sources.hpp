// Where in memory the operands of products and the sources of indexing nodes lie.
#pragma once

#include <functional>

#include "lower/operand_view.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {

/// A buffer that holds a node.
struct StoredNode {
  Buffer buffer;
  Dims strides;
};

/// Asks for a node to be stored in the given type, with the given axis contiguous.
using StoreNode = std::function<StoredNode(ir::NodeId, DType, int)>;

/// An input under layout ops is read where it is; any other operand goes to `store`. With `gathers`, the same
/// holds of the source and the index of a gathered one. One domain can take all the `start` views.
std::vector<SegmentView> product_operands(const Problem& problem, const ir::Node& product,
                                          const StoreNode& store, const std::vector<bool>& shared = {},
                                          bool gathers = false);

/// Those of the first segment, for a pass that runs before any temporary has a place.
std::array<OperandView, 2> unplaced_operands(const Problem& problem, const ir::Node& product);

/// Where the elements of a `gather_along` lie. A source that must be stored is stored as `dtype`. Of a
/// `sum_along` it gives the values, whose index is the table of an Inversion that is yet to be named.
OperandView indexed_source(const Problem& problem, const ir::Node& node, DType dtype, const StoreNode& store,
                           bool spares_broadcasts);

/// The index of an indexing node as an Inversion reads it: along its columns, in batches.
Lookup listed_index(const Problem& problem, const ir::Node& node, const StoreNode& store);

/// Where the values of a `scatter_along` go, if `place` leads from the node's positions to memory. Its index
/// is a row-major [batches][columns], which is yet to be named. Nothing, if no strides can say that.
std::optional<OperandView> scatter_target(const Problem& problem, const ir::Node& node, const View& place);

}  // namespace fusemm::lower
