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

/// Where each segment's operands lie. An input under layout ops is read in place, and any other operand goes
/// to `store`. `shared` is from shared_operands(). With `gathers`, a gathered operand is read through its
/// index. All the `start` views stay affine in one domain.
std::vector<SegmentView> product_operands(const Problem& problem, const ir::Node& product,
                                          const StoreNode& store, const std::vector<bool>& shared = {},
                                          bool gathers = false);

/// The first segment's operands, for a pass that runs before any temporary has a place.
std::array<OperandView, 2> unplaced_operands(const Problem& problem, const ir::Node& product);

/// Where the elements of a `gather_along` lie. A source that must be stored is stored as `dtype`. For a
/// `sum_along` it gives the values, and the caller must set the lookup's buffers from an Inversion.
OperandView indexed_source(const Problem& problem, const ir::Node& node, DType dtype, const StoreNode& store,
                           bool spares_broadcasts);

/// The index of an indexing node as an Inversion reads it: along its columns, in batches.
Lookup listed_index(const Problem& problem, const ir::Node& node, const StoreNode& store);

/// Where the values of a `scatter_along` go, if `place` leads from the node's positions to memory. The caller
/// must set the lookup's index, a row-major [batches][columns]. Nothing, if no strides can say where they go.
std::optional<OperandView> scatter_target(const Problem& problem, const ir::Node& node, const View& place);

}  // namespace fusemm::lower
