// A launch takes as long as its busiest SM, its memory traffic or, at the power limit, its energy.
#include "gpu/plan/cost.hpp"

#include <cmath>

#include "core/integers.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/program_analysis.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

// These were measured on an H200, apart from the fit.
constexpr double kPrologueCycles = 3500;     ///< From a prologue's last store to the main loop's first load.
constexpr double kPrologueByteCycles = 0.2;  ///< For each byte that it stores. Every cluster stores the same.
constexpr double kClusterSumCycles = 900;    ///< For the parts of a split to meet in shared memory.
constexpr double kListEntryCycles = 130;     ///< For a warp to put an element into a list of the best.
constexpr double kSpilling = 1.4;            ///< On the time of a kernel that spills registers.

/// For one row and one k.
double element_bytes(const tile::Loader& loader) {
  return loader.code_bits > 0 ? loader.code_bits / 8.0 : loader.element_bytes;
}

/// Multiply-adds of one SM in a cycle.
double math_rate(const Launch& launch, const Gpu& gpu) {
  const bool is_f64 = launch.work->accumulator == DType::f64;
  if (!launch.loop->uses_tensor_cores) return is_f64 ? gpu.f64_rate : gpu.f32_rate;
  return is_f64 ? gpu.f64_tensor_rate : gpu.tensor_rate * 2 / real(bytes_of(launch.work->dtype()));
}

/// Bytes in a cycle. Within a generation, a larger cache has more slices.
double l2_rate(const Gpu& gpu) {
  const Gpu typical = typical_gpu(gpu.capability);
  return gpu.costs.l2_rate * typical.sms * real(gpu.l2_bytes) / real(typical.l2_bytes);
}

class Estimate {
 public:
  Estimate(const Launch& launch, const Gpu& gpu, int sms)
      : launch_(launch),
        work_(*launch.work),
        shape_(launch.shape),
        schedule_(launch.grid.schedule),
        gpu_(gpu),
        costs_(gpu.costs),
        sms_(sms) {}

  [[nodiscard]] double nanoseconds() const {
    if (work_.step.inversion) return costs_.plain_launch + inversion_cycles() / gpu_.cycles_per_ns;
    if (work_.prologue_warps > 0) return prologue_cycles() / gpu_.cycles_per_ns;
    const double needed_ns = memory_traffic() / gpu_.memory_bytes_per_ns / costs_.memory_efficiency;
    if (!launch_.loop->choice)
      return costs_.plain_launch + blend(needed_ns, plain_cycles() / gpu_.cycles_per_ns) + fold_ns();
    const double idle_share = std::max(1 - real(launch_.blocks()) / gpu_.sms, 0.0);
    const double memory_ns =
        needed_ns * launch_.loop->streaming_slowdown * (1 + costs_.idle_sms * idle_share) +
        added_memory_traffic() / gpu_.memory_bytes_per_ns;
    const double l2_cycles = (1 + streamed_share()) * operand_traffic() / l2_rate(gpu_);
    const double sm_ns = (blend(sm_cycles(), l2_cycles) + throttled_cycles()) / gpu_.cycles_per_ns;
    const double tail_ns = (epilogue_cycles() + fix_up_cycles()) / gpu_.cycles_per_ns;
    const double overlapped_ns = blend(sm_ns + (1 - costs_.bare_tail) * tail_ns, memory_ns) +
                                 costs_.imperfect_overlap * std::min(sm_ns, memory_ns);
    const double slowdown =
        (launch_.is_short_of_registers ? kSpilling : 1) * (shares_sms() ? costs_.crowding : 1);
    return start_ns() + slowdown * overlapped_ns + costs_.bare_tail * tail_ns + fold_ns();
  }

 private:
  [[nodiscard]] double elements() const {
    return real(work_.step.batches * work_.step.rows) * real(work_.step.columns);
  }

  /// The sum of cost(plan, extents) over the segments.
  template <class Cost>
  [[nodiscard]] double over_segments(Cost cost) const {
    double total = 0;
    for (std::size_t index = 0; index < launch_.segments.size(); ++index)
      total += cost(launch_.segments[index], launch_.grid.segments[index]);
    return total;
  }

