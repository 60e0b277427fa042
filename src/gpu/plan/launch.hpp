// One kernel, fully decided: what is compiled into it, and what it is given when it is launched.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "gpu/plan/memory.hpp"
#include "gpu/tile/loaders.hpp"
#include "gpu/tile/lookup.hpp"
#include "gpu/tile/params.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

/// Not so fp8 with scales, which the tensor cores read as it is.
inline bool is_decoded(const lower::Operand& operand) {
  return operand.decoding && operand.dtype() == DType::u8;
}

/// The axis of a tensor that groups split. Tiles may start and end anywhere along it, and so vectors may not.
enum class RaggedAxis : std::uint8_t { none, rows, columns };

/// A step as a kernel sees it. Swapping its operands may have put two panels on the left.
struct Work {
  lower::Step step;
  DType accumulator = DType::f32;
  int classes = 1;          ///< Of skew.hpp. So many batches in a row have nearly the same right operand.
  bool is_pack = false;     ///< It copies an operand into rows that are padded to whole vectors.
  bool is_swapped = false;  ///< It is the transpose of a step.
  bool has_rounded_terms = false;  ///< An earlier step has rounded its left operand to bf16.
  bool overwrites = false;         ///< An earlier kernel has written some of its elements.
  /// In place of a product: for each panel, the accumulators of a K split's parts, each as a batch of its
  /// own.
  std::vector<lower::Access> partials;
  int parts = 0;
  bool leaves_sums = false;  ///< Its reductions stay PartialSums, for the epilogues that read them.
  double left_share = 1;     ///< Of the traffic of a left operand that its siblings read too.
  int prologue_warps = 0;    ///< Of the kernel whose prologue it is.

  [[nodiscard]] const std::vector<lower::Segment>& segments() const { return step.product->segments; }
  /// Which has the types, the panels and the decoding of them all.
  [[nodiscard]] const lower::Segment& first() const { return segments().front(); }
  [[nodiscard]] std::int64_t k() const { return step.product->k(); }
  [[nodiscard]] tile::GroupAxis group_axis() const {
    const lower::Groups* const groups = groups_of(step);
    return groups == nullptr ? tile::GroupAxis::none
                             : static_cast<tile::GroupAxis>(static_cast<int>(groups->axis) + 1);
  }
  /// Of the tensors that its ports move.
  [[nodiscard]] RaggedAxis ragged() const {
    const tile::GroupAxis axis = group_axis();
    return axis == tile::GroupAxis::k ? RaggedAxis::none : static_cast<RaggedAxis>(axis);
  }
  /// Of one side's operand.
  [[nodiscard]] RaggedAxis ragged(bool is_left) const {
    if (group_axis() == tile::GroupAxis::k) return RaggedAxis::columns;
    return ragged() == (is_left ? RaggedAxis::rows : RaggedAxis::columns) ? RaggedAxis::rows
                                                                          : RaggedAxis::none;
  }
  /// How many groups would have any element, if elements fell into them at random.
  [[nodiscard]] double filled_groups() const {
    const auto count = static_cast<double>(groups_of(step)->count);
    return -count * std::expm1(-static_cast<double>(grouped_extent(step)) / count);
  }
  /// The extent of one such group along `axis`, or else `whole`.
  [[nodiscard]] std::int64_t typical(tile::GroupAxis axis, std::int64_t whole) const {
    if (axis != group_axis()) return whole;
    return std::min(whole,
                    static_cast<std::int64_t>(std::ceil(static_cast<double>(whole) / filled_groups())));
  }

  /// The type that is multiplied.
  [[nodiscard]] DType dtype() const {
    return (is_decoded(first().left) ? first().right : first().left).dtype();
  }
};

struct MainLoop;

/// One 64-bit parameter.
struct Word {
  enum class Kind : std::uint8_t {
    address,    ///< `value` bytes into `buffer`.
    scalar,     ///< `scale`, as a `dtype`.
    number,     ///< `value` itself.
    bad_index,  ///< The tag of a tile::FaultRecord about the index in `buffer`, whose extent is `value`.
    bad_end,    ///< The same for the ends of groups.
    fault,      ///< The address of that record.
  };
  Kind kind = Kind::number;
  std::int64_t value = 0;
  lower::Buffer buffer;
  DType dtype = DType::f32;
  lower::Scale scale;
};

/// What the driver encodes as a tile::TensorMap. Dimension 0 is contiguous, and only 0 and 1 have a box.
struct TensorMapPlan {
  lower::Buffer buffer;
  std::int64_t offset_bytes = 0;
  DType dtype = DType::f16;
  bool rounds_to_tf32 = false;
  int rank = 2;
  std::array<std::int64_t, tile::kMaxTmaRank> extents{};
  std::array<std::int64_t, tile::kMaxTmaRank> stride_bytes{};
  std::array<int, 2> box{};  ///< The bytes of its lines, 16 to 128, also pick the swizzle.

  friend bool operator==(const TensorMapPlan&, const TensorMapPlan&) = default;
};

