#include "cpu/fold.hpp"

#include <memory>
#include <new>

#include "core/dtype.hpp"
#include "cpu/sum_order.hpp"
#include "cpu/threads.hpp"

namespace fusemm::cpu {
namespace {

/// Running sums in the operand's type take about this many rows, which bounds their rounding error.
constexpr std::int64_t kRunningRows = 1024;
constexpr std::int64_t kStatesPerTask = 2048;
/// Longer than a span, so that lines start in different cache sets.
constexpr std::int64_t kTransposedPitch = kSpan + simd::kChunk;

}  // namespace

Summariser::Summariser(const simd::Routines& routines, ir::Op op, DType type, std::int64_t capacity,
                       MemoryPlan& scratch)
    : folders_(routines.folders(op, type)),
      // States are wide, so that many small sums add up without loss.
      reducer_(op, is_floating(type) ? DType::f64 : type),
      type_(type),
      bytes_(bytes_of(type)),
      has_exponentials_(op == ir::Op::logsumexp || op == ir::Op::sumexp),
      has_positions_(is_arg_reduction(op)),
      values_at_(scratch.reserve(round_up(capacity, simd::kChunk) * bytes_)),
      extras_at_(scratch.reserve(round_up(capacity, simd::kChunk) * bytes_of(DType::i64))) {}

simd::Summaries Summariser::summaries(std::byte* scratch, std::int64_t first) const {
  return {.values = scratch + values_at_ + first * bytes_,
          .exponentials = scratch + extras_at_ + first * bytes_,
          .positions = reinterpret_cast<std::int64_t*>(scratch + extras_at_) + first};
}

Summariser::State Summariser::state(std::byte* scratch, std::int64_t index, std::int64_t count) const {
  const simd::Summaries summary = summaries(scratch, index);
  return {.count = count,
          .value = load_element(summary.values, type_),
          .position = has_positions_ ? *summary.positions : 0,
          .exponentials = has_exponentials_ ? load_element(summary.exponentials, type_).real : 0};
}

SummaryFold::SummaryFold(const lower::Step& step, const lower::Reduction& reduction,
                         const simd::Routines& routines, const Schedule& schedule, std::int64_t strip_rows,
                         MemoryPlan& scratch, MemoryPlan& shared)
    : reduction_(&reduction),
      summariser_(routines, reduction.op, lower::type_of(step.program[reduction.value]),
                  reduction.over_columns ? strip_rows : schedule.tile_columns, scratch),
      threads_(schedule.threads),
      batch_numbers_(reduction.target.map.batch),
      batch_outputs_((reduction.over_rows ? 1 : step.rows) * (reduction.over_columns ? 1 : step.columns)),
      outputs_(batch_outputs_),
      progress_at_(scratch.reserve(sizeof(FoldProgress))) {
  const lower::IndexMap& map = reduction.target.map;
  for (const lower::Digits* axis : {&map.batch, &map.row, &map.column}) {
    for (const lower::Digit& digit : *axis) {
      if (digit.stride != 0) output_digits_.push_back(digit);
    }
  }
  bool over_batches = false;
  for (auto digit = batch_numbers_.rbegin(); digit != batch_numbers_.rend(); ++digit) {
    over_batches |= digit->stride == 0;
    if (digit->stride == 0) continue;
    digit->stride = outputs_ / batch_outputs_;
    outputs_ *= digit->extent;
  }
  const std::array<bool, 3> folded = {over_batches, reduction.over_rows, reduction.over_columns};
  for (int axis = 2; axis >= 0; --axis) {
    if (!folded[axis]) continue;
    slot_strides_[axis] = slots_;
    slots_ *= schedule.shares[axis];
  }
  states_at_ = shared.reserve(slots_ * outputs_ * std::int64_t{sizeof(State)});

  const DType type = lower::type_of(step.program[reduction.value]);
  const bool order_matters = is_floating(type) && !is_arg_reduction(reduction.op);
  if (schedule.order == SumOrder::fixed && order_matters && !reduction.over_columns) {
    transposed_ = {Mover(routines, type, type), schedule.tile_columns, step.rows,
                   scratch.reserve(schedule.tile_columns * kTransposedPitch * bytes_of(type))};
  }
}

template <class Visit>
void SummaryFold::for_each_output_range(const Visit& visit) const {
  const std::int64_t each = round_up(ceil_div(kStatesPerTask, slots_), simd::kChunk);
  for_each_task(threads_, ceil_div(outputs_, each), [&](std::int64_t task, int /*thread*/) {
    visit(Range{0, outputs_}.part(task * each, each));
  });
}

void SummaryFold::clear(const Call& call) const {
  auto* const states = reinterpret_cast<State*>(call.shared + states_at_);
  for_each_output_range([&](Range outputs) {
    for (std::int64_t slot = 0; slot < slots_; ++slot) {
      std::uninitialized_fill_n(states + slot * outputs_ + outputs.first, outputs.count, State{});
    }
  });
}

void SummaryFold::finish(const Call& call) const {
  const auto* const states = reinterpret_cast<const State*>(call.shared + states_at_);
  const lower::Reducer& reducer = summariser_.reducer();
  const lower::Access& target = reduction_->target;
  const std::int64_t bytes = bytes_of(target.dtype);
  std::byte* const base = call.address(target) + target.map.offset * bytes;
  for_each_output_range([&](Range outputs) {
    for (std::int64_t output = outputs.first; output < outputs.end(); ++output) {
      State state = states[output];
      for (std::int64_t slot = 1; slot < slots_; ++slot) {
        state = reducer.combine(state, states[slot * outputs_ + output]);
      }
      store_element(base + offset_at(output_digits_, output) * bytes, reducer.finish(state),
                    reducer.result_type(), target.dtype);
    }
  });
}

SummaryFold::FoldProgress& SummaryFold::progress(std::byte* scratch) const {
  return *std::launder(reinterpret_cast<FoldProgress*>(scratch + progress_at_));
}

SummaryFold::State* SummaryFold::states_of(const FoldProgress& progress, std::int64_t batch) const {
  return progress.states + offset_at(batch_numbers_, batch) * batch_outputs_;
}

void SummaryFold::begin(const Call& call, const std::array<std::int64_t, 3>& share,
                        std::byte* scratch) const {
  std::int64_t slot = 0;
  for (int axis = 0; axis < 3; ++axis) slot += share[axis] * slot_strides_[axis];
  new (scratch + progress_at_)
      FoldProgress{reinterpret_cast<State*>(call.shared + states_at_) + slot * outputs_};
}

void SummaryFold::enter(const Block& block, std::byte* scratch) const {
  if (reduction_->over_columns || transposed_) return;
  Block& open = progress(scratch).open;
  if (open.batch != block.batch || open.columns != block.columns || open.rows.end() != block.rows.first ||
      open.rows.count >= kRunningRows) {
    end(scratch);
    open = block;
  } else {
    open.rows.count += block.rows.count;
  }
}

void SummaryFold::add(const Block& strip, const simd::Strip& values, const simd::Strip& positions,
                      std::byte* scratch) const {
  if (transposed_) return add_transposed(*transposed_, strip, values, scratch);
  const FoldProgress& task = progress(scratch);
  if (!reduction_->over_columns) {
    const simd::Summaries running =
        summariser_.summaries(scratch, strip.columns.first - task.open.columns.first);
    summariser_.folders().across(values, positions, strip.extent(), running,
                                 strip.rows.first != task.open.rows.first);
    return;
  }
  summariser_.folders().along(values, positions, strip.extent(), summariser_.summaries(scratch));
  State* const states = states_of(task, strip.batch);
  for (std::int64_t row = 0; row < strip.rows.count; ++row) {
    State& state = states[reduction_->over_rows ? 0 : strip.rows.first + row];
    state = summariser_.reducer().combine(state, summariser_.state(scratch, row, strip.columns.count));
  }
}

void SummaryFold::add_transposed(const TransposedTile& transposed, const Block& strip,
                                 const simd::Strip& values, std::byte* scratch) const {
  const std::int64_t bytes = transposed.mover.to_bytes();
  const Target lines = Target{scratch + transposed.at, 1, kTransposedPitch}.from(
      0, strip.columns.first % transposed.lines, bytes);
  const std::int64_t gathered = strip.rows.first % kSpan;
  transposed.mover.move({static_cast<const std::byte*>(values.data), values.pitch, values.step},
                        lines.from(gathered, 0, bytes), strip.extent());
  const std::int64_t length = gathered + strip.rows.count;
  if (length < kSpan && strip.rows.end() < transposed.end) return;

  summariser_.folders().along({lines.data, kTransposedPitch, 1}, {}, {strip.columns.count, length},
                              summariser_.summaries(scratch));
  State* const states = states_of(progress(scratch), strip.batch) + strip.columns.first;
  for (std::int64_t column = 0; column < strip.columns.count; ++column)
    states[column] =
        summariser_.reducer().combine(states[column], summariser_.state(scratch, column, length));
}

void SummaryFold::end(std::byte* scratch) const {
  const FoldProgress& task = progress(scratch);
  State* const states = states_of(task, task.open.batch) + task.open.columns.first;
  for (std::int64_t column = 0; column < task.open.columns.count; ++column) {
    states[column] = summariser_.reducer().combine(states[column],
                                                   summariser_.state(scratch, column, task.open.rows.count));
  }
}

}  // namespace fusemm::cpu
