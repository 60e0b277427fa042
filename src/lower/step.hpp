// What every back end runs: steps over a (batch, row, column) space, each an optional product followed by a
// straight-line program.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "fusemm/quantization.hpp"
#include "fusemm/tensor.hpp"
#include "lower/problem.hpp"

namespace fusemm::lower {

struct Digit {
  std::int64_t extent = 1;
  std::int64_t stride = 0;

  friend bool operator==(const Digit&, const Digit&) = default;
};

/// One axis as a mixed-radix number, most significant digit first. The extents multiply to the axis's.
/// No digit has extent 1, and neighbours that could be one digit are. A broadcast has stride 0.
using Digits = std::vector<Digit>;

/// From (batch, row, column) to an offset in elements: the sum of each digit times its stride.
struct IndexMap {
  std::int64_t offset = 0;
  Digits batch;
  Digits row;
  Digits column;

  friend bool operator==(const IndexMap&, const IndexMap&) = default;
};

struct Buffer {
  enum class Kind : std::uint8_t { argument, result, temporary };
  Kind kind = Kind::argument;
  int index = 0;

  friend bool operator==(const Buffer&, const Buffer&) = default;
};

/// Integers in memory, i32 or i64, that say where other elements lie.
struct IndexTensor {
  Buffer buffer;
  DType dtype = DType::i64;
  IndexMap map;
  friend bool operator==(const IndexTensor&, const IndexTensor&) = default;
};

/// One more axis of an access, along which an index tensor gives each element's place.
struct Lookup {
  enum class Kind : std::uint8_t {
    checked,   ///< A place outside the extent fails the call.
    wrapping,  ///< The same, but negative ones count from the end.
    winner,    ///< From an Inversion. Where it is negative, nothing is stored.
    list,  ///< From an Inversion. It and the next bound a run of `members`, whose elements a load adds to -0.
  };
  Kind kind = Kind::checked;
  IndexTensor index;
  std::int64_t extent = 1;
  Digits digits;
  Buffer members;  ///< Of i32.
  friend bool operator==(const Lookup&, const Lookup&) = default;
};

struct Access {
  Buffer buffer;
  DType dtype = DType::f32;
  IndexMap map;
  std::optional<Lookup> lookup;  ///< Never of codes, their tables or a reduction's target.
  /// It loads the values of a quantized argument, as f32. Its offsets count codes.
  bool is_decoded = false;
  friend bool operator==(const Access&, const Access&) = default;
};

/// The least and the greatest offset that an access can have.
std::pair<std::int64_t, std::int64_t> reach_of(const Access& access);

/// Calls visit(map) on the access's own, and on that of its index.
template <class SomeAccess, class Visit>
void for_each_map(SomeAccess& access, Visit visit) {
  visit(access.map);
  if (access.lookup) visit(access.lookup->index.map);
}

/// How codes, in the form of core/quantized_form.hpp, become values: (code - zero point) * scale.
struct Decoding {
  CodeType type = CodeType::int8;
  DType dtype = DType::f16;  ///< What the operand acts as. Decoded values may be rounded to it.
  /// The codes along K that share a scale. If that is all of them, it is a multiple of 128, and at least K.
  std::int64_t group = 1;
  /// One for each panel, or none. Their rows are the operand's, and their columns its groups. Scales that are
  /// the same all along K are left to the program, unless there are zero points, and so is a tensor's scale.
  /// Both have one type. If it is narrower than f32, they are a QuantizedForm's tables.
  std::vector<Access> scales;
  std::vector<Access> zero_points;
  std::int64_t block_rows = 1;  ///< Of the buffer's rows of codes, so many in a row share their scales.
  /// The rows of all the operand's accesses run along K, and their columns along the operand's rows.
  bool is_transposed = false;

  friend bool operator==(const Decoding&, const Decoding&) = default;
};

/// One side of a product. Its rows are the step's rows on the left and its columns on the right, and its
/// columns run along K.
struct Operand {
  /// One, or two on one side. Two panels are how columns pair up: whether they are halves of one weight, its
  /// even and odd columns or two weights shows only in their maps.
  std::vector<Access> panels;
  /// The panels are then of u8, and their columns are all the bytes of a padded row.
  std::optional<Decoding> decoding;

  [[nodiscard]] DType dtype() const { return panels.front().dtype; }
  [[nodiscard]] const IndexMap& map() const { return panels.front().map; }

  friend bool operator==(const Operand&, const Operand&) = default;
};

inline bool has_transposed_codes(const Operand& operand) {
  return operand.decoding && operand.decoding->is_transposed;
}

/// A constant, times the run-time scalar at that position if there is one.
struct Scale {
  double constant = 1;
  std::optional<int> scalar;

  [[nodiscard]] double value(std::span<const double> scalars) const {
    return scalar ? constant * scalars[*scalar] : constant;
  }

