#include "gpu/model/replay.hpp"

#include <functional>
#include "core/dtype.hpp"
#include "gpu/model/accumulation.hpp"
#include "gpu/model/epilogue.hpp"
#include "gpu/tile/group_scheduler.hpp"
#include "target/indices.hpp"
#include "target/model/elements.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

struct CheckedEnds {
  CheckedLookup lookup;

  std::int64_t operator()(int group, std::int64_t least) const {
    const std::int64_t end = lookup.value(lookup.entry(group, 0, 0));
    require(end >= least && end <= lookup.extent(), "group {} ends at {}, outside {} to {}", group, end,
            least, lookup.extent());
    return end;
  }

  /// The model takes the groups one by one.
  void skip(tile::GroupCursor<tile::i64>& /*at*/, tile::i64 /*tile_length*/, int /*tiles_across*/) const {}
};

/// Gives the next of one block's items.
using NextItem = std::function<bool(HostItem&)>;

NextItem scheduler_of(const Parameters& parameters, int block) {
  const gpu::Launch& launch = parameters.launch;
  const auto items = [](auto scheduler) -> NextItem {
    return [scheduler](HostItem& item) mutable { return scheduler.next(item); };
  };
  if (launch.shape.groups == tile::GroupAxis::none)
    return items(tile::Scheduler<tile::i64>(launch.shape, launch.grid, block));
  const CheckedEnds ends{CheckedLookup(parameters, launch.lookup)};
  if (launch.shape.groups == tile::GroupAxis::k)
    return items(tile::RangeScheduler<tile::i64, CheckedEnds>(launch.shape, launch.grid, block, ends));
  return items(tile::GroupScheduler<tile::i64, CheckedEnds>(launch.shape, launch.grid, block, ends));
}

void replay_launch(const Parameters& parameters, const gpu::Gpu& gpu, bool ends_kernel) {
  const gpu::Launch& launch = parameters.launch;
  const tile::Shape& shape = launch.shape;
  check_resources(launch, gpu);
  if (launch.work->step.inversion) return parameters.memory.invert(launch.work->step);
  check_schedule(launch);
  reopen_outputs(launch.work->step, parameters.memory, launch.work->overwrites);
  Accumulation accumulation(parameters);
  EpilogueReplay epilogue(parameters);
  std::vector<ThreadBlock> cluster;
  for (int rank = 0; rank < shape.cluster_size(); ++rank) {
    cluster.push_back({.shared = Region("shared memory", launch.shared_bytes),
                       .accumulators = std::vector<Matrix>(panels_of(shape))});
  }

  for (int first = 0; first < launch.blocks(); first += shape.cluster_size()) {
    std::vector<NextItem> schedulers;
    for (int rank = 0; rank < shape.cluster_size(); ++rank)
      schedulers.push_back(scheduler_of(parameters, first + rank));
    for (int consumer = 0; schedulers[0](cluster[0].item); consumer = (consumer + 1) % shape.consumers) {
      for (int rank = 0; rank < shape.cluster_size(); ++rank) {
        ThreadBlock& block = cluster[rank];
        if (rank > 0) schedulers[rank](block.item);
        block.rows = count_inside(block.item.rows.first, shape.map.rows.extent(), block.item.rows.end);
        block.columns =
            count_inside(block.item.columns.first, shape.map.columns.extent(), block.item.columns.end);
        for (Matrix& panel : block.accumulators) panel.reset(block.rows, block.columns);
      }
      accumulation.run(cluster);
      for (int rank = 0; rank < shape.cluster_size(); ++rank)
        epilogue.run(cluster[rank], first / shape.cluster_size(), rank, consumer);
    }
  }
  // A sibling that follows runs at the same time, so the race checks take in both.
  if (ends_kernel) parameters.memory.end_kernel();
  if (launch.fold_blocks == 0) return;
  epilogue.fold();
  parameters.memory.end_kernel();
}

}  // namespace

void replay(const lower::Problem& problem, const gpu::GpuPlan& plan, const target::Arguments& arguments) {
  GlobalMemory memory(problem, plan.pipeline, arguments);
  target::IndexGuard(plan.pipeline, problem.graph).run(memory.arguments(), [&](std::size_t step) {
    for (const gpu::Launch& launch : plan.steps[step].launches) {
      within(text("{} model, step {}, {} kernel", plan.gpu.name, step + 1, launch.loop->name), [&] {
        const bool has_sibling = step + 1 < plan.steps.size() &&
                                 plan.steps[step + 1].launches.front().joint == lower::Joint::sibling;
        replay_launch({launch, memory}, plan.gpu, !has_sibling);
      });
    }
  });
  within(text("{} model", plan.gpu.name), [&] { memory.end_call(); });
}

}  // namespace fusemm::model
