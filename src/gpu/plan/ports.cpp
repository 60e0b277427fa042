#include "gpu/plan/ports.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "core/integers.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"
#include "lower/interpret.hpp"

namespace fusemm::gpu {
namespace {

using ir::Op;

tile::TensorRef add_side_tensor(Launch& launch, const lower::Access& access, int vector) {
  if (launch.work->ragged() == RaggedAxis::columns) vector = 1;
  return add_tensor(launch.tables, only(access), std::min(vector, launch.shape.map.columns.vector));
}

Port decoded_load(Launch& launch, const lower::Access& load, const Memory& memory) {
  const QuantizedForm& form = memory.form_of(load.buffer);
  require(std::in_range<int>(form.padded_k()) && std::in_range<int>(form.rows() * form.padded_k() / kCodeRun),
          "a load decodes rows of under 2^31 codes, and under 2^38 in all");
  Tables& tables = launch.tables;
  Port port{.kind = PortKind::decoded_load, .ref = add_digits(tables, load.map)};
  const int vector = column_vector(load, memory);
  const bool is_own =
      launch.shape.map.columns.vector % vector == 0 && launch.work->ragged() != RaggedAxis::columns;
  port.ref.vector = is_own ? vector : 1;
  port.ref.slot = add_address(tables, load.buffer);
  for (const std::int64_t byte : {form.scales_at(), form.zero_points_at(), form.tensor_scale_at()})
    add_address(tables, load.buffer, byte);
  add_word(tables, {Word::Kind::number, load.map.offset});
  port.coded = {code_of(form.type), table_type(form.table_dtype()), form.has_zero_points,
                static_cast<int>(tables.digits.size())};
  tables.digits.push_back({tile::Divisor::of(form.padded_k() / kCodeRun)});
  tables.digits.push_back({tile::Divisor::of(form.group()), form.padded_rows()});
  return port;
}

int state_bytes(const lower::Reduction& reduction, DType value, DType position) {
  const auto bytes = static_cast<int>(bytes_of(value));
  if (reduction.op == Op::logsumexp || reduction.op == Op::sumexp) return 2 * bytes;
  if (reduction.op != Op::argmax && reduction.op != Op::argmin && !reduction.top) return bytes;
  return 2 * std::max(bytes, static_cast<int>(bytes_of(position)));
}

/// Enough threads along the slots that each has a few loads, and enough outputs to fill a sector.
int fold_width(const tile::FoldParams& fold, bool is_batch_invariant) {
  constexpr int kLoadsPerThread = 4;
  constexpr std::uint64_t kOutputsInASector = kSectorBytes / sizeof(float);
  const std::uint64_t along = std::bit_ceil<std::uint64_t>(ceil_div(fold.slots, kLoadsPerThread));
  const std::uint64_t width = std::max(tile::kFoldThreads / along, kOutputsInASector);
  return static_cast<int>(is_batch_invariant ? width
                                             : std::min(width, std::bit_ceil<std::uint64_t>(fold.outputs)));
}

/// Lays the slots of each output side by side, for a FoldedLoad. Gives the map of the slots.
lower::IndexMap leave_partial_sums(const lower::Reduction& reduction, FoldPlan& plan, Memory& memory) {
  PartialSums& sums = plan.left.emplace(
      PartialSums{.slots = plan.fold.slots,
                  .factor = reduction.op == Op::mean ? 1 / static_cast<double>(plan.fold.count) : 1});
  sums.buffer = memory.allocate((reach_of(reduction.target).second + 1) * sums.pitch() * plan.state_bytes);
  lower::IndexMap map = sums.of(reduction.target).map;
  (reduction.over_columns ? map.column : map.row) = {{sums.slots, 1}};
  return map;
}

std::int64_t slots_in_a_row(const Launch& launch) {
  const tile::Shape& shape = launch.shape;
  std::int64_t tiles = ceil_div(launch.work->step.columns, shape.map.columns.extent());
  if (shape.sweeps)
    tiles = std::min<std::int64_t>(tiles, tile::SweepSlot::period(shape, launch.grid.schedule));
  return tiles * shape.map.columns.warps;
}

void add_fold_blocks(Launch& launch, tile::FoldParams& fold) {
  fold.first_block = launch.fold_blocks;
  const std::int64_t blocks = launch.fold_blocks + ceil_div(fold.outputs, fold.width);
  require(blocks <= std::numeric_limits<int>::max(), "its reductions have too many results");
  launch.fold_blocks = static_cast<int>(blocks);
}

void add_reduction(Launch& launch, const lower::Reduction& reduction, const Setting& setting) {
  const lower::Step& step = launch.work->step;
  const tile::FragmentMap& fragments = launch.shape.map;
  const lower::IndexMap& target = reduction.target.map;
  FoldPlan plan;
  tile::FoldParams& fold = plan.fold;
  fold.outputs = distinct(target.batch) * distinct(target.row) * distinct(target.column);

  // Partial results lie as [slots][outputs]. Both are numbered from the columns up.
  lower::Digits outputs;
  const auto place = [&](std::int64_t slots, std::int64_t extent, const lower::Digits& kept, bool is_folded) {
    if (is_folded) {
      fold.count *= extent;
      return lower::Digit{slots, std::exchange(fold.slots, fold.slots * slots) * fold.outputs};
    }
    const lower::Digit digit{extent, distinct(outputs)};
    outputs = lower::joined(kept, outputs);
    return digit;
  };
  const std::int64_t slots_in_a_column = ceil_div(step.rows, fragments.rows.extent()) * fragments.rows.warps;
  lower::IndexMap partials{.batch = target.batch};
  partials.column = {place(slots_in_a_row(launch), step.columns, target.column, reduction.over_columns)};
  partials.row = {place(slots_in_a_column, step.rows, target.row, reduction.over_rows)};
  for (auto digit = partials.batch.rbegin(); digit != partials.batch.rend(); ++digit) {
    *digit = place(digit->extent, digit->extent, {*digit}, digit->stride == 0);
  }

  plan.position = fold.count > std::numeric_limits<int>::max() ? DType::i64 : DType::i32;
  plan.state_bytes = state_bytes(reduction, lower::type_of(step.program[reduction.value]), plan.position);
  lower::Access finished = reduction.target;
  finished.map = {.offset = target.offset, .column = outputs.empty() ? lower::Digits{{1, 1}} : outputs};
  if (launch.work->leaves_sums) {
    partials = leave_partial_sums(reduction, plan, setting.memory);
  } else {
    plan.target = add_tensor(launch.tables, only(finished), 1);
    fold.width = fold_width(fold, setting.is_batch_invariant);
    add_fold_blocks(launch, fold);
  }
  launch.folds.push_back(plan);

  Port port{!reduction.over_rows      ? PortKind::row_reduction
            : !reduction.over_columns ? PortKind::column_reduction
                                      : PortKind::tile_reduction,
            add_digits(launch.tables, partials)};
  // A stride that is 1 only at some sizes must not cost a kernel of its own.
  port.ref.batch.contiguous = port.ref.rows.contiguous = port.ref.columns.contiguous = false;
  port.ref.slot =
      plan.left
          ? add_address(launch.tables, plan.left->buffer, partials.offset * plan.state_bytes)
          : add_address(launch.tables, setting.memory.allocate(fold.slots * fold.outputs * plan.state_bytes));
  launch.reductions.push_back(port);
}

/// Lists lie as [batches][rows][slots][count].
void add_top_k(Launch& launch, const lower::Reduction& reduction, const Setting& setting) {
  const lower::Step& step = launch.work->step;
  const tile::Shape& shape = launch.shape;
  const lower::TopK& top = reduction.top.value();
  const DType value = lower::type_of(step.program[reduction.value]);

  FoldPlan plan{.fold = {.outputs = step.batches * step.rows,
                         .slots = slots_in_a_row(launch),
                         .count = step.columns,
                         .width = tile::kFoldThreads / tile::kWarpSize},
                .position = step.columns >= std::numeric_limits<int>::max() ? DType::i64 : DType::i32};
  plan.state_bytes = state_bytes(reduction, value, plan.position);
  const lower::IndexMap& map = reduction.target.map;
  const lower::Digits outputs = lower::joined(map.batch, map.row);
  const lower::IndexMap firsts{.offset = map.offset,
                               .column = outputs.empty() ? lower::Digits{{1, 1}} : outputs};
  const lower::Access targets[] = {{reduction.target.buffer, DType::i64, firsts},
                                   {top.values, value, firsts}};
  plan.target = add_tensor(launch.tables, targets, 1);
  add_fold_blocks(launch, plan.fold);
  launch.folds.push_back(plan);

  const std::int64_t pitch = plan.fold.slots * top.count;
  Port port{PortKind::top_k, add_digits(launch.tables, {.batch = {{step.batches, step.rows * pitch}},
                                                        .row = {{step.rows, pitch}},
                                                        .column = {{plan.fold.slots, top.count}}})};
  port.ref.batch.contiguous = port.ref.rows.contiguous = port.ref.columns.contiguous = false;
  port.ref.slot =
      add_address(launch.tables, setting.memory.allocate(plan.fold.outputs * pitch * plan.state_bytes));
  launch.reductions.push_back(port);

  constexpr int kRegistersOfAThread = 192;
  const std::int64_t held =
      shape.map.rows.per_thread() * ceil_div(top.count, shape.map.columns.lanes) * plan.state_bytes / 4;
  launch.is_short_of_registers |= held + shape.accumulators() > kRegistersOfAThread;
}

}  // namespace

int store_vector(const Work& work, const lower::Access& target, const Memory& memory) {
  return column_vector(target, memory, work.is_pack ? Tail::partial : Tail::whole);
}

Port direct_load(Launch& launch, const lower::Access& load, const Memory& memory) {
  if (load.is_decoded) return decoded_load(launch, load, memory);
  if (const PartialSums* sums = memory.partial_sums_of(load.buffer)) {
    const Port port{PortKind::folded_load, add_tensor(launch.tables, only(sums->of(load)), 1)};
    add_word(launch.tables, {Word::Kind::number, sums->slots});
    add_word(launch.tables, {.kind = Word::Kind::scalar, .scale = {sums->factor}});
    return port;
  }
  PortKind kind = lower::is_broadcast(load.map.column) ? PortKind::row_load : PortKind::direct_load;
  if (load.lookup)
    kind = load.lookup->kind == lower::Lookup::Kind::list ? PortKind::summed_load : PortKind::gathered_load;
  return {kind, add_side_tensor(launch, load, column_vector(load, memory)), 0,
          add_lookup(launch.tables, load.lookup)};
}

Port direct_store(Launch& launch, const lower::Access& target, const Memory& memory) {
  if (!target.lookup && lower::is_broadcast(target.map.column))
    return {PortKind::row_store, add_tensor(launch.tables, only(target), 1)};
  const int vector = store_vector(*launch.work, target, memory);
  Port port{target.lookup ? PortKind::scattered_store : PortKind::direct_store,
            add_side_tensor(launch, target, vector), 0, add_lookup(launch.tables, target.lookup)};
  if (port.ref.vector == 2 &&
      launch.shape.map.columns.can_trade(vector, static_cast<int>(bytes_of(target.dtype))))
    port.ref.vector = vector;
  return port;
}

void add_direct_ports(Launch& launch, const Memory& memory) {
  const lower::Step& step = launch.work->step;
  for (const lower::Access& load : step.loads) launch.loads.push_back(direct_load(launch, load, memory));
  for (const lower::Store& store : step.stores) {
    launch.stores.push_back(direct_store(launch, store.target, memory));
  }
}

bool has_direct_loads(const Launch& launch) {
  return std::any_of(launch.loads.begin(), launch.loads.end(), [](const Port& port) {
    return port.kind == PortKind::direct_load || port.kind == PortKind::gathered_load;
  });
}

void add_common_ports(Launch& launch) {
  const lower::Step& step = launch.work->step;
  tile::Shape& shape = launch.shape;
  for (const lower::IndexMap& map : step.indices) {
    Port port{PortKind::indices, add_digits(launch.tables, map)};
    port.ref.slot = add_word(launch.tables, {Word::Kind::number, map.offset});
    launch.indices.push_back(port);
  }
  launch.first_scalar_slot = static_cast<int>(launch.tables.words.size());
  for (const lower::Instruction& instruction : step.program) {
    if (instruction.op != Op::scalar) continue;
    add_word(
        launch.tables,
        {.kind = Word::Kind::scalar, .dtype = lower::type_of(instruction), .scale = {1, instruction.slot}});
  }

  for (const Port& port : launch.loads) {
    constexpr int kMostFoldedColumns = 16;
    const bool fits = port.ref.columns.count == 0 ||
                      (shape.unrolled && shape.map.columns.per_thread() <= kMostFoldedColumns);
    require(port.kind != PortKind::folded_load || fits, "a thread has no room for the sums of its columns");
  }

  bool folds_columns = lower::reduces_in_program(step);
  const bool takes_long_rows = launch.loop == &kPointwiseLoop;
  require(!folds_columns || ((shape.map.columns.warps == 1 || takes_long_rows) &&
                             shape.map.columns.extent() >= step.columns),
          "no warp spans the {} columns that the program reduces", step.columns);
  // After each of them the program starts afresh, so its cost grows as their square.
  constexpr int kLongestChain = 8;
  require(!folds_columns || std::ranges::max(lower::passes_of(step)) <= kLongestChain,
          "over {} of its reductions follow one another", kLongestChain);
  if (step.condition) launch.condition_slot = add_address(launch.tables, *step.condition);
  for (const lower::Reduction& reduction : step.reductions) {
    folds_columns |= reduction.over_columns;
    shape.ragged_rows |= !reduction.over_columns && step.rows % shape.map.rows.extent() != 0;
  }
  shape.ragged_columns = folds_columns && step.columns % shape.map.columns.extent() != 0;
}

void add_reduction_ports(Launch& launch, const Setting& setting) {
  for (const lower::Reduction& reduction : launch.work->step.reductions)
    reduction.top ? add_top_k(launch, reduction, setting) : add_reduction(launch, reduction, setting);
}

}  // namespace fusemm::gpu
