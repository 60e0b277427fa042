#include "gpu/model/replay.hpp"

#include "core/dtype.hpp"
#include "gpu/model/accumulation.hpp"
#include "gpu/model/epilogue.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

void reopen_outputs(const lower::Step& step, GlobalMemory& memory) {
  for (const lower::Store& store : step.stores) {
    const auto& [buffer, dtype, map] = store.target;
    for (std::int64_t line = 0; line < step.batches * step.rows; ++line) {
      const std::int64_t start =
          map.offset + offset_of(map.batch, line / step.rows) + offset_of(map.row, line % step.rows);
      for (std::int64_t column = 0; column < step.columns; ++column) {
        memory.region(buffer).reopen((start + offset_of(map.column, column)) * bytes_of(dtype),
                                     bytes_of(dtype));
      }
    }
  }
}

void replay_launch(const Parameters& parameters, const gpu::Gpu& gpu) {
  const gpu::Launch& launch = parameters.launch;
  const tile::Shape& shape = launch.shape;
  check_resources(launch, gpu);
  check_schedule(launch);
  if (launch.work->overwrites) reopen_outputs(launch.work->step, parameters.memory);
  Accumulation accumulation(parameters);
  EpilogueReplay epilogue(parameters);
  std::vector<ThreadBlock> cluster;
  for (int rank = 0; rank < shape.cluster_size(); ++rank) {
    cluster.push_back({.shared = Region("shared memory", launch.shared_bytes),
                       .accumulators = std::vector<Matrix>(panels_of(shape))});
  }

  for (int first = 0; first < launch.blocks(); first += shape.cluster_size()) {
    std::vector<tile::Scheduler<tile::i64>> schedulers;
    for (int rank = 0; rank < shape.cluster_size(); ++rank)
      schedulers.emplace_back(shape, launch.grid, first + rank);
    for (int consumer = 0; schedulers[0].next(cluster[0].item); consumer = (consumer + 1) % shape.consumers) {
      for (int rank = 0; rank < shape.cluster_size(); ++rank) {
        ThreadBlock& block = cluster[rank];
        if (rank > 0) schedulers[rank].next(block.item);
        block.rows = count_inside(block.item.rows.first, shape.map.rows.extent(), block.item.rows.end);
        block.columns =
            count_inside(block.item.columns.first, shape.map.columns.extent(), block.item.columns.end);
        for (Matrix& panel : block.accumulators) panel.reset(block.rows, block.columns);
      }
      accumulation.run(cluster);
      for (int rank = 0; rank < shape.cluster_size(); ++rank) epilogue.run(cluster[rank], rank, consumer);
    }
  }
  parameters.memory.end_kernel();
  epilogue.fold();
  parameters.memory.end_kernel();
}

}  // namespace

void replay(const lower::Problem& problem, const gpu::GpuPlan& plan, const target::Arguments& arguments) {
  GlobalMemory memory(problem, plan.pipeline, arguments);
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    for (const gpu::Launch& launch : plan.steps[step].launches) {
      within(text("{} model, step {}, {} kernel", plan.gpu.name, step + 1, launch.loop->name), [&] {
        replay_launch({launch, memory}, plan.gpu);
      });
    }
  }
  within(text("{} model", plan.gpu.name), [&] { memory.end_call(); });
}

}  // namespace fusemm::model