  friend bool operator==(const Scale&, const Scale&) = default;
};

/// Makes the accumulators (accumulators + left @ right) * scale. Only a product's first has a scale, or a
/// split product's second.
struct Segment {
  std::int64_t k = 1;
  Operand left;
  Operand right;
  Scale scale;  ///< 1 for integers.

  friend bool operator==(const Segment&, const Segment&) = default;
};

/// Runs of one axis of a product, each with its own batch of the operands.
///
/// Groups of K are the step's batches. With groups of rows or columns the step has one batch, and only the
/// operand on the other side has batch digits. Past the last end such a product is 0. Nothing is reduced
/// along that axis.
struct Groups {
  enum class Axis : std::uint8_t { rows, columns, k };
  Axis axis = Axis::rows;
  std::int64_t count = 1;
  IndexTensor ends;  ///< By its batch digits. One that falls, or passes the axis's extent, fails the call.
  friend bool operator==(const Groups&, const Groups&) = default;
};

/// Segments of K, in order. They have the same types and as many panels, and only a lone one decodes or has
/// groups.
struct Product {
  std::vector<Segment> segments;
  std::optional<Groups> groups;
  bool is_split = false;     ///< Its operands are parts of f32 ones, and its sums must be as exact as theirs.
  bool is_fallback = false;  ///< It runs in place of a split product whose operands do not suit.

  /// Of all segments.
  [[nodiscard]] std::int64_t k() const;
  [[nodiscard]] int panels() const {
    return static_cast<int>(segments.front().left.panels.size() * segments.front().right.panels.size());
  }

  friend bool operator==(const Product&, const Product&) = default;
};

/// Calls visit(access, is_left) for each tensor that a product reads, scales and zero points too.
template <class SomeProduct, class Visit>
void for_each_access(SomeProduct& product, Visit visit) {
  for (auto& segment : product.segments) {
    for (auto* operand : {&segment.left, &segment.right}) {
      const bool is_left = operand == &segment.left;
      for (auto& panel : operand->panels) visit(panel, is_left);
      if (!operand->decoding) continue;
      for (auto& table : operand->decoding->scales) visit(table, is_left);
      for (auto& table : operand->decoding->zero_points) visit(table, is_left);
    }
  }
}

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
  bool is_rough = false;      ///< It, or what leads to an `abs`, may be approximated whatever depends on it.
  bool is_exact = false;      ///< It may not be, whatever depends on it.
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
  bool ends_in_padding = false;  ///< Nobody needs what follows each row, up to a multiple of kMaxAlignment.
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
  /// It then folds columns alone, and the target gives the first of each row's neighbouring positions.
  std::optional<TopK> top;
};

/// Turns an index round, so that a scatter needs no atomics. Each batch of the step is a list of places,
/// along its columns.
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
  prologue,  ///< The one before normalises that operand, and may run any number of times, even beside this
             ///< one.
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
  std::optional<Inversion> inversion;  ///< In place of all but the extents.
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

/// The tensors that it reads but for its loads: operands, their tables, indices, the ends of groups and its
/// condition.
std::vector<Access> other_reads_of(const Step& step);

/// The targets of its stores and reductions, and the first elements of what an inversion writes.
std::vector<Access> writes_of(const Step& step);

/// Calls visit(buffer, offset) for all that the step reads and writes. Where it takes the whole of a buffer,
/// the offset is a scratch variable.
void for_each_buffer(Step& step, const std::function<void(Buffer&, std::int64_t&)>& visit);

/// Those steps from the first on that may be one kernel.
std::span<const Step> leading_joined(std::span<const Step> steps);

/// Whether the program has a reduction instruction, so that a tile must span the step's columns.
bool reduces_in_program(const Step& step);

/// Whether it keeps the best few of each row, which must then be its columns, in order.
bool selects(const Step& step);

inline bool has_reductions(const Step& step) { return !step.reductions.empty() || reduces_in_program(step); }

/// The same work with rows and columns swapped, and so the operands too. The step does not reduce in its
/// program.
Step transposed(Step step);

/// By position in the program: how many instructions, stores and reductions read the value.
std::vector<int> count_uses(const Step& step);

/// By position in the program: the first pass over a tile that can compute the value. Each reduction ends
/// one.
std::vector<int> passes_of(const Step& step);

/// Which operand of a sum or difference is a product that may join it unrounded: one that nothing else reads.
/// It joins a difference only when it is exact, so that equal terms still cancel.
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
  Fusions omitted = 0;               ///< Names it among the problem's lowerings.
};

/// What `index` along one axis adds to an offset.
inline std::int64_t offset_of(const Digits& digits, std::int64_t index) {
  std::int64_t offset = 0;
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
    offset += index % digit->extent * digit->stride;
    index /= digit->extent;
  }
  return offset;
}

/// Whether the offset is the same all along the axis.
inline bool is_broadcast(const Digits& digits) {
  return digits.empty() || (digits.size() == 1 && digits[0].stride == 0);
}

}  // namespace fusemm::lower
