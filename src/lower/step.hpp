// What every back end runs: steps over a (batch, row, column) space, each an optional product followed by a
// straight-line program.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "lower/access.hpp"
#include "lower/problem.hpp"
#include "lower/product.hpp"

namespace fusemm::lower {

/// Computes one value for each element of the step. Pointwise ops mean what they do in the graph, and:
///
/// | Op          | Value                                                                            |
/// |-------------|----------------------------------------------------------------------------------|
/// | matmul      | the product with panel `slot`                                                    |
/// | input       | the element of loads[slot]                                                       |
/// | arange      | the offset that indices[slot] gives                                              |
/// | scalar      | the run-time argument at position `slot`                                         |
/// | a reduction | of operand 0 over the element's whole row; `argmax` and `argmin` never occur here |
struct Instruction {
  ir::Op op = ir::Op::constant;
  DType dtype = DType::f32;       ///< A register type, except that `cast` names the type it rounds to.
  std::array<int, 3> operands{};  ///< Positions of earlier instructions.
  int slot = 0;
  ir::Literal literal;
  /// Only stores of 16 bits or fewer depend on it, and through no comparison, rounding or exact reduction.
  bool may_approximate = false;
  /// It may be approximated whatever depends on it. On an `abs`, so may all that leads to it.
  bool is_rough = false;
  bool is_exact = false;      ///< It is never approximated.
  bool is_as_stored = false;  ///< A `cast` that the numerical rules ask for, and not the program.
};

/// How many of the operands are in use. A product's are not instructions.
constexpr int operand_count(const Instruction& instruction) {
  return instruction.op == ir::Op::matmul ? 0 : ir::info(instruction.op).operands;
}

inline std::span<const int> operands_of(const Instruction& instruction) {
  return std::span(instruction.operands).first(operand_count(instruction));
}

/// Converts as `cast` does. No two elements of a step go to one address. One with a lookup overwrites what an
/// earlier step has written.
struct Store {
  int value = 0;
  Access target;
  bool ends_in_padding = false;  ///< It may also write past each row, up to a multiple of kMaxAlignment.
};

/// What a `topk_positions` keeps of each row: its best columns and their values, best first.
struct TopK {
  int count = 1;
  bool largest = true;
  Buffer values;  ///< In the type of their registers, laid out as the target is.
};

/// Folds all the elements that `target` maps to one address, then stores as Store does. The row digits of the
/// target are all broadcasts or none is, and so are the column digits; batch digits may be mixed.
struct Reduction {
  ir::Op op = ir::Op::sum;
  int value = 0;
  int position = 0;  ///< Of `argmax` and `argmin`: the i64 instruction that numbers the folded elements.
  bool over_rows = false;     ///< Rows are folded together. This or over_columns holds.
  bool over_columns = false;  ///< Columns are folded together.
  Access target;
  bool may_approximate = false;  ///< It is a sum that only 16-bit results of a backward pass depend on.
  /// With it, only columns are folded. The target then maps to the first of each
  /// row's `count` adjacent positions.
  std::optional<TopK> top;
};

/// Inverts an index, so that a scatter needs no atomics. Each batch of the step is one list of places, which
/// runs along its columns.
struct Inversion {
  Lookup lookup;  ///< With no digits.
  /// With members, it is i32 [batches][extent + 1]: where each place's run of them starts. Without, it is
  /// i64 [batches][columns]: each place, or -1 if a later column has the same.
  Buffer table;
  std::optional<Buffer> members;  ///< i32 [batches][columns]: the columns, by place and then in order.
};

/// How a step may share a kernel with the one before it. Their temporaries then lie apart.
enum class Joint : std::uint8_t {
  none,
  sibling,   ///< Both are products of one left operand, and neither writes what the other reads.
  prologue,  ///< The one before normalises its left operand, and each block may repeat that for itself.
};

/// No extent is 0. An output may be a side input in place, so an element's loads precede its stores.
struct Step {
  std::int64_t batches = 1;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::optional<Product> product;
  std::vector<Access> loads;
  std::vector<IndexMap> indices;
  std::vector<Instruction> program;
  std::vector<Store> stores;
  std::vector<Reduction> reductions;
  bool may_contract = true;            ///< See contracted_side().
  std::optional<Inversion> inversion;  ///< With it, the step has only its extents besides.
  Joint joint = Joint::none;
  std::optional<Buffer> condition;  ///< One i32. If it is 0, the step does nothing.
  bool overwrites = false;          ///< Earlier steps have written its targets, which it may load in place.
  /// An earlier step that differs only in its addresses, by whole multiples of kMaxAlignment.
  std::optional<std::size_t> original;
};

inline const Groups* groups_of(const Step& step) {
  return step.product && step.product->groups ? &*step.product->groups : nullptr;
}

/// Of the axis that the step's groups split.
std::int64_t grouped_extent(const Step& step);

/// The lookups of its operands, loads, stores and inversion.
std::vector<const Lookup*> lookups_of(const Step& step);

/// What it reads apart from its loads: operands, their tables, indices, the ends of groups and its condition.
std::vector<Access> other_reads_of(const Step& step);

/// The targets of its stores and reductions, and the first elements of what an inversion writes.
std::vector<Access> writes_of(const Step& step);

/// Calls visit(buffer, offset) for all that the step reads and writes. Where it takes the whole of a buffer,
/// the offset is a scratch variable.
void for_each_buffer(Step& step, const std::function<void(Buffer&, std::int64_t&)>& visit);

/// The first step, and those after it that may share its kernel.
std::span<const Step> leading_joined(std::span<const Step> steps);

/// Whether the program has a reduction instruction, so that a tile must span the step's columns.
bool reduces_in_program(const Step& step);

/// Whether it keeps the best few of each row, which must then be its columns, in order.
bool selects(const Step& step);

inline bool has_reductions(const Step& step) { return !step.reductions.empty() || reduces_in_program(step); }

/// The same work with rows and columns swapped, and so the operands too.
/// The step does not reduce in its program.
Step transposed(Step step);

/// By position in the program: how many instructions, stores and reductions read the value.
std::vector<int> count_uses(const Step& step);

/// By position in the program: the first pass over a tile that can compute the value.
/// Each reduction ends one.
std::vector<int> passes_of(const Step& step);

/// The operand of an `add` or a `sub` that may be contracted with it into a multiply-add: a `mul` that
/// nothing else reads. For a `sub` the `mul` must be exact, so that equal terms still cancel.
std::optional<int> contracted_side(const Step& step, std::span<const int> uses, const Instruction& sum);

/// Temporaries start at multiples of this in the workspace, which is aligned to it.
inline constexpr std::int64_t kWorkspaceAlignment = 256;

/// Steps to run in order.
struct Pipeline {
  std::vector<Step> steps;
  /// In bytes from the start of the workspace, or of the temporary's lender.
  std::vector<std::int64_t> temporary_offsets;
  /// By temporary: a result that holds it until a later step writes there, or an argument that is spent.
  std::map<int, Buffer> lenders;
  std::int64_t workspace_bytes = 0;  ///< A multiple of kWorkspaceAlignment.
  Fusions omitted = 0;  ///< The fusions that it does without. They name it among the problem's lowerings.
};

}  // namespace fusemm::lower
