// Where in memory the operands of products and the sources of indexing nodes lie.
#pragma once

#include <functional>

#include "lower/views.hpp"

namespace fusemm::lower {

/// A Lookup whose index has no map yet.
struct LookupView {
  Lookup lookup;
  View start;  ///< These two are as an OperandView's, but in the index.
  Digits k;
  friend bool operator==(const LookupView& a, const LookupView& b) {
    return a.lookup == b.lookup && a.k == b.k;
  }
};

/// Rows of fp8 codes, without gaps, that earlier steps make.
struct ComputedCodes {
  CodeType type = CodeType::e4m3;
  std::int64_t group = 1;
  std::optional<Buffer> scales;  ///< f32 [groups][pitch]. Nothing, if the program applies them.
  std::int64_t pitch = 0;
};

/// An operand of a product, or with no K the source of an indexing node, in memory.
struct OperandView {
  Buffer buffer;
  DType dtype = DType::f32;
  View start;  ///< From a position in the product to the first element along K.
  Digits k;
  const QuantizedForm* form = nullptr;  ///< If it is coded. Its offsets then count codes.
  std::optional<LookupView> lookup;
  Digits groups;            ///< From one group of rows to the next.
  bool is_grouped = false;  ///< No program can then apply its scales, since only the product knows the group.
  std::optional<ComputedCodes> computed;
};

struct SegmentView {
  std::array<OperandView, 2> operands;
  Scale scale;
  std::optional<Groups> groups;
};

/// The operand whose first elements along K lie at `starts`, and those of its index at `index_starts`.
Operand make_operand(const OperandView& view, IndexMap starts, IndexMap index_starts = {});

/// A buffer that holds a node.
struct StoredNode {
  Buffer buffer;
  Dims strides;
};

/// Asks for a node to be stored in the given type, with the given axis contiguous.
using StoreNode = std::function<StoredNode(ir::NodeId, DType, int)>;

/// By node, whether products take it both as it is and transposed, as a backward pass takes a gradient. Such
/// a node is stored once, row-major, and not once for each with K contiguous.
/// With `spares_transposes`, so is any 16-bit node whose K runs down its rows, which tensor cores take as it
/// is. With `pads`, so is a 16-bit node whose rows need padding, even an argument.
std::vector<bool> shared_operands(const Problem& problem, bool spares_transposes, bool pads);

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
