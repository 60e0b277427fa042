// The shared memory and the ports of a kernel with TMA.
#include <set>

#include "core/integers.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/ports.hpp"
#include "gpu/plan/program_analysis.hpp"
#include "gpu/plan/schedule.hpp"
#include "gpu/plan/tma.hpp"

namespace fusemm::gpu {
namespace {

constexpr int kSubtileRows = 16;
constexpr int kNarrowestSubtile = 16;
constexpr int kWidestSubtile = 64;
/// Further tensors of a kind go without shared memory, which the operands need more.
constexpr int kMostBuffered = 4;

/// Which port each tensor gets, and the widest subtile that suits them all.
class Routes {
 public:
  Routes(const Launch& launch, const Memory& memory) : launch_(launch), memory_(memory) {
    const int columns = launch.shape.map.columns.extent();
    widest = std::min(columns & -columns, kWidestSubtile);
    const lower::Step& step = launch.work->step;
    for (const lower::Access& load : step.loads) loads.push_back(route_load(load));
    for (const lower::Store& store : step.stores) stores.push_back(route_store(store));
  }

  /// The shared memory of one port, over all warps.
  [[nodiscard]] int bytes(PortKind kind, DType dtype, int width, int load_stages) const {
    const int count = kind == PortKind::staged_store ? store_stages(load_stages) : load_stages;
    const std::int64_t subtile = std::int64_t{kSubtileRows} * width * bytes_of(dtype);
    const std::int64_t line = round_up(launch_.shape.map.columns.extent(), tile::kWarpSize);
    const std::int64_t each = kind == PortKind::column_load ? line * bytes_of(register_type(dtype))
                              : kind == PortKind::coalesced_store
                                  ? subtile * 2 * launch_.shape.map.rows.blocks
                              : is_staged(kind) ? subtile * count
                                                : 0;
    return static_cast<int>(round_up(each * launch_.shape.warps(), tile::TmaMemory::kAlignment));
  }

  [[nodiscard]] int bytes(int width, int count) const {
    const lower::Step& step = launch_.work->step;
    int total = 0;
    for (std::size_t i = 0; i < loads.size(); ++i)
      total += bytes(loads[i], step.loads[i].dtype, width, count);
    for (std::size_t i = 0; i < stores.size(); ++i) {
      total += bytes(stores[i], step.stores[i].target.dtype, width, count);
    }
    return total;
  }

  [[nodiscard]] bool has_staged_loads() const {
    return std::count(loads.begin(), loads.end(), PortKind::staged_load) > 0;
  }

  /// Loads need the buffers more: they wait for memory, and stores only for TMA.
  [[nodiscard]] int store_stages(int count) const { return has_staged_loads() ? std::min(count, 2) : count; }

  static bool is_staged(PortKind kind) {
    return kind == PortKind::staged_load || kind == PortKind::staged_store;
  }

  std::vector<PortKind> loads;
  std::vector<PortKind> stores;
  int widest = 0;

 private:
  static bool has_room(const std::vector<PortKind>& routed, PortKind kind) {
    return std::count(routed.begin(), routed.end(), kind) < kMostBuffered;
  }

  /// Narrows the subtiles to what TMA can move of the tensor, if it can move any.
  bool admits(const lower::Access& access) {
    int width = widest;
    if (!is_transposed(access.map)) width = std::min<int>(width, tile::kLineBytes / bytes_of(access.dtype));
    while (width >= kNarrowestSubtile &&
           !tma_obstacle(only(access), memory_, {kSubtileRows, width}, launch_.work->ragged()).empty()) {
      width /= 2;
    }
    if (width < kNarrowestSubtile) return false;
    widest = width;
    return true;
  }

  PortKind route_load(const lower::Access& load) {
    if (load.lookup || load.is_decoded || memory_.partial_sums_of(load.buffer) != nullptr)
      return PortKind::direct_load;
    if (lower::is_broadcast(load.map.column)) return PortKind::row_load;
    if (lower::is_broadcast(load.map.row) && has_room(loads, PortKind::column_load))
      return PortKind::column_load;
    const bool is_readable = !is_transposed(load.map) || bytes_of(load.dtype) == 2;
    const bool is_staged = is_readable && has_room(loads, PortKind::staged_load) && admits(load);
    return is_staged ? PortKind::staged_load : PortKind::direct_load;
  }