  /// Each block reads its list twice.
  [[nodiscard]] double inversion_cycles() const {
    return real(ceil_div(launch_.blocks(), sms_)) * 2 *
           real(work_.step.columns * launch_.lookup.index_bytes) / costs_.load_rate;
  }

  /// Of a kernel with no product.
  [[nodiscard]] double plain_cycles() const {
    double instructions = program_weight(work_.step);
    for (const auto* ports : {&launch_.loads, &launch_.indices, &launch_.stores}) {
      for (const auto& [kind, ref, offset, lookup, coded] : *ports) {
        const int vector = kind == PortKind::realigned_load ? shape_.map.columns.vector : ref.vector;
        if (ref.columns.count > 0)
          instructions += (costs_.plain_access + costs_.plain_digit * (ref.columns.count - 1)) / vector;
      }
    }
    const double tile_cycles = real(shape_.tile_rows()) * shape_.tile_columns() * instructions / kLanes;
    if (shape_.map.columns.warps == 1 || !reduces_in_program(work_.step))
      return real(schedule_.tiles) * launch_.sweep_length * tile_cycles / sms_;
    // A few long rows leave most SMs idle.
    return std::max(real(ceil_div(schedule_.tiles, sms_)) * tile_cycles, row_latency() - costs_.load_latency);
  }

  /// Of a tile whose program reduces its rows: each subtile waits for its loads, in each pass that makes
  /// them.
  [[nodiscard]] double row_latency() const {
    const int passes = shape_.holds_loads ? 1 : std::ranges::max(lower::passes_of(work_.step)) + 1;
    return costs_.load_latency * (1 + (passes * shape_.map.subtiles() - 1) / 3.0);
  }

  [[nodiscard]] double prologue_cycles() const {
    double bytes = 0;
    for (const lower::Store& store : work_.step.stores) bytes += distinct_bytes(store.target);
    const double busy_blocks = std::min(schedule_.tiles, schedule_.workers);
    return real(ceil_div(schedule_.tiles, schedule_.workers)) * row_latency() + kPrologueCycles +
           kPrologueByteCycles * bytes / busy_blocks;
  }

  /// Between the lines of a tensor that TMA moves.
  [[nodiscard]] std::int64_t pitch_bytes(const tile::TensorRef& ref) const {
    return launch_.tables.maps[ref.slot].stride_bytes[1];
  }

  /// How much more an operand's loads cost TMA and the L2 cache when its lines start within those of the
  /// cache.
  [[nodiscard]] double straddling(const tile::Loader& loader) const {
    if (loader.tensor.tma_rank == 0) return 1;
    const std::int64_t pitch = pitch_bytes(loader.tensor);
    return pitch % kSectorBytes != 0       ? costs_.split_sectors
           : pitch % tile::kLineBytes != 0 ? costs_.split_lines
                                           : 1;
  }

  /// The same for the L2 cache when lines lie a round number of bytes apart, once blocks have left their
  /// first tiles and no longer keep in step.
  [[nodiscard]] double aliasing(const tile::Loader& loader) const {
    constexpr std::int64_t kRoundBytes = 512;
    if (loader.tensor.tma_rank == 0 || pitch_bytes(loader.tensor) % kRoundBytes != 0) return 1;
    const double turns = real(schedule_.turns()) * launch_.sweep_length;
    return 1 + costs_.round_pitch * std::max(1 - schedule_.workers / turns, 0.0);
  }

  /// Of one step.
  [[nodiscard]] double load_cycles(const OperandLoaders& operand) const {
    const tile::Loader& loader = operand.loader();
    // Two SMs share a port to the L2 cache, and the hardware gives each pair one block first.
    const double pace =
        2 * launch_.blocks() <= gpu_.sms && shape_.cluster_size() == 1 ? costs_.lone_loads : 1;
    const double cycles = pace * loader.panels * loader.panel_bytes() / costs_.load_rate;
    const auto* const boxes = std::get_if<tile::BoxLoader>(&operand.values);
    if (boxes == nullptr) return cycles;
    const double short_lines = loader.transposed ? 1.0 * tile::kLineBytes / boxes->line_bytes - 1 : 0;
    // A block receives all of a multicast, but asks for only its part.
    const double requests = costs_.requests + straddling(loader) - 1 + costs_.short_lines * short_lines;
    return cycles * (1 + requests / boxes->multicast);
  }

