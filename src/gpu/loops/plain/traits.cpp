// The kernels whose threads work alone.
#include <bit>

#include "core/integers.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/ports.hpp"
#include "gpu/plan/program_analysis.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

/// The least power of two that covers `count`, but no more than `most`.
int covering(std::int64_t count, int most) {
  return static_cast<int>(std::min<std::uint64_t>(std::bit_ceil<std::uint64_t>(count), most));
}

struct Traffic {
  int widest = 1;
  int narrowest = lower::kMaxAlignment;
  bool runs_down_rows = false;

  void add(const lower::Access& access, int vector) {
    if (lower::is_broadcast(access.map.column)) return;
    runs_down_rows |= is_transposed(access.map);
    if (!is_contiguous(access.map.column)) return;
    widest = std::max(widest, vector);
    narrowest = std::min(narrowest, vector);
  }
};

/// Warps stand one below the other, unless the rows are too few.
void place_warps(Launch& launch, int warps, bool may_be_flat = true) {
  const lower::Step& step = launch.work->step;
  tile::FragmentMap& map = launch.shape.map;
  const bool is_flat = may_be_flat && step.rows <= map.rows.extent() && step.columns > map.columns.extent();
  (is_flat ? map.columns : map.rows).warps = warps;
  launch.threads = warps * tile::kWarpSize;
  launch.resident_blocks = 4;
}

/// Realigning pays for narrow elements, in rows so long that most warps meet neither end.
bool is_worth_realigning(const Work& work) {
  constexpr std::int64_t kShortestRowBytes = 4096;
  if (!work.is_pack) return false;
  const lower::Access& source = work.step.loads.front();
  const std::int64_t bytes = bytes_of(source.dtype);
  return !source.lookup && source.map.column.size() == 1 && is_contiguous(source.map.column) && bytes <= 2 &&
         work.step.columns * bytes >= kShortestRowBytes;
}

/// Moves 16 bytes at a time, however the rows are aligned.
void fit_realigning_pack(Launch& launch, const Setting& setting) {
  const lower::Step& step = launch.work->step;
  const auto vector = static_cast<int>(lower::kMaxAlignment / bytes_of(step.loads.front().dtype));
  launch.shape.map.columns = {.vector = vector, .lanes = tile::kWarpSize, .repeats = 2};
  place_warps(launch, 8);
  for (const lower::Access& load : step.loads) {
    launch.loads.push_back({PortKind::realigned_load, add_tensor(launch.tables, only(load), 1)});
  }
  for (const lower::Store& store : step.stores) {
    launch.stores.push_back(direct_store(launch, store.target, setting.memory));
  }
}

/// Warps share a row that the program reduces, and hold it in registers if they can. The order of its sums
/// follows from its length alone.
void fit_long_rows(Launch& launch, const Setting& setting) {
  constexpr int kVector = 8;
  constexpr int kMostWarps = 16;
  constexpr int kMostHeldRegisters = 72;
  constexpr int kFewRegisters = 16;
  constexpr int kLightProgram = 32;
  constexpr int kLargestState = 16;
  const lower::Step& step = launch.work->step;
  auto& [rows, columns] = launch.shape.map;
  const int vectors = program_weight(step) > 256 || step.loads.size() > 6 ? 1 : 4;
  const std::int64_t runs = ceil_div(step.columns, kVector * tile::kWarpSize);
  columns = {
      .vector = kVector, .lanes = tile::kWarpSize, .warps = covering(ceil_div(runs, vectors), kMostWarps)};
  columns.repeats = static_cast<int>(std::min<std::int64_t>(ceil_div(runs, columns.warps), vectors));
  columns.blocks = covering(ceil_div(runs, columns.warps * columns.repeats), std::numeric_limits<int>::max());

  const int warps =
      launch.work->prologue_warps > 0 ? launch.work->prologue_warps : std::max(columns.warps, 4);
  require(warps % columns.warps == 0, "{} warps do not divide among rows that take {}", warps, columns.warps);
  rows.warps = warps / columns.warps;
  launch.threads = warps * tile::kWarpSize;
  launch.shared_bytes = warps * kLargestState;
  launch.resident_blocks = kMostWarps / columns.warps;

  std::int64_t registers = 0;
  for (const lower::Access& load : step.loads)
    registers += lower::is_broadcast(load.map.column) ? 1 : columns.per_block() * bytes_of(load.dtype) / 4;
  launch.shape.prefetches = setting.gpu.overlaps_launches() && step.batches * step.rows <= setting.sms();
  // An index is wrapped and checked only when the pass that reads it starts.
  const bool gathers =
      std::ranges::any_of(step.loads, [](const lower::Access& load) { return load.lookup.has_value(); });
  launch.shape.holds_loads = columns.blocks == 1 && registers <= kMostHeldRegisters && !gathers;
  // Alone on its SM, a block would leave the memory idle while it reduces its row.
  const bool is_light =
      launch.shape.holds_loads && registers <= kFewRegisters && program_weight(step) <= kLightProgram;
  if (columns.warps == kMostWarps && is_light && launch.work->prologue_warps == 0)
    launch.promised_blocks = launch.resident_blocks = 2;
  add_direct_ports(launch, setting.memory);
}