  PortKind route_store(const lower::Store& store) {
    const lower::Access& target = store.target;
    if (target.lookup || lower::is_broadcast(target.map.column)) return PortKind::direct_store;
    if (has_room(stores, PortKind::staged_store) && (store.ends_in_padding || ends_on_a_chunk(target)) &&
        admits(target)) {
      return PortKind::staged_store;
    }
    const bool fills_sectors =
        std::min(column_vector(target, memory_), 2) * 4 * bytes_of(target.dtype) >= kSectorBytes;
    if (fills_sectors || launch_.work->ragged() == RaggedAxis::columns || !is_contiguous(target.map.column) ||
        target.map.column.size() > 1 || widest < kNarrowestSubtile ||
        !has_room(stores, PortKind::coalesced_store)) {
      return PortKind::direct_store;
    }
    widest = std::min(widest, tile::kWarpSize);
    return PortKind::coalesced_store;
  }

  const Launch& launch_;
  const Memory& memory_;
};

/// What a thread has beside its accumulators and the epilogue's own state.
int spare_registers(const Launch& launch) {
  const int registers =
      launch.consumer_registers > 0 ? launch.consumer_registers : 255 / launch.promised_blocks;
  return registers - launch.shape.accumulators() - 32;
}

/// A subtile's values are all in registers at once.
std::int64_t subtile_registers(const lower::Step& step, int width) {
  // For each 8 columns. Values go from registers to their stores one by one, and need few of their own.
  std::set<int> reduced;
  for (const lower::Reduction& reduction : step.reductions) {
    const std::optional<PickedColumn> pick = picked_column(step, reduction);
    reduced.insert(pick ? pick->value : reduction.value);
  }
  std::int64_t needed = 2 * std::ssize(reduced) + 2;
  for (const lower::Access& load : step.loads) {
    if (load.is_decoded) {
      needed += 4 * sizeof(float);
    } else if (load.lookup) {
      needed += 2 * bytes_of(load.dtype);
    } else if (!lower::is_broadcast(load.map.column)) {
      needed += lower::is_broadcast(load.map.row) ? 2 : bytes_of(load.dtype);
    }
  }
  return width / 8 * needed;
}

bool has_picks(const lower::Step& step) {
  return std::ranges::any_of(step.reductions, [&](const lower::Reduction& reduction) {
    return picked_column(step, reduction).has_value();
  });
}

int widest_for_registers(const Launch& launch) {
  const lower::Step& step = launch.work->step;
  int width = program_weight(step) > 64 ? kNarrowestSubtile : kWidestSubtile;
  // What may be picked stays in registers to the end of its subtile.
  if (has_picks(step)) width = std::min(width, kWidestSubtile / 2);
  while (width > kNarrowestSubtile && subtile_registers(step, width) > spare_registers(launch)) width /= 2;
  return width;
}

bool is_short_of_registers(const Launch& launch) {
  const lower::Step& step = launch.work->step;
  const auto row_values = std::ranges::count_if(step.loads, [](const lower::Access& load) {
    return lower::is_broadcast(load.map.column) && !lower::is_broadcast(load.map.row);
  });
  // A picked column takes the place of the mask, which subtile_registers has room for.
  return subtile_registers(step, kNarrowestSubtile) +
             (row_values - (has_picks(step) ? 1 : 0)) * launch.shape.thread_rows() >
         spare_registers(launch);
}

/// Two tiles' worth is all that a short K can use. Codes for a few tokens stream faster with less in flight.
int useful_stages(const Launch& launch) {
  constexpr int kFewTokens = 16;
  constexpr int kStreamedCodeBytes = 110 << 10;
  const tile::Shape& shape = launch.shape;
  const bool streams_codes = shape.code != tile::Code::none && shape.tile_columns() <= kFewTokens;
  const int most =
      streams_codes ? std::clamp(kStreamedCodeBytes / tile::TmaMemory{shape}.stage_bytes(), 3, 16) : 16;
  return std::min(
      most, static_cast<int>(std::clamp<std::int64_t>(2 * steps_of(*launch.work, shape.tile_k), 4, 16)));
}

/// With few rows and a long K, one block saturates its SM's loads, so the other half of the SM is left to the
/// next kernel.
bool streams_weights(const Launch& launch) {
  constexpr std::int64_t kFewestSteps = 16;
  const Work& work = *launch.work;
  const tile::Shape& shape = launch.shape;
  const bool has_one_tile =
      work.step.rows <= shape.map.rows.extent() || work.step.columns <= shape.map.columns.extent();
  return has_one_tile && work.step.batches == 1 && shape.groups == tile::GroupAxis::none &&
         is_plain(work.first().left) && steps_of(work, shape.tile_k) >= kFewestSteps;
}

struct BufferChoice {
  int width = 0;
  int count = 0;
};

/// Operand stages come first, as long as the epilogue has two narrow buffers. It then takes what is left.
BufferChoice share_memory(Launch& launch, const Config& config, const Routes& routes, int budget) {
  constexpr int kUsualWidth = 32;
  constexpr int kFewestStages = 3;
  constexpr int kMostBuffers = 8;
  tile::Shape& shape = launch.shape;
  const int widest = std::min(routes.widest, widest_for_registers(launch));
  const auto fits = [&](int stages, BufferChoice buffers) {
    tile::Shape trial = shape;
    trial.stages = stages;
    trial.load_stages = buffers.count;
    return tile::TmaMemory{trial, routes.bytes(buffers.width, buffers.count)}.bytes() <= budget;
  };

  BufferChoice buffers{std::min(widest, kUsualWidth), config.epilogue_stages.value_or(2)};
  const int fewest = config.stages.value_or(kFewestStages);
  if (!fits(fewest, buffers)) buffers.width = std::min(widest, kNarrowestSubtile);
  if (!fits(fewest, buffers) && !config.epilogue_stages) buffers.count = 1;
  shape.stages = config.stages.value_or(useful_stages(launch));
  while (!config.stages && shape.stages > 2 && !fits(shape.stages, buffers)) --shape.stages;

  // Side inputs that arrive whole during the main loop are worth some stages: the epilogue never waits.
  constexpr int kEnoughStageBytes = 128 << 10;
  const auto subtiles = [&](int width) { return shape.map.rows.blocks * shape.map.columns.extent() / width; };
  if (routes.has_staged_loads() && !config.epilogue_stages) {
    const auto holds_tile = [&](int width) {
      return subtiles(width) <= kMostBuffers && fits(shape.stages, {width, subtiles(width)});
    };
    while (!config.stages && !holds_tile(buffers.width) && shape.stages > kFewestStages &&
           (shape.stages - 1) * tile::TmaMemory{shape}.stage_bytes() >= kEnoughStageBytes) {
      --shape.stages;
    }
    for (int width = widest; width >= buffers.width; width /= 2) {
      if (holds_tile(width)) return {width, subtiles(width)};
    }
  }
  while (buffers.width < widest && fits(shape.stages, {2 * buffers.width, buffers.count})) buffers.width *= 2;
  while (!config.epilogue_stages && buffers.count < std::min(subtiles(buffers.width), kMostBuffers) &&
         fits(shape.stages, {buffers.width, buffers.count + 1})) {
    ++buffers.count;
  }
  return buffers;
}

void add_staged_ports(Launch& launch, const Routes& routes, BufferChoice buffers, const Setting& setting) {
  const lower::Step& step = launch.work->step;
  tile::Shape& shape = launch.shape;
  const auto buffered = [&](PortKind kind, const lower::Access& access) {
    Port port{kind, Routes::is_staged(kind)
                        ? add_tma_tensor(
                              launch.tables, only(access), {kSubtileRows, buffers.width},
                              kind == PortKind::staged_store && launch.work->ragged() != RaggedAxis::none)
                        : add_tensor(launch.tables, only(access), 1)};
    const double bytes = distinct_bytes(access);
    port.ref.used_once = Routes::is_staged(kind) && bytes > static_cast<double>(setting.gpu.l2_bytes) / 2 &&
                         distinct(access.map.batch) == step.batches &&
                         distinct(access.map.row) == step.rows && distinct(access.map.column) == step.columns;
    port.shared_offset = tile::TmaMemory{shape}.epilogue() + launch.epilogue_bytes;
    launch.epilogue_bytes += routes.bytes(kind, access.dtype, buffers.width, buffers.count);
    return port;
  };

  for (std::size_t i = 0; i < step.loads.size(); ++i) {
    const PortKind kind = routes.loads[i];
    const lower::Access& load = step.loads[i];
    const bool is_direct = kind == PortKind::direct_load || kind == PortKind::row_load;
    launch.loads.push_back(is_direct ? direct_load(launch, load, setting.memory) : buffered(kind, load));
    if (kind != PortKind::staged_load) continue;
    shape.load_stages = std::min(buffers.count, shape.map.subtiles());
    launch.staged_load_bytes += static_cast<int>(bytes_of(load.dtype)) * kSubtileRows * buffers.width;
  }
  for (std::size_t i = 0; i < step.stores.size(); ++i) {
    const PortKind kind = routes.stores[i];
    const lower::Access& target = step.stores[i].target;
    const bool is_direct = kind == PortKind::direct_store;
    launch.stores.push_back(is_direct ? direct_store(launch, target, setting.memory)
                                      : buffered(kind, target));
    if (kind == PortKind::staged_store) shape.store_stages = routes.store_stages(buffers.count);
  }
  shape.look_ahead = has_direct_loads(launch);
}

}  // namespace

void fit_staging(Launch& launch, Config& config, const Setting& setting) {
  constexpr int kLongestRing = 64;
  constexpr int kSmallTile = 32;
  tile::Shape& shape = launch.shape;
  require(config.stages.value_or(2) >= 2, "it needs two stages or more");
  require(config.epilogue_stages.value_or(1) >= 1, "its epilogue needs a stage");
  require(config.stages.value_or(0) <= kLongestRing && config.epilogue_stages.value_or(0) <= kLongestRing,
          "that many stages do not fit in shared memory");

  // Small blocks leave room for a second: of this kernel, or of the next, which can then start early.
  const int half = setting.gpu.sm_shared_bytes() / 2 - Gpu::kReservedSharedBytes;
  const int registers =
      accumulator_registers(launch) + (shape.code != tile::Code::none ? 16 * shape.thread_rows() : 0);
  const int stages =
      config.stages.value_or(accumulator_registers(launch) <= kSmallTile ? 0 : useful_stages(launch));
  const bool is_small = shape.warps() == tile::kWarpgroupWarps && registers <= 2 * kSmallTile &&
                        stages * tile::TmaMemory{shape}.stage_bytes() < half;
  launch.promised_blocks = is_small ? 2 : 1;
  Routes routes(launch, setting.memory);
  // A reduction's order follows the width of the subtiles.
  if (setting.is_batch_invariant && has_reductions(launch.work->step))
    routes.widest = std::min(routes.widest, kNarrowestSubtile);
  const auto slot_bytes = [&] {
    const tile::TmaMemory memory{shape, launch.epilogue_bytes};
    return shape.split == tile::Split::cluster
               ? tile::ClusterSlots(memory, *config.split_k).end() - memory.bytes()
               : 0;
  };
  const BufferChoice buffers =
      share_memory(launch, config, routes, (is_small ? half : setting.gpu.block_shared_bytes) - slot_bytes());

  const int columns = shape.map.columns.extent();
  shape.map.columns.repeats = buffers.width / 8;
  shape.map.columns.blocks = columns / buffers.width;
  add_staged_ports(launch, routes, buffers, setting);
  launch.shared_bytes = tile::TmaMemory{shape, launch.epilogue_bytes}.bytes() + slot_bytes();
  require_shared_memory(launch.shared_bytes, setting.gpu);
  const bool leaves_room = is_small && launch.shared_bytes <= half;
  launch.resident_blocks = leaves_room && !streams_weights(launch) ? 2 : 1;
  shape.prefetches = leaves_room && !shape.gathers && shape.groups == tile::GroupAxis::none;
  launch.is_short_of_registers = is_short_of_registers(launch);
  launch.steps_in_flight = shape.stages - 1;
  config.stages = shape.stages;
  config.epilogue_stages = buffers.count;
}

}  // namespace fusemm::gpu