/// How a kernel loads an operand. Its panels differ only in their addresses, which are in neighbouring slots.
struct OperandLoaders {
  DType dtype = DType::f32;
  std::variant<tile::VectorLoader, tile::BoxLoader, tile::GatherLoader> values;
  tile::TableLoader scales;
  tile::TableLoader zero_points;

  [[nodiscard]] const tile::Loader& loader() const {
    return std::visit([](const tile::Loader& any) -> const tile::Loader& { return any; }, values);
  }
};

struct SegmentPlan {
  OperandLoaders left;
  OperandLoaders right;
  int scale_slot = -1;  ///< Among the words, if it ends with a scale.
};

/// Each is the class of that name in gpu/device.
enum class PortKind : std::uint8_t {
  direct_load,
  decoded_load,
  gathered_load,
  summed_load,
  realigned_load,
  row_load,
  folded_load,
  column_load,
  staged_load,
  indices,
  direct_store,
  scattered_store,
  row_store,
  transposed_store,
  staged_store,
  coalesced_store,
  row_reduction,
  column_reduction,
  tile_reduction,
  top_k,
};

struct Port {
  PortKind kind = PortKind::direct_load;
  tile::TensorRef ref;    ///< A reduction's addresses its partial results.
  int shared_offset = 0;  ///< Of its buffers, if it has any.
  tile::LookupRef lookup;
  tile::CodedRef coded;
};

/// How the second kernel finishes a reduction.
struct FoldPlan {
  tile::FoldParams fold;
  tile::TensorRef target;           ///< Its columns number the outputs.
  int state_bytes = 0;              ///< Of one partial result.
  DType position = DType::i32;      ///< Of `argmax`, `argmin` and `topk`.
  std::optional<PartialSums> left;  ///< In place of that kernel.
};

/// The tables of tile::Params.
struct Tables {
  std::vector<tile::FastDigit> digits;
  std::vector<Word> words;
  std::vector<TensorMapPlan> maps;

  [[nodiscard]] tile::ParamsLayout layout() const {
    return {static_cast<int>(digits.size()), static_cast<int>(words.size()), static_cast<int>(maps.size())};
  }
};

struct Launch {
  std::shared_ptr<const Work> work;
  const MainLoop* loop = nullptr;
  lower::Joint joint = lower::Joint::none;  ///< How it shares a kernel with the launch before it.
  tile::Shape shape;
  bool wide_indices = false;  ///< Rows, columns and K are counted in 64 bits.
  tile::Grid grid;
  Tables tables;

  std::vector<SegmentPlan> segments;
  tile::TensorRef partials;
  tile::LookupRef lookup;  ///< The ends of its groups, or the index that it inverts.
  int table_slot = 0;      ///< Of an inversion. That of its members comes next.
  /// In the order of the step's.
  std::vector<Port> loads;
  std::vector<Port> indices;
  std::vector<Port> stores;
  std::vector<Port> reductions;

  /// The words that the program's `scalar` instructions read start here, in the order of the program.
  int first_scalar_slot = 0;
  int condition_slot = 0;  ///< Of a step that has one.
  int sweep_length = 1;    ///< The most tiles that a block takes for each one of its schedule.
  /// Of Split::fix_up.
  int counters_slot = 0;
  int meetings_slot = 0;
  int partial_sums_slot = 0;

  int threads = 0;
  int shared_bytes = 0;
  int totals_offset = 0;    ///< Where warps that share a row combine their reductions of it.
  int steps_in_flight = 1;  ///< Whose loads overlap.
  int resident_blocks = 1;  ///< On one SM, as the planner expects.
  int promised_blocks = 1;  ///< On one SM, as the compiler must allow.

  /// With TMA.
  int epilogue_bytes = 0;
  int staged_load_bytes = 0;   ///< Of one subtile, over all staged loads.
  int producer_registers = 0;  ///< Both are 0 if the warps keep what they start with.
  int consumer_registers = 0;
  bool is_short_of_registers = false;  ///< Even for its narrowest subtiles.

  /// One for each reduction. A second kernel of `fold_blocks` blocks follows on the same tables, unless that
  /// is 0.
  std::vector<FoldPlan> folds;
  int fold_blocks = 0;

  [[nodiscard]] int blocks() const { return grid.schedule.workers * shape.cluster_size(); }
  [[nodiscard]] int cluster_blocks() const {
    const tile::TileSchedule& schedule = grid.schedule;
    return shape.split == tile::Split::cluster ? schedule.shares / schedule.split_tiles
                                               : shape.cluster_size();
  }
  /// Those that it adds to a call.
  [[nodiscard]] int kernels() const {
    return (joint == lower::Joint::none ? 1 : 0) + (fold_blocks > 0 ? 1 : 0);
  }
};

/// The launches of one kernel. Every cluster runs the whole prologue, and then the siblings have a run of
/// blocks each.
struct JoinedLaunches {
  const Launch* prologue = nullptr;
  std::vector<const Launch*> siblings;
};

}  // namespace fusemm::gpu
