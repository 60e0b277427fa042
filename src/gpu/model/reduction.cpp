#include "gpu/model/reduction.hpp"

#include <bit>
#include <limits>

#include "core/dtype.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {

ReductionPort::ReductionPort(const Parameters& parameters, const Interpreter& program, std::size_t index)
    : parameters_(parameters),
      program_(program),
      index_(index),
      port_(parameters.launch.reductions[index]),
      plan_(parameters.launch.folds[index]),
      reducer_(program.reducer(index)),
      partials_(parameters.tensor(port_.ref, plan_.state_bytes)) {
  check_plan();
}

void ReductionPort::check_plan() const {
  const gpu::Launch& launch = parameters_.launch;
  const tile::Shape& shape = launch.shape;
  const lower::Reduction& reduction = launch.work->step.reductions[index_];
  const bool is_placed = reduction.op == ir::Op::argmax || reduction.op == ir::Op::argmin;
  const bool is_pair = is_placed || reduction.op == ir::Op::logsumexp || reduction.op == ir::Op::sumexp;
  const std::int64_t word =
      std::max(bytes_of(program_.type_of(reduction.value)), is_placed ? bytes_of(plan_.position) : 0);
  require(plan_.state_bytes == (is_pair ? 2 : 1) * word, "a partial result of {} does not take {} bytes",
          ir::info(reduction.op).name, plan_.state_bytes);
  require(!is_placed || plan_.position == DType::i64 || plan_.fold.count <= std::numeric_limits<int>::max(),
          "the positions of {} elements overflow 32 bits", plan_.fold.count);
  require(
      plan_.fold.width <= tile::kFoldThreads && std::has_single_bit(static_cast<unsigned>(plan_.fold.width)),
      "a block cannot fold {} outputs", plan_.fold.width);
  const bool is_masked = port_.kind == gpu::PortKind::column_reduction
                             ? shape.ragged_rows || launch.grid.rows % shape.map.rows.extent() == 0
                             : shape.ragged_columns || launch.grid.columns % shape.map.columns.extent() == 0;
  require(is_masked, "padding enters a reduction");
}

ReductionPort::State ReductionPort::fold_run(std::int64_t first, std::int64_t count,
                                             std::int64_t stride) const {
  if (count <= 1) return count == 0 ? State{} : program_.single(index_, first);
  const std::int64_t half = count / 2;
  return reducer_.combine(fold_run(first, half, stride),
                          fold_run(first + half * stride, count - half, stride));
}

tile::SweepSlot ReductionPort::sweep_slot(const Warp& warp) const {
  return {parameters_.launch.shape, parameters_.launch.grid.schedule, warp.block->item.columns.tile};
}

void ReductionPort::write(const Warp& warp, std::int64_t row, std::int64_t column, const State& state) {
  const std::int64_t offset = partials_.offset(warp.batch, row, column);
  if (sweep_slot(warp).goes_on) {
    const auto kept = states_.find(offset);
    require(kept != states_.end() && kept->second.warp == warp.name(),
            "a warp reads back a state that it has not written");
    kept->second.state = reducer_.combine(kept->second.state, state);
    return;
  }
  std::byte* const slot = partials_.write(offset);
  states_[offset] = {state, warp.name()};
  if (plan_.unfolded) store_element(slot, state.value, DType::f32, DType::f32);
}

void ReductionPort::write_partials(const Warp& warp) {
  const tile::FragmentMap& map = parameters_.launch.shape.map;
  const HostItem& item = warp.block->item;
  const int row_slot = item.rows.tile * map.rows.warps + warp.coord.row.warp;
  const int column_slot = sweep_slot(warp).index * map.columns.warps + warp.coord.column.warp;
  const std::int64_t height = warp.rows.size();
  const std::int64_t width = warp.columns.size();
  for (int other = 1; other < warp.across; ++other) {
    for (std::int64_t i = 0; i < (port_.kind == gpu::PortKind::row_reduction ? height : 1); ++i)
      write(warp, port_.kind == gpu::PortKind::row_reduction ? warp.rows[i] : row_slot, column_slot + other,
            {});
  }
  if (port_.kind == gpu::PortKind::row_reduction) {
    for (std::int64_t i = 0; i < height; ++i)
      write(warp, warp.rows[i], column_slot, fold_run(i * width, width, 1));
  } else if (port_.kind == gpu::PortKind::column_reduction) {
    for (std::int64_t j = 0; j < width; ++j)
      write(warp, row_slot, warp.columns[j], fold_run(j, height, width));
  } else {
    write(warp, row_slot, column_slot, fold_run(0, height * width, 1));
  }
}

ReductionPort::State ReductionPort::fold_output(std::int64_t output) const {
  const tile::FoldParams& fold = plan_.fold;
  std::vector<State> threads(tile::kFoldThreads / fold.width);
  for (std::int64_t slot = 0; slot < fold.slots; ++slot) {
    std::ignore = partials_.read(slot * fold.outputs + output);
    const auto found = states_.find(slot * fold.outputs + output);
    require(found != states_.end(), "a fold reads bytes that its reduction did not write");
    State& state = threads[slot % threads.size()];
    state = reducer_.combine(state, found->second.state);
  }
  for (std::size_t half = threads.size() / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) threads[i] = reducer_.combine(threads[i], threads[i + half]);
  }
  return threads.front();
}

void ReductionPort::fold() const {
  const gpu::Launch& launch = parameters_.launch;
  const tile::FoldParams& fold = plan_.fold;
  const DType dtype = launch.work->step.reductions[index_].target.dtype;
  const CheckedTensor target = parameters_.tensor(plan_.target, bytes_of(dtype));
  const int end_block =
      index_ + 1 < launch.folds.size() ? launch.folds[index_ + 1].fold.first_block : launch.fold_blocks;
  const std::int64_t outputs =
      std::min(fold.outputs, std::int64_t{end_block - fold.first_block} * fold.width);
  for (std::int64_t output = 0; output < outputs; ++output) {
    const State state = fold_output(output);
    require(state.count == fold.count, "a reduction takes in {} elements for each output, not {}",
            state.count, fold.count);
    const std::int64_t offset = plan_.target.offset<tile::i64>(launch.tables.digits.data(), 0, 0, output);
    store_element(target.write(offset), reducer_.finish(state), reducer_.result_type(), dtype);
  }
}

}  // namespace fusemm::model