/// A thread takes a patch of several rows, so that it has neighbours to store down each column as well as
/// along each row. A warp's accesses then fill whole sectors both ways.
void fit_transposing(Launch& launch, int vector, const Setting& setting) {
  constexpr int kWarps = 8;
  const lower::Step& step = launch.work->step;
  const int height = program_weight(step) > 16 || step.stores.size() > 2 ? 4 : 8;
  auto& [rows, columns] = launch.shape.map;
  rows = {.vector = height, .lanes = 8, .warps = tile::kLineBytes / (8 * height)};
  columns = {.vector = vector, .lanes = 4, .repeats = 8 / vector, .warps = kWarps / rows.warps};
  launch.threads = kWarps * tile::kWarpSize;
  launch.resident_blocks = 2;
  for (const lower::Access& load : step.loads)
    launch.loads.push_back(direct_load(launch, load, setting.memory));
  for (const lower::Store& store : step.stores) {
    const lower::Access& target = store.target;
    if (!is_transposed(target.map) || target.lookup) {
      launch.stores.push_back(direct_store(launch, target, setting.memory));
      continue;
    }
    const int run =
        std::min(operand_vector(only(target), setting.memory, Tail::partial, RaggedAxis::none), height);
    launch.shape.ragged_rows |= step.rows % run != 0;
    launch.stores.push_back({PortKind::transposed_store, add_tensor(launch.tables, only(target), run)});
  }
}

void fit_pointwise(Launch& launch, Config& /*config*/, const Setting& setting) {
  constexpr int kWidestVector = 8;
  constexpr int kLanesBesideRows = 4;
  if (is_worth_realigning(*launch.work)) return fit_realigning_pack(launch, setting);
  const lower::Step& step = launch.work->step;
  if (lower::reduces_in_program(step) && step.columns > kWidestTile) return fit_long_rows(launch, setting);
  Traffic traffic;
  for (const lower::Access& load : step.loads) traffic.add(load, column_vector(load, setting.memory));
  for (const lower::Store& store : step.stores) {
    traffic.add(store.target, store_vector(*launch.work, store.target, setting.memory));
  }

  // The order of a reduction must not follow the layout.
  const bool is_ordered = setting.is_batch_invariant && has_reductions(step);
  if (is_ordered) traffic = {.widest = kWidestVector};
  // Each thread has several vectors in flight, unless the program is long enough to hide their latency.
  const int weight = program_weight(step);
  const int elements = weight > 1024 ? 1 : weight > 64 || step.loads.size() > 4 ? 8 : 32;
  const bool spans_rows = lower::reduces_in_program(step);
  auto& [rows, columns] = launch.shape.map;
  columns.vector = std::min({traffic.widest, 2 * traffic.narrowest, kWidestVector, elements});
  if (transposes_bytes(*launch.work) && !is_ordered && elements > 1)
    return fit_transposing(launch, columns.vector, setting);
  const int most_lanes = traffic.runs_down_rows && !spans_rows ? kLanesBesideRows : tile::kWarpSize;
  columns.lanes = covering(ceil_div(step.columns, columns.vector), most_lanes);
  rows.lanes = tile::kWarpSize / columns.lanes;

  const int vectors = std::min(elements / columns.vector, 8);
  const std::int64_t runs = ceil_div(step.columns, columns.span());
  const bool folds_rows =
      std::any_of(step.reductions.begin(), step.reductions.end(),
                  [](const lower::Reduction& reduction) { return !reduction.over_columns; });
  columns.repeats = spans_rows ? static_cast<int>(runs) : folds_rows ? 1 : covering(runs, vectors);
  rows.repeats = std::max(vectors / columns.repeats, 1);
  // More rows for each thread mean fewer partial results.
  if (folds_rows && weight <= 256) rows.blocks = 4;
  place_warps(launch, launch.work->prologue_warps > 0 ? launch.work->prologue_warps : 8, !is_ordered);
  add_direct_ports(launch, setting.memory);
}

void fit_sum_of_parts(Launch& launch, Config& /*config*/, const Setting& setting) {
  const Work& work = *launch.work;
  auto& [rows, columns] = launch.shape.map;
  columns.vector = static_cast<int>(lower::kMaxAlignment / bytes_of(work.accumulator));
  columns.lanes = covering(ceil_div(work.step.columns, columns.vector), tile::kWarpSize);
  rows.lanes = tile::kWarpSize / columns.lanes;
  launch.shape.right_panels = static_cast<int>(work.partials.size());
  launch.shape.tile_k = work.parts <= 8 ? 8 : 36 / launch.shape.right_panels;
  place_warps(launch, 4);
  launch.partials = add_tensor(launch.tables, work.partials, columns.vector);
  add_direct_ports(launch, setting.memory);
}

/// Its steps matter only to the model.
void fit_naive(Launch& launch, Config& /*config*/, const Setting& setting) {
  launch.shape = {.map = {{.warps = 8}, {.lanes = tile::kWarpSize}},
                  .right_panels = launch.work->step.product->panels(),
                  .tile_k = 64};
  launch.threads = launch.shape.warps() * tile::kWarpSize;
  launch.resident_blocks = 8;
  start_segments(launch, {}, setting.memory);
  add_loaders(launch, [&](const lower::Operand& operand, bool is_left) {
    tile::VectorLoader loader = vector_loader(launch, operand, is_left, 1);
    loader.threads = 1;
    return loader;
  });
  add_direct_ports(launch, setting.memory);
}

}  // namespace

constexpr MainLoop kPointwiseLoop{
    .name = "pointwise", .folder = "plain", .kernel = "PointwiseKernel", .fit = fit_pointwise};
constexpr MainLoop kSumOfPartsLoop{
    .name = "sum_of_parts", .folder = "plain", .kernel = "SumOfPartsKernel", .fit = fit_sum_of_parts};
constexpr MainLoop kNaiveLoop{.name = "naive", .folder = "plain", .kernel = "NaiveKernel", .fit = fit_naive};

}  // namespace fusemm::gpu
