// A traced function, for one set of argument types and shapes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.hpp"
#include "fusemm/tensor.hpp"
#include "ir/op.hpp"

namespace fusemm::ir {

using NodeId = int;

/// The most nodes in a user's graph. Constants, their broadcasts and `as_stored` do not count.
inline constexpr int kMaxNodes = 4096;

/// A warp keeps the best few of a row, one in each lane.
inline constexpr int kMaxTopK = 32;

/// A number in the program. A node with floating-point registers reads `real`; any other reads `integer`.
struct Literal {
  double real = 0;
  std::int64_t integer = 0;

  /// By bits, so 0.0 and -0.0 differ.
  friend bool operator==(const Literal& a, const Literal& b) {
    return std::bit_cast<std::uint64_t>(a.real) == std::bit_cast<std::uint64_t>(b.real) &&
           a.integer == b.integer;
  }
};

/// How a floating-point `maximum` or `minimum` is differentiated where its operands are equal.
enum class Tie : std::uint8_t {
  shared,        ///< Half for each.
  flat,          ///< Nothing, as in relu.
  closed,        ///< All for operand 0, which is clamped to the other.
  open,          ///< Nothing for operand 0, which is clamped to a number. Unlike `flat`, nothing for NaN.
  closed_range,  ///< On minimum(maximum(x, low), high): as one clamp between two tensors, all for x.
  open_range,    ///< The same, with half for x.
};

/// By Tie, as the text form has them.
inline constexpr std::string_view kTieNames[] = {"shared", "flat",         "closed",
                                                 "open",   "closed_range", "open_range"};

/// The attributes that mark a variant of an op. Only lowering makes the last four.
namespace mark {
inline constexpr std::int64_t kDetached = 1;  ///< No gradient passes.
inline constexpr std::int64_t kAsStored = 1;  ///< The numerical rules ask for the cast, and not the program.
inline constexpr std::int64_t kKept = 2;      ///< The value goes through memory, in its own type.
inline constexpr std::int64_t kWholeBuffer = 1;  ///< A quantized argument's memory, as a plain vector.
inline constexpr std::int64_t kRough = 1;        ///< See lower::Instruction::is_rough.
inline constexpr std::int64_t kExact = 1;        ///< It is never approximated.
}  // namespace mark

/// `dtype` is the type that the array library would give. The value itself is held, unrounded, in
/// register_type(dtype). Broadcasts and promotions are explicit, so that:
///
/// - A pointwise node's operands have its shape, and share one register type (except for the condition of
///   `where`, a bool). That is also the node's, except for comparisons, `promote` and `cast`. Bools take only
///   those, `where`, `maximum` and `minimum`; integers also `neg`, `abs`, `add`, `sub`, `mul` and their own.
/// - `matmul` takes [batch..., m, k] and [batch..., k, n] with k > 0, of one type or of two fp8 types. Each
///   operand is rounded to its own dtype first.
/// - `grouped_mm` takes [m, k] and [groups, k, n], whose groups split the rows, or [m, k] and [k, n], whose
///   groups split K and give [groups, m, n]. Its third operand is the vector of the groups' ends.
/// - An indexing node's index is int32 or int64, and has the node's rank. Along the axis, it lists places.
///   Each of its other sizes is the node's, or 1.
/// - A reduction keeps its axes, at size 1, and its operand is neither empty nor bool. It has its operand's
///   register type, except that `argmax` and `argmin` give an i64 row-major position among the reduced axes.
/// - `topk_positions` takes at least two elements along the last axis, and no bools. It gives i64. NaN ranks
///   above every number, and of a tie the lowest position comes first.
struct Node {
  Op op = Op::constant;
  DType dtype = DType::f32;
  Dims shape;
  std::array<NodeId, 3> operands{};  ///< The first info(op).operands are in use.

  /// | Op               | Attributes                                               |
  /// |------------------|----------------------------------------------------------|
  /// | input            | the argument's position; then kWholeBuffer, or nothing   |
  /// | scalar           | the argument's position; rank 0                          |
  /// | arange           | start, step; rank 1, i64                                 |
  /// | matmul           | none, until lower/segments.cpp joins several             |
  /// | reshape          | none; or, keeping the shape, kDetached or kKept          |
  /// | permute          | for each axis, the operand's axis                        |
  /// | expand           | none; the rank stays, and axes of size 1 grow            |
  /// | slice            | axis, start, step (never 0)                              |
  /// | concat           | axis                                                     |
  /// | an indexing op   | the axis; 1 if negative indices count from the end, or 0 |
  /// | cast             | none, or kAsStored                                       |
  /// | exp, abs         | none, or kRough                                          |
  /// | div              | none, or kExact                                          |
  /// | maximum, minimum | a Tie, unless that is `shared`                           |
  /// | a reduction      | the axes, ascending                                      |
  /// | topk_positions   | 1 for the largest, or 0 for the smallest                 |
  /// | quantize         | role, code type, scale type, the block's kind and sizes  |
  Dims attributes;
  Literal literal;  ///< Of a constant, which has rank 0.