  [[nodiscard]] double step_cycles(const SegmentPlan& segment, double neighbours) const {
    const double loads = load_cycles(segment.left) + load_cycles(segment.right);
    return blend(std::max(launch_.loop->step_cycles(launch_, segment, gpu_, neighbours), loads),
                 costs_.load_latency / launch_.steps_in_flight / neighbours);
  }

  /// What a port costs an SM for one element, in bytes of its best accesses.
  [[nodiscard]] double port_bytes(const Port& port, DType dtype) const {
    const double bytes = real(bytes_of(dtype));
    if (!port.lookup.exists() && (port.ref.rows.count == 0 || port.ref.columns.count == 0)) return 0;
    if (port.ref.tma_rank > 0) return port.ref.transposed() ? costs_.transposed_subtiles * bytes : bytes;
    if (port.kind == PortKind::coalesced_store) return costs_.coalesced_store;
    return std::max(bytes, costs_.direct_access / port.ref.vector);
  }

  /// Top-k's cycles for one tile. The n-th column enters a list with probability k / n, and each insertion
  /// stalls the warp.
  [[nodiscard]] double selection_cycles() const {
    const tile::FragmentMap& map = shape_.map;
    const double tiles = std::max(1.0 * launch_.sweep_length / shape_.consumers, 1.0);
    const double columns = tiles * map.columns.extent() / map.columns.warps;
    double entries = 0;
    for (const lower::Reduction& reduction : work_.step.reductions) {
      if (!reduction.top) continue;
      // Rows share their waits while entries are frequent.
      const double count = reduction.top->count * std::sqrt(map.rows.lanes);
      entries += map.columns.span() + count * std::log1p(columns / count);
    }
    return kListEntryCycles * map.rows.per_thread() * entries / tiles;
  }

  [[nodiscard]] double epilogue_cycles() const {
    const lower::Step& step = work_.step;
    const tile::FragmentMap& map = shape_.map;
    double traffic = 0;
    for (std::size_t i = 0; i < step.loads.size(); ++i)
      traffic += port_bytes(launch_.loads[i], step.loads[i].dtype) / costs_.load_rate;
    for (std::size_t i = 0; i < step.stores.size(); ++i) {
      const Port& port = launch_.stores[i];
      const bool straddles = port.ref.tma_rank > 0 && pitch_bytes(port.ref) % kSectorBytes != 0;
      traffic += port_bytes(port, step.stores[i].target.dtype) * (straddles ? costs_.split_stores : 1) /
                 costs_.store_rate;
    }
    // With one warp to a scheduler, nothing fills the gaps between dependent instructions.
    const double issue = map.warps() > 4 ? costs_.two_warp_issue : costs_.one_warp_issue * map.warps() / 4;
    const double each = blend(program_weight(step) / (kLanes * issue), traffic);
    // A sweep's ports have their work for each row of a tile, and next to none for a subtile.
    const double ports = real(std::ssize(step.loads) + std::ssize(step.reductions)) *
                         (shape_.sweeps ? map.rows.per_thread() : map.subtiles());
    return selection_cycles() + costs_.subtile * map.subtiles() + costs_.port * ports +
           each * map.rows.extent() * map.columns.extent();
  }

  [[nodiscard]] double tile_bytes() const {
    return real(bytes_of(work_.accumulator)) * shape_.tile_rows() * shape_.tile_columns();
  }

  [[nodiscard]] double fix_up_cycles() const {
    if (shape_.split == tile::Split::cluster) return kClusterSumCycles + tile_bytes() / costs_.store_rate;
    if (shape_.split != tile::Split::fix_up || schedule_.shares <= schedule_.split_tiles) return 0;
    const double parts = std::ceil(1.0 * schedule_.shares / schedule_.split_tiles);
    const double items = schedule_.streams() ? 2 : 1;
    return items * (costs_.fix_up + tile_bytes() / costs_.store_rate) +
           (parts - 1) * tile_bytes() / costs_.load_rate;
  }

  [[nodiscard]] bool shares_sms() const { return launch_.loop->uses_tma && launch_.resident_blocks > 1; }

