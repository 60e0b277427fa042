// One kernel, fully decided: what is compiled into it, and what it is given when it is launched.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "gpu/plan/memory.hpp"
#include "gpu/plan/work.hpp"
#include "gpu/tile/loaders.hpp"
#include "gpu/tile/lookup.hpp"
#include "gpu/tile/params.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

struct MainLoop;

/// One 64-bit kernel parameter. A "slot" is the index of a word, or of a tensor map.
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
  int scale_slot = -1;  ///< The word that multiplies the accumulators after this segment, if any.
};

/// A port moves one tensor into or out of the epilogue. Each kind is a class in gpu/device; see port.cuh.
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
  tile::TensorRef ref;    ///< For a reduction, its partial results.
  int shared_offset = 0;  ///< Of its buffers, if it has any.
  tile::LookupRef lookup;
  tile::CodedRef coded;
};

/// How the fold, a second kernel, combines a reduction's partial results.
struct FoldPlan {
  tile::FoldParams fold;
  tile::TensorRef target;               ///< Its columns number the outputs.
  int state_bytes = 0;                  ///< Of one partial result.
  DType position = DType::i32;          ///< The type of the indices of `argmax`, `argmin` and `topk`.
  std::optional<PartialSums> unfolded;  ///< If there is no such kernel.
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
  int table_slot = 0;      ///< The address of an inversion's table. That of its members comes next.
  /// Each list is in the order of the step's.
  std::vector<Port> loads;
  std::vector<Port> indices;
  std::vector<Port> stores;
  std::vector<Port> reductions;

  /// The words that the program's `scalar` instructions read start here, in the order of the program.
  int first_scalar_slot = 0;
  int condition_slot = 0;  ///< The address of lower::Step::condition, if there is one.
  int sweep_length = 1;    ///< With Shape::sweeps, the most tiles in one sweep.
  /// Addresses in the workspace: the counters and partial sums of Split::fix_up, and the counters of
  /// Shape::paces.
  int counters_slot = 0;
  int meetings_slot = 0;
  int partial_sums_slot = 0;

  int threads = 0;
  int shared_bytes = 0;
  int totals_offset = 0;    ///< In shared memory: where the warps that share a row combine their reductions.
  int steps_in_flight = 1;  ///< The K steps whose loads overlap.
  int resident_blocks = 1;  ///< The blocks that the planner expects on one SM.
  int promised_blocks = 1;  ///< The second argument of __launch_bounds__.
  /// It starts only once the kernel before it has ended.
  bool needs_idle_gpu = false;

  /// Only for a kernel with TMA.
  int epilogue_bytes = 0;
  int staged_load_bytes = 0;   ///< Of one subtile, over all staged loads.
  int producer_registers = 0;  ///< For setmaxnreg. Both are 0 if the kernel does not use it.
  int consumer_registers = 0;
  bool is_short_of_registers = false;  ///< It will probably spill, even with the narrowest subtiles.

  /// One for each reduction. Unless `fold_blocks` is 0, a fold kernel of that many blocks follows, with the
  /// same tables.
  std::vector<FoldPlan> folds;
  int fold_blocks = 0;

  [[nodiscard]] int blocks() const { return grid.schedule.workers * shape.cluster_size(); }
  [[nodiscard]] int cluster_blocks() const {
    const tile::TileSchedule& schedule = grid.schedule;
    return shape.split == tile::Split::cluster ? schedule.shares / schedule.split_tiles
                                               : shape.cluster_size();
  }
  /// The kernels that it adds to a call: its own, unless that is shared, and its fold.
  [[nodiscard]] int kernels() const {
    return (joint == lower::Joint::none ? 1 : 0) + (fold_blocks > 0 ? 1 : 0);
  }
};

/// The launches of one kernel. Every cluster first runs the whole prologue. Each sibling then has its own
/// range of blocks.
struct JoinedLaunches {
  const Launch* prologue = nullptr;
  std::vector<const Launch*> siblings;
};

}  // namespace fusemm::gpu