  friend bool operator==(const Node&, const Node&) = default;
};

/// Whether the type has at least f32's range, so that its values need no scale to stay finite.
inline bool has_full_range(DType dtype) {
  return dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::f64;
}

/// The bar lies between a model's feed-forward layer, at 4 times its width, and its vocabulary.
inline bool is_much_wider(std::int64_t columns, std::int64_t width) { return columns / 4 > width; }

/// Also true of a kept node, which exists only after differentiation.
inline bool is_detach(const Node& node) { return node.op == Op::reshape && !node.attributes.empty(); }
inline bool is_kept(const Node& node) {
  return node.op == Op::reshape && node.attributes == Dims{mark::kKept};
}
inline bool is_product(const Node& node) { return info(node.op).kind == OpKind::product; }

/// Whether it is a layout op of one operand, which strides can express.
inline bool is_strided_view(const Node& node) {
  return info(node.op).kind == OpKind::layout && node.op != Op::concat;
}

/// Of an `input` or a `scalar`.
inline int argument_position(const Node& node) { return static_cast<int>(node.attributes[0]); }

/// The size of the last axis, or 1 at rank 0.
inline std::int64_t row_length(const Node& node) {
  return node.shape.empty() ? 1 : node.shape[node.shape.size() - 1];
}

/// The type that a `promote` or a `cast` converts to. Of any other node, that of its registers.
inline DType converted_type(const Node& node) {
  return node.op == Op::cast ? node.dtype : register_type(node.dtype);
}

/// Whether the node is a `grouped_mm` whose groups are runs of K, and not of rows.
inline bool groups_split_k(const Node& node) { return node.op == Op::grouped_mm && node.shape.size() == 3; }

inline bool is_as_stored(const Node& node) { return node.op == Op::cast && !node.attributes.empty(); }
inline Tie tie_of(const Node& extreme) {
  return extreme.attributes.empty() ? Tie::shared : static_cast<Tie>(extreme.attributes[0]);
}

inline std::span<const NodeId> operands_of(const Node& node) {
  return std::span(node.operands).first(info(node.op).operands);
}

/// `flags` are by node.
inline bool any_operand(const Node& node, const std::vector<bool>& flags) {
  return std::ranges::any_of(operands_of(node), [&](NodeId operand) { return flags[operand]; });
}
inline bool all_operands(const Node& node, const std::vector<bool>& flags) {
  return std::ranges::all_of(operands_of(node), [&](NodeId operand) { return flags[operand]; });
}

/// Nodes stand after their operands. No two are equal, and each is needed by a result.
struct Graph {
  std::vector<std::string> argument_names;
  std::vector<Node> nodes;
  std::vector<NodeId> results;

  friend bool operator==(const Graph&, const Graph&) = default;
};

/// By node: how many operands and results name it.
inline std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    for (const NodeId operand : operands_of(node)) ++uses[operand];
  }
  for (const NodeId result : graph.results) ++uses[result];
  return uses;
}

inline std::int64_t k_of(const Graph& graph, const Node& product) {
  return row_length(graph.nodes[product.operands[0]]);
}

inline bool is_wide_product(const Graph& graph, const Node& node) {
  return node.op == Op::matmul && is_much_wider(row_length(node), k_of(graph, node));
}

/// Whether the node gathers the elements whose positions `topk_positions` has found.
inline bool is_topk_values(const Graph& graph, const Node& node) {
  if (node.op != Op::gather_along) return false;
  const Node& index = graph.nodes[node.operands[1]];
  return index.op == Op::topk_positions && index.operands[0] == node.operands[0] &&
         node.attributes[0] == node.shape.size() - 1;
}

/// The position of the argument that a result overwrites, if there is one.
inline std::optional<int> updated_argument(const Graph& graph, std::size_t result) {
  const Node& node = graph.nodes[graph.results[result]];
  if (node.op != Op::update) return std::nullopt;
  return argument_position(graph.nodes[node.operands[1]]);
}

/// The text form: a program with the same arguments, in the same order, that builds an equal graph when given
/// the same types and shapes. Bytes of a name that are not printable ASCII are escaped.
std::string to_text(const Graph& graph);

}  // namespace fusemm::ir
