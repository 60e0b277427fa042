// Where in its operand, or in memory, each element of a node comes from.
#pragma once

#include <functional>
#include <vector>

#include "lower/domain.hpp"
#include "lower/problem.hpp"

namespace fusemm::lower {

/// From a position in a reshape, permute, expand or slice to the one in its operand.
View operand_view(const ir::Graph& graph, const ir::Node& node);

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

/// An operand of a product, in memory.
struct OperandView {
  Buffer buffer;
  DType dtype = DType::f32;
  View start;  ///< From a position in the product to the first element along K.
  Digits k;
  const QuantizedForm* form = nullptr;  ///< If it is coded. Its offsets then count codes.
};

struct SegmentView {
  std::array<OperandView, 2> operands;
  Scale scale;
};

/// The operand whose first elements along K lie at `starts`.
Operand make_operand(const OperandView& view, IndexMap starts);

/// Whether the node is a quantized argument under layout ops. An `input` with a second attribute is not: it
/// is the argument's buffer, as a vector of some plain type.
bool is_coded(const Problem& problem, ir::NodeId id);

/// A buffer that holds a node, rounded to its dtype.
struct StoredNode {
  Buffer buffer;
  Dims strides;
};

/// Asks for a node to be stored with the given axis contiguous.
using StoreNode = std::function<StoredNode(ir::NodeId, int)>;

/// By node, whether products take it both as it is and transposed, as a backward pass takes a gradient. Such
/// a node is stored once, row-major, and not once for each with K contiguous.
std::vector<bool> shared_operands(const ir::Graph& graph);

/// An input under layout ops is read where it is; any other operand goes to `store`. One domain can take all
/// the `start` views.
std::vector<SegmentView> product_operands(const Problem& problem, const ir::Node& product,
                                          const StoreNode& store, const std::vector<bool>& shared = {});

}  // namespace fusemm::lower
