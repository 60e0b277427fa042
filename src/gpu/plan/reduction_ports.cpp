#include "gpu/plan/reduction_ports.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "core/integers.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"
#include "lower/interpret.hpp"

namespace fusemm::gpu {
namespace {

using ir::Op;

int state_bytes(const lower::Reduction& reduction, DType value, DType position) {
  const auto bytes = static_cast<int>(bytes_of(value));
  if (reduction.op == Op::logsumexp || reduction.op == Op::sumexp) return 2 * bytes;
  if (reduction.op != Op::argmax && reduction.op != Op::argmin && !reduction.top) return bytes;
  return 2 * std::max(bytes, static_cast<int>(bytes_of(position)));
}

/// The outputs of one fold block. They are few enough that each thread loads only a few partial results, but
/// fill a sector.
int fold_width(const tile::FoldParams& fold, bool is_batch_invariant) {
  constexpr int kLoadsPerThread = 4;
  constexpr std::uint64_t kOutputsInASector = kSectorBytes / sizeof(float);
  const std::uint64_t along = std::bit_ceil<std::uint64_t>(ceil_div(fold.slots, kLoadsPerThread));
  const std::uint64_t width = std::max(tile::kFoldThreads / along, kOutputsInASector);
  return static_cast<int>(is_batch_invariant ? width
                                             : std::min(width, std::bit_ceil<std::uint64_t>(fold.outputs)));
}

/// Lays the partial sums of each output side by side, for a FoldedLoad. Returns their index map.
lower::IndexMap leave_partial_sums(const lower::Reduction& reduction, FoldPlan& plan, Memory& memory) {
  PartialSums& sums = plan.unfolded.emplace(
      PartialSums{.slots = plan.fold.slots,
                  .factor = reduction.op == Op::mean ? 1 / static_cast<double>(plan.fold.count) : 1});
  sums.buffer = memory.allocate((reach_of(reduction.target).second + 1) * sums.pitch() * plan.state_bytes);
  lower::IndexMap map = sums.of(reduction.target).map;
  (reduction.over_columns ? map.column : map.row) = {{sums.slots, 1}};
  return map;
}

/// The partial results of one row: one for each warp across each tile, or across each sweep.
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

  // Partial results lie as [slots][outputs]. In both, columns vary fastest, then rows, then batches.
  lower::Digits outputs;
  // Adds one axis to the slots if it is reduced, or else to the outputs, and gives its digit.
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
  // `contiguous` is compiled in. These strides are 1 only at some sizes, which must not cost another compile.
  port.ref.batch.contiguous = port.ref.rows.contiguous = port.ref.columns.contiguous = false;
  port.ref.slot =
      plan.unfolded
          ? add_address(launch.tables, plan.unfolded->buffer, partials.offset * plan.state_bytes)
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

void add_reduction_ports(Launch& launch, const Setting& setting) {
  for (const lower::Reduction& reduction : launch.work->step.reductions) {
    if (reduction.top) {
      add_top_k(launch, reduction, setting);
    } else {
      add_reduction(launch, reduction, setting);
    }
  }
}

}  // namespace fusemm::gpu
