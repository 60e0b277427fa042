#include "npu/model/replay.hpp"

#include <algorithm>
#include <map>

#include "core/dtype.hpp"
#include "lower/ranking.hpp"
#include "npu/model/cube.hpp"
#include "npu/rules.hpp"
#include "target/indices.hpp"
#include "target/model/elements.hpp"
#include "target/model/fault.hpp"
#include "target/model/interpreter.hpp"

namespace fusemm::model {
namespace {

/// The blocks in which a step with no product is run.
constexpr std::array<std::int64_t, 2> kPointwiseBlock = {16, 256};

/// Calls visit() on each part of `whole`. Those at the edges are clipped.
template <class Visit>
void for_each_part(const OutputBlock& whole, std::array<std::int64_t, 2> sides, TilingOrder order,
                   Visit visit) {
  const int inner = order == TilingOrder::m_first ? npu::kM : npu::kN;
  const int outer = 1 - inner;
  OutputBlock part = whole;
  for (std::int64_t i = whole.ranges[outer].begin; i < whole.ranges[outer].end; i += sides[outer]) {
    part.ranges[outer] = {i, std::min(i + sides[outer], whole.ranges[outer].end)};
    for (std::int64_t j = whole.ranges[inner].begin; j < whole.ranges[inner].end; j += sides[inner]) {
      part.ranges[inner] = {j, std::min(j + sides[inner], whole.ranges[inner].end)};
      visit(part);
    }
  }
}

/// Calls visit(position in the block, offset) for each element.
template <class Visit>
void for_each_offset(const lower::IndexMap& map, const OutputBlock& block, Visit visit) {
  std::vector<std::int64_t> columns;
  for (std::int64_t column = block.ranges[1].begin; column < block.ranges[1].end; ++column) {
    columns.push_back(offset_of(map.column, column));
  }
  std::int64_t at = 0;
  for (std::int64_t row = block.ranges[0].begin; row < block.ranges[0].end; ++row) {
    const std::int64_t start = map.offset + offset_of(map.batch, block.batch) + offset_of(map.row, row);
    for (const std::int64_t column : columns) visit(at++, start + column);
  }
}

/// Calls visit(position in the block, coordinates) for each element.
template <class Visit>
void for_each_element(const OutputBlock& block, Visit visit) {
  for (std::int64_t at = 0; at < block.extent(0) * block.extent(1); ++at)
    visit(at, Coordinates{block.batch, block.ranges[0].begin + at / block.extent(1),
                          block.ranges[1].begin + at % block.extent(1)});
}

std::vector<Element> scalars_of(const lower::Step& step, const GlobalMemory& memory) {
  std::vector<Element> scalars;
  for (const lower::Instruction& instruction : step.program) {
    if (instruction.op != ir::Op::scalar) continue;
    scalars.push_back(convert({.real = memory.scalar(instruction.slot)}, DType::f64, instruction.dtype));
  }
  return scalars;
}

/// The work of the vector cores: all that follows the product.
class VectorCores {
 public:
  VectorCores(const lower::Step& step, GlobalMemory& memory)
      : step_(step),
        memory_(memory),
        program_(step, step.product ? 1 : 0, scalars_of(step, memory)),
        folds_(step.reductions.size()),
        best_(step.reductions.size()) {}

  void run(const OutputBlock& block, const Matrix& accumulators, DType accumulator) {
    program_.resize(block.extent(0), block.extent(1));
    Element* product = program_.planes().products[0].data();
    for (std::int64_t row = 0; row < block.extent(0); ++row) {
      for (std::int64_t column = 0; column < block.extent(1); ++column) {
        *product++ = element_of_sum(accumulators.row(row)[column], accumulator);
      }
    }
    run(block);
  }