  /// The share of the tiles that are streamed. Neighbours are then at different K, and miss one another's
  /// loads.
  [[nodiscard]] double streamed_share() const {
    return schedule_.streams() ? real(schedule_.split_tiles) / schedule_.tiles : 0;
  }

  /// Of the SM with the most work, up to the end of its last main loop.
  [[nodiscard]] double sm_cycles() const {
    // Blocks that fit beside each other make up for a group of SMs that its clusters do not fill.
    const int cluster = shape_.prefetches ? shape_.cluster_size() : launch_.cluster_blocks();
    const std::int64_t places = usable_sms(sms_, cluster) / shape_.cluster_size();
    const std::int64_t turns = launch_.sweep_length * ceil_div(schedule_.turns(), places);
    const std::int64_t shares = std::min(ceil_div(schedule_.shares, places), turns);
    const double tiles = real(turns - shares) + real(shares * ceil_div(schedule_.share_numerator.value,
                                                                       schedule_.share_denominator.value)) /
                                                    real(schedule_.k_steps.value);
    const double neighbours = real(std::min<std::int64_t>(turns, launch_.resident_blocks));
    // Without a producer, the pipeline starts afresh for each segment.
    const double refill = launch_.loop->uses_tma ? 0 : costs_.load_latency / neighbours;
    const double steps = over_segments([&](const SegmentPlan& segment, const tile::KSegment& extents) {
      return tiles *
             (extents.steps * step_cycles(segment, neighbours) + (extents.first_step > 0 ? refill : 0));
    });
    const double main = steps + (shares_sms() && turns > launch_.resident_blocks ? costs_.second_round : 0);
    const double epilogues = real(turns - 1) * (epilogue_cycles() + refill);
    const bool overlaps = shape_.consumers > 1 || neighbours > 1;
    return overlaps ? blend(main, (main + epilogues) / 2) + costs_.unhidden * epilogues
                    : main + costs_.exposed * epilogues;
  }

  /// What the SMs draw from the L2 cache for the operands.
  [[nodiscard]] double operand_traffic() const {
    const tile::Grid& grid = launch_.grid;
    const double rows = real(grid.rows * shape_.left_panels) * schedule_.tile_columns * launch_.sweep_length;
    const std::int64_t tiles_down = shape_.groups == tile::GroupAxis::rows
                                        ? schedule_.tiles / schedule_.tile_columns
                                        : ceil_div(grid.rows, shape_.map.rows.extent() * shape_.cluster_rows);
    // Neighbouring SMs that ask for the same lines at once are served together.
    const bool merges = shape_.cluster_size() == 1 && schedule_.group_height.value > 1;
    const double columns =
        real(grid.columns * shape_.right_panels * tiles_down) * (merges ? costs_.merged_loads : 1);
    const auto bytes = [&](const OperandLoaders& operand) {
      const tile::Loader& loader = operand.loader();
      return element_bytes(loader) * straddling(loader) * aliasing(loader);
    };
    return real(work_.step.batches) *
           over_segments([&](const SegmentPlan& segment, const tile::KSegment& extents) {
             return (rows * bytes(segment.left) + columns * bytes(segment.right)) * real(extents.k);
           });
  }

  /// The share of an operand that is read: siblings share the left, and an empty group's batch is never read.
  [[nodiscard]] double used_share(bool is_left) const {
    if (work_.left_share < 1) return is_left != work_.is_swapped ? work_.left_share : 1;
    if (work_.ragged() == RaggedAxis::none || work_.ragged(is_left) != RaggedAxis::none) return 1;
    return work_.filled_groups() / real(groups_of(work_.step)->count);
  }

  [[nodiscard]] double memory_traffic() const {
    double bytes = 0;
    if (work_.step.product)
      for_each_access(*work_.step.product, [&](const lower::Access& access, bool is_left) {
        bytes += distinct_bytes(access) * used_share(is_left);
      });
    for (const auto* accesses : {&work_.partials, &work_.step.loads}) {
      for (const lower::Access& access : *accesses) bytes += distinct_bytes(access);
    }
    for (const lower::Store& store : work_.step.stores) bytes += distinct_bytes(store.target);
    return bytes;
  }

