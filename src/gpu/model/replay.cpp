#include "gpu/model/replay.hpp"

#include "core/dtype.hpp"
#include "gpu/model/epilogue.hpp"
#include "gpu/model/limits.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

std::string_view name_of(gpu::Loop loop) {
  constexpr std::string_view kNames[] = {"wgmma", "mma",       "simt",        "gemv",
                                         "naive", "pointwise", "sum of parts"};
  return kNames[static_cast<int>(loop)];
}

/// Null for a kernel with no product.
std::unique_ptr<MainLoop> make_loop(const Parameters& parameters) {
  switch (parameters.launch.loop) {
    case gpu::Loop::wgmma: return make_wgmma_loop(parameters);
    case gpu::Loop::mma: return make_mma_loop(parameters);
    case gpu::Loop::simt: return make_simt_loop(parameters);
    case gpu::Loop::gemv: return make_gemv_loop(parameters);
    case gpu::Loop::naive: return make_naive_loop(parameters);
    case gpu::Loop::sum_of_parts: return make_sum_of_parts_loop(parameters);
    case gpu::Loop::pointwise: break;
  }
  return nullptr;
}

void reopen_outputs(const lower::Step& step, Memory& memory) {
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
  const std::unique_ptr<MainLoop> loop = make_loop(parameters);
  Epilogue epilogue(parameters);
  std::vector<ThreadBlock> cluster;
  for (int rank = 0; rank < shape.cluster_size(); ++rank) {
    cluster.push_back(
        {Region("shared memory", launch.shared_bytes), {}, std::vector<Matrix>(panels_of(shape))});
  }

  for (int worker = 0; worker < launch.grid.schedule.workers; ++worker) {
    tile::Scheduler scheduler = shape.scheduler(launch.grid.schedule, worker);
    int team = 0;
    for (tile::WorkItem item; scheduler.next(item); team = (team + 1) % shape.teams) {
      for (int rank = 0; rank < shape.cluster_size(); ++rank) {
        ThreadBlock& block = cluster[rank];
        block.place = parameters.place_of(item, rank);
        for (Matrix& sums : block.sums) sums.reset(block.place.rows, block.place.columns);
      }
      if (loop) loop->run(item, cluster);
      for (int rank = 0; rank < shape.cluster_size(); ++rank) epilogue.run(item, cluster[rank], rank, team);
    }
  }
  parameters.memory.end_kernel();
  epilogue.fold();
  parameters.memory.end_kernel();
}

}  // namespace

void replay(const lower::Problem& problem, const gpu::GpuPlan& plan, const target::Arguments& arguments) {
  Memory memory(problem, plan.pipeline, arguments);
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    for (const gpu::Launch& launch : plan.steps[step].launches) {
      within(text("{} model, step {}, {} kernel", plan.gpu.name, step + 1, name_of(launch.loop)), [&] {
        replay_launch({launch, memory}, plan.gpu);
      });
    }
  }
  within(text("{} model", plan.gpu.name), [&] { memory.end_call(); });
}

}  // namespace fusemm::model
