#include "cpu/step_runner.hpp"

#include "cpu/epilogue.hpp"
#include "cpu/operand.hpp"
#include "cpu/threads.hpp"
#include "cpu/top_k.hpp"

namespace fusemm::cpu {

namespace {

void invert(const lower::Step& step, const Call& call) {
  const auto& [lookup, table, members] = step.inversion.value();
  const lower::IndexTensor& index = lookup.index;
  target::invert(
      step, [&](std::int64_t offset) { return call.index_at(index.buffer, index.dtype, offset); },
      call.address({table}), members ? call.address({*members}) : nullptr);
}

}  // namespace

StepRunner::StepRunner(const lower::Step& step, const Machine& machine, const Schedule& schedule)
    : step_(step),
      schedule_(schedule),
      program_(step, machine, schedule, scratch_),
      tiles_down_(ceil_div(step.rows, schedule.tile_rows)),
      tiles_across_(ceil_div(step.columns, schedule.tile_columns)) {
  if (step.product) product_ = make_product(step, machine, schedule, scratch_);
  for (const lower::Reduction& reduction : step.reductions) {
    if (reduction.top) {
      folds_.push_back(std::make_unique<TopKFold>(step, reduction, schedule, scratch_, shared_));
    } else {
      folds_.push_back(std::make_unique<SummaryFold>(step, reduction, *machine.simd.routines, schedule,
                                                     program_.strip.rows, scratch_, shared_));
    }
  }
  if (schedule.splits > 1) {
    partials_.emplace(*step.product, machine, schedule);
    partials_at_ = shared_.reserve(schedule.tasks() * schedule.splits * partials_->bytes());
  }
  // A gap, so that one core's prefetcher does not take the lines that the next is writing.
  scratch_.reserve(16 * kCacheLine);
}

auto StepRunner::starter(std::byte* scratch) const {
  return [this, scratch](int thread) {
    if (product_) product_->forget(scratch + thread * scratch_.bytes());
  };
}

void StepRunner::run(const Call& call, std::byte* scratch) const {
  if (step_.inversion) return cpu::invert(step_, call);
  for (const auto& fold : folds_) fold->clear(call);
  if (schedule_.splits > 1) {
    run_split(call, scratch);
  } else {
    for_each_task(schedule_.threads, schedule_.tasks(), starter(scratch),
                  [this, &call, scratch](std::int64_t task, int thread) {
                    run_task(call, task_at(task), scratch + thread * scratch_.bytes());
                  });
  }
  for (const auto& fold : folds_) fold->finish(call);
}

StepRunner::Task StepRunner::task_at(std::int64_t index) const {
  const std::array<std::int64_t, 3>& shares = schedule_.shares;
  // Neighbouring tasks have the same resident lines.
  const int inner = schedule_.swapped ? 2 : 1;
  const int outer = 3 - inner;
  std::array<std::int64_t, 3> share = {index / shares[inner] / shares[outer]};
  share[outer] = index / shares[inner] % shares[outer];
  share[inner] = index % shares[inner];
  return {share, share_of(step_.batches, shares[0], share[0]), share_of(tiles_down_, shares[1], share[1]),
          share_of(tiles_across_, shares[2], share[2])};
}

Block StepRunner::tile_at(const Task& task, std::int64_t index) const {
  // A reduction over both axes adds tiles in this order, so under SumOrder::fixed a swap must not change it.
  const bool down_first = !schedule_.swapped || (schedule_.order == SumOrder::fixed && !folds_.empty());
  const std::int64_t down = task.down.first + index / (down_first ? 1 : task.across.count) % task.down.count;
  const std::int64_t across =
      task.across.first + index / (down_first ? task.down.count : 1) % task.across.count;
  return {task.batches.first + index / task.down.count / task.across.count,
          Range{0, step_.rows}.part(down * schedule_.tile_rows, schedule_.tile_rows),
          Range{0, step_.columns}.part(across * schedule_.tile_columns, schedule_.tile_columns)};
}

void StepRunner::run_task(const Call& call, const Task& task, std::byte* scratch) const {
  StripEpilogue epilogue(step_, program_, folds_, call, task.share, scratch);
  for (std::int64_t index = 0; index < task.tiles(); ++index) {
    if (product_) {
      product_->run(call, tile_at(task, index), {0, longest_segment(*step_.product).k}, scratch, epilogue);
    } else {
      epilogue.take(tile_at(task, index), {});
    }
  }
}

/// In each round every task has one tile under way, so partial sums take a bounded amount of memory.
void StepRunner::run_split(const Call& call, std::byte* scratch) const {
  const std::int64_t splits = schedule_.splits;
  const std::int64_t rounds = task_at(0).tiles();
  for (std::int64_t round = 0; round < rounds; ++round) {
    for_each_task(
        schedule_.threads, schedule_.tasks() * splits, starter(scratch), [&](std::int64_t index, int thread) {
          const Task task = task_at(index / splits);
          if (round >= task.tiles()) return;
          const Block tile = tile_at(task, round);
          TileAccumulators sink(*partials_, tile, partial_sums(call, index / splits, index % splits));
          product_->run(call, tile, share_of(longest_segment(*step_.product).k, splits, index % splits),
                        scratch + thread * scratch_.bytes(), sink);
        });
    for_each_task(schedule_.threads, schedule_.tasks(), [&](std::int64_t index, int thread) {
      const Task task = task_at(index);
      if (round < task.tiles())
        finish_split_tile(call, index, tile_at(task, round), scratch + thread * scratch_.bytes());
    });
  }
}

std::byte* StepRunner::partial_sums(const Call& call, std::int64_t task, std::int64_t split) const {
  return call.shared + partials_at_ + (task * schedule_.splits + split) * partials_->bytes();
}

void StepRunner::finish_split_tile(const Call& call, std::int64_t task, const Block& tile,
                                   std::byte* scratch) const {
  TileAccumulators total(*partials_, tile, partial_sums(call, task, 0));
  total.start_adding();
  for (std::int64_t split = 1; split < schedule_.splits; ++split)
    total.take(tile, TileAccumulators(*partials_, tile, partial_sums(call, task, split)).view());
  StripEpilogue(step_, program_, folds_, call, task_at(task).share, scratch).take(tile, total.view());
}

}  // namespace fusemm::cpu