  /// What a product's schedule adds to the traffic that no schedule avoids.
  [[nodiscard]] double added_memory_traffic() const {
    const double parts = schedule_.shares > 0 ? real(schedule_.shares) / schedule_.split_tiles : 1;
    const auto added = [&](const lower::Operand& operand, int cluster_rows, double readers) {
      // Both L2 partitions fetch a new line, and the memory is slower to read short runs.
      const double short_runs =
          is_transposed(operand.map())
              ? costs_.short_rows * tile::kLineBytes / real(cluster_rows * bytes_of(operand.dtype()))
              : costs_.overfetch * parts / real(schedule_.k_steps.value);
      return real(std::ssize(operand.panels)) * distinct_bytes(operand.panels.front()) *
             (costs_.second_reader * (1 - 1 / readers) + short_runs);
    };
    const auto readers = [&](tile::GroupAxis axis, double tiles) {
      return axis == shape_.groups ? std::max(tiles / work_.filled_groups(), 1.0) : tiles;
    };
    const double across = schedule_.tile_columns;
    double bytes = 0;
    for (const lower::Segment& segment : work_.segments()) {
      bytes += added(segment.left, shape_.map.rows.extent() * shape_.cluster_rows,
                     readers(tile::GroupAxis::columns, across)) +
               added(segment.right, shape_.map.columns.extent() * shape_.cluster_columns,
                     readers(tile::GroupAxis::rows, real(schedule_.tiles_per_batch.value) / across));
    }
    if (shape_.split == tile::Split::fix_up) bytes += tile_bytes() * schedule_.shares * shape_.cluster_size();
    return bytes;
  }

  /// A kernel starts sooner if it finds room beside the one before it.
  [[nodiscard]] double start_ns() const {
    if (!launch_.loop->uses_tma) return costs_.vector_launch;
    const int blocks = launch_.blocks();
    const int places = usable_sms(sms_, launch_.cluster_blocks());
    const bool some_wait = shape_.prefetches && blocks > places && blocks < 2 * places;
    return costs_.tma_launch + costs_.cluster_launch * std::log2(launch_.cluster_blocks()) +
           (some_wait ? costs_.late_blocks : 0) - (shape_.prefetches ? costs_.early_start : 0);
  }

  [[nodiscard]] double fold_ns() const {
    double bytes = 0;
    for (const FoldPlan& plan : launch_.folds)
      bytes += real(plan.fold.slots * plan.fold.outputs) * plan.state_bytes;
    return launch_.fold_blocks == 0 ? 0 : costs_.plain_launch + bytes / gpu_.memory_bytes_per_ns;
  }

  /// The time lost to throttling at the power limit. Padding is zeros, which cost next to nothing.
  [[nodiscard]] double throttled_cycles() const {
    const double products =
        elements() * work_.step.product->panels() * real(work_.typical(tile::GroupAxis::k, work_.k()));
    return costs_.math_energy * products / math_rate(launch_, gpu_) / gpu_.sms;
  }

  const Launch& launch_;
  const Work& work_;
  const tile::Shape& shape_;
  const tile::TileSchedule& schedule_;
  const Gpu& gpu_;
  const CostConstants& costs_;
  int sms_;
};

}  // namespace

double estimate_ns(const Launch& launch, const Gpu& gpu, int sms) {
  return Estimate(launch, gpu, sms).nanoseconds();
}

double blend(double a, double b) {
  const auto eighth = [](double x) { return x * x * x * x * x * x * x * x; };
  return std::sqrt(std::sqrt(std::sqrt(eighth(a) + eighth(b))));
}

double multiply_cycles(const Launch& launch, const Gpu& gpu) {
  return real(launch.shape.tile_rows()) * launch.shape.tile_columns() * launch.shape.tile_k /
         math_rate(launch, gpu);
}

double copy_cycles(const OperandLoaders& operand) {
  const tile::Loader& loader = operand.loader();
  const bool is_strided = !loader.tensor.rows.contiguous && !loader.tensor.columns.contiguous;
  return loader.panels * loader.panel_bytes() / element_bytes(loader) * (is_strided ? 8 : 1) /
         loader.tensor.vector / 16;
}

double decoding_cycles(const tile::Shape& shape, const Gpu& gpu) {
  return shape.code != tile::Code::none ? gpu.costs.decoded_code * shape.tile_rows() * shape.tile_k / kLanes
                                        : 0;
}

}  // namespace fusemm::gpu