  void run(const OutputBlock& block) {
    program_.resize(block.extent(0), block.extent(1));
    load(block);
    program_.run();
    for (std::size_t i = 0; i < step_.stores.size(); ++i) {
      const lower::Store& store = step_.stores[i];
      const Plane& values = program_.planes().stores[i];
      for_each_element(block, [&](std::int64_t at, Coordinates element) {
        if (const auto offset = offset_at(memory_, store.target, element))
          write(store.target, *offset, values[at], program_.type_of(store.value));
      });
    }
    for (std::size_t i = 0; i < folds_.size(); ++i)
      step_.reductions[i].top ? select(i, block) : fold(i, block);
  }

  void finish_reductions() {
    for (std::size_t i = 0; i < folds_.size(); ++i) {
      if (step_.reductions[i].top) write_best(i);
      const lower::Reducer reducer = program_.reducer(i);
      const std::int64_t elements = step_.batches * step_.rows * step_.columns;
      for (const auto& [offset, state] : folds_[i]) {
        require(state.count * std::ssize(folds_[i]) == elements,
                "a reduction does not take each element exactly once");
        write(step_.reductions[i].target, offset, reducer.finish(state), reducer.result_type());
      }
    }
  }

 private:
  void load(const OutputBlock& block) {
    Planes& planes = program_.planes();
    for (std::size_t i = 0; i < step_.loads.size(); ++i) {
      for_each_element(block, [&](std::int64_t at, Coordinates element) {
        planes.loads[i][at] = load_at(memory_, step_.loads[i], element);
      });
    }
    for (std::size_t i = 0; i < step_.indices.size(); ++i) {
      for_each_offset(step_.indices[i], block, [&](std::int64_t at, std::int64_t offset) {
        planes.indices[i][at] = {.integer = offset};
      });
    }
  }

  /// A block is folded on its own first, which keeps long sums accurate.
  void fold(std::size_t reduction, const OutputBlock& block) {
    const lower::Reducer reducer = program_.reducer(reduction);
    std::map<std::int64_t, lower::Reducer::State> partials;
    for_each_offset(step_.reductions[reduction].target.map, block, [&](std::int64_t at, std::int64_t offset) {
      lower::Reducer::State& partial = partials[offset];
      partial = reducer.combine(partial, program_.single(reduction, at));
    });
    for (const auto& [offset, partial] : partials) {
      lower::Reducer::State& total = folds_[reduction][offset];
      total = reducer.combine(total, partial);
    }
  }

  void select(std::size_t reduction, const OutputBlock& block) {
    const lower::Reduction& selection = step_.reductions[reduction];
    for_each_offset(selection.target.map, block, [&](std::int64_t at, std::int64_t offset) {
      std::vector<lower::RankedElement>& list = best_[reduction][offset];
      list.resize(selection.top->count);
      lower::insert_ranked(
          list, {program_.planes().reduced[reduction][at], block.ranges[1].begin + at % block.extent(1)},
          selection.top->largest);
    });
  }

  void write_best(std::size_t reduction) {
    const lower::Reduction& selection = step_.reductions[reduction];
    const DType type = program_.type_of(selection.value);
    for (const auto& [first, list] : best_[reduction]) {
      for (std::int64_t offset = first; const lower::RankedElement& entry : list) {
        write({selection.top.value().values, type}, offset, entry.value, type);
        write(selection.target, offset++, {.integer = entry.position}, DType::i64);
      }
    }
  }

  void write(const lower::Access& target, std::int64_t offset, Element value, DType type) {
    const std::int64_t size = bytes_of(target.dtype);
    store_element(memory_.region(target.buffer).write(offset * size, size, size), value, type, target.dtype);
  }

  const lower::Step& step_;
  GlobalMemory& memory_;
  Interpreter program_;
  std::vector<std::map<std::int64_t, lower::Reducer::State>> folds_;  ///< By reduction, then by offset.
  std::vector<std::map<std::int64_t, std::vector<lower::RankedElement>>> best_;  ///< The same.
};

/// What a core takes of the rows and columns that a tiling is laid over. It is empty for a surplus core.
OutputBlock block_of_core(std::int64_t core, const Tiling& tiling, const OutputBlock& whole) {
  const std::int64_t m_blocks = npu::core_blocks(tiling, npu::kM);
  const std::array<std::int64_t, 2> position = {core % m_blocks, core / m_blocks};
  OutputBlock block = whole;
  for (const int axis : npu::kOperandAxes) {
    IndexRange& range = block.ranges[axis];
    range.begin += position[axis] * tiling.core_shape[axis];
    range.end = std::min(range.end, range.begin + tiling.core_shape[axis]);
  }
  return block;
}

OutputBlock whole_batch(const lower::Step& step, std::int64_t batch) {
  return {batch, {{{0, step.rows}, {0, step.columns}}}};
}

void replay_product(const lower::Step& step, const npu::Chip& chip, const npu::CubePlan& plan,
                    GlobalMemory& memory, VectorCores& vector_cores) {
  const Tiling& tiling = plan.choice.tiling;
  require(tiling.used_cores <= chip.cores, "the tiling uses {} cores of {}", tiling.used_cores, chip.cores);
  Cube cube(chip, plan, *step.product, memory);
  const auto run_cores = [&](const OutputBlock& whole, IndexRange k_range) {
    for (std::int64_t core = 0; core < tiling.used_cores; ++core) {
      const OutputBlock block = block_of_core(core, tiling, whole);
      cube.begin(block, k_range);
      for_each_part(
          block, {tiling.base_shape[npu::kM], tiling.base_shape[npu::kN]}, tiling.order,
          [&](const OutputBlock& base) { vector_cores.run(base, cube.multiply(base), cube.accumulator()); });
    }
  };
  const auto run_batch = [&](const OutputBlock& batch, IndexRange k_range) {
    for_each_part(batch, {tiling.shape[npu::kM], tiling.shape[npu::kN]}, tiling.order,
                  [&](const OutputBlock& whole) { run_cores(whole, k_range); });
  };
  const IndexRange all_k{0, step.product->k()};
  const lower::Groups* const groups = groups_of(step);
  if (groups == nullptr) {
    for (std::int64_t batch = 0; batch < step.batches; ++batch) run_batch(whole_batch(step, batch), all_k);
    return;
  }
  const auto& [buffer, dtype, map] = groups->ends;
  const bool splits_k = groups->axis == lower::Groups::Axis::k;
  IndexRange run;
  for (std::int64_t group = 0; group < groups->count; ++group) {
    run = {run.end, memory.index_at(buffer, dtype, map.offset + offset_of(map.batch, group))};
    run_batch(splits_k ? whole_batch(step, group) : OutputBlock{group, {run, {0, step.columns}}},
              splits_k ? run : all_k);
  }
  if (!splits_k) run_batch({0, {{{run.end, step.rows}, {0, step.columns}}}}, {});
}

void replay_pointwise(const lower::Step& step, VectorCores& vector_cores) {
  for (std::int64_t batch = 0; batch < step.batches; ++batch) {
    for_each_part(whole_batch(step, batch), kPointwiseBlock, TilingOrder::n_first,
                  [&](const OutputBlock& block) { vector_cores.run(block); });
  }
}

}  // namespace

void replay(const lower::Problem& problem, const npu::NpuPlan& plan, const target::Arguments& arguments) {
  GlobalMemory memory(problem, plan.pipeline, arguments);
  target::IndexGuard(plan.pipeline, problem.graph).run(memory.arguments(), [&](std::size_t i) {
    within(text("{} model, step {}", plan.chip.name, i + 1), [&] {
      const lower::Step& step = plan.pipeline.steps[i];
      if (step.inversion) return memory.invert(step);
      reopen_outputs(step, memory);
      VectorCores vector_cores(step, memory);
      if (plan.steps[i]) {
        replay_product(step, plan.chip, *plan.steps[i], memory, vector_cores);
      } else {
        replay_pointwise(step, vector_cores);
      }
      vector_cores.finish_reductions();
      memory.end_kernel();
    });
  });
  within(text("{} model", plan.chip.name), [&] { memory.end_call(); });
}

}  // namespace fusemm::model
