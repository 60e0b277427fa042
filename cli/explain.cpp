#include "call.hpp"
#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/words.hpp"
#include "devices.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/planner.hpp"
#include "npu/planner.hpp"
#include "npu/rules.hpp"
#include "output.hpp"
#include "overwriting.hpp"
#include "picture.hpp"
#include "roofline.hpp"
#include "tune/records.hpp"

namespace fusemm::cli {
namespace {

/// Replays the kernel's own scheduler.
TileMap map_blocks(const gpu::Launch& launch, bool is_swapped) {
  const tile::Shape& shape = launch.shape;
  const auto oriented = [&](std::int64_t row, std::int64_t column) {
    return is_swapped ? std::pair(column, row) : std::pair(row, column);
  };
  const auto [height, width] = oriented(shape.map.rows.extent(), shape.map.columns.extent());
  const auto [rows, columns] = oriented(launch.grid.rows, launch.grid.columns);
  TileMap map{text("the block that takes each {}x{} tile, of {} blocks", height, width, launch.blocks()),
              ceil_div(rows, height), ceil_div(columns, width)};
  for (int block = 0; block < launch.blocks(); ++block) {
    tile::Scheduler<tile::i64> scheduler(shape, launch.grid, block);
    for (tile::WorkItem<tile::i64> item; scheduler.next(item) && item.batch == 0;) {
      const auto [row, column] = oriented(item.rows.tile, item.columns.tile);
      map.add({row, column, block, item.part, item.parts});
    }
  }
  return map;
}

TileMap map_cores(const Tiling& tiling) {
  const std::int64_t rows = npu::core_blocks(tiling, npu::kM);
  TileMap map{
      text("the core that takes each {}x{} block", tiling.core_shape[npu::kM], tiling.core_shape[npu::kN]),
      rows, npu::core_blocks(tiling, npu::kN)};
  for (int core = 0; core < tiling.used_cores; ++core) map.add({core % rows, core / rows, core});
  return map;
}

/// None on the CPU, whose threads take tiles as they become free.
std::vector<TileMap> map_tiles(const ProgramCall& call, const api::Variant& variant) {
  const lower::Problem problem = api::problem_of(call.traced().graph(), call.operands());
  std::vector<TileMap> maps;
  const auto add = [&](std::size_t step, TileMap map) {
    map.title = text("Step {}: {}", step + 1, map.title);
    maps.push_back(std::move(map));
  };
  if (const std::optional<npu::Chip> chip = npu::find_chip(call.options().platform)) {
    const npu::NpuPlan planned = npu::make_plan(problem, call.options(), *chip);
    for (std::size_t step = 0; step < planned.steps.size(); ++step) {
      if (planned.steps[step] && groups_of(planned.pipeline.steps[step]) == nullptr)
        add(step, map_cores(planned.steps[step]->choice.tiling));
    }
  } else if (const std::optional<gpu::Gpu> gpu = gpu_of(call.device(), call.options())) {
    const tune::Choices choices = variant.record() != nullptr ? variant.record()->choices : tune::Choices();
    const gpu::GpuPlan planned = gpu::make_plan(problem, call.options(), *gpu, choices);
    for (std::size_t step = 0; step < planned.steps.size(); ++step) {
      const bool is_swapped = planned.steps[step].config.swap_operands == true;
      for (const gpu::Launch& launch : planned.steps[step].launches) {
        // Groups are dealt out by their ends, which only a run knows.
        if (launch.loop->choice && launch.shape.groups == tile::GroupAxis::none)
          add(step, map_blocks(launch, is_swapped));
      }
    }
  }
  return maps;
}

std::string describe_source(const Plan& plan) {
  return plan.source.empty() ? "\nThere is no source: only GPUs run generated code.\n" : "\n" + plan.source;
}

/// The forward pass with what it saves, and the backward pass for a row-major gradient of each result.
std::string describe_passes(const ProgramCall& call, const ExplainRequest& request) {
  const api::Operands operands = call.operands();
  const std::vector<Argument> arguments(operands.arguments.begin(), operands.arguments.end());
  const std::vector<std::string_view> names(operands.argument_names.begin(), operands.argument_names.end());
  std::vector<int> positions;
  for (const std::string& name : request.differentiated)
    positions.push_back(static_cast<int>(find_name("argument", name, names)));
  const Gradient passes = api::differentiate(call.traced().graph(), arguments, positions, call.options());

  std::vector<Argument> taken;
  std::string saved;
  for (const int position : passes.kept_arguments) {
    taken.push_back(arguments[position]);
    saved += text("saves {}, as arg{}\n", names[position], position);
  }
  const std::vector<TensorType> outputs = passes.forward.result_types(arguments);
  for (const int index : passes.kept_results) {
    const TensorView output(nullptr, outputs[index].dtype, outputs[index].shape, call.device());
    taken.emplace_back(output);
    saved += text("saves result {} ({})\n", index, describe_type(output));
  }
  for (const TensorView& result : operands.results) {
    if (is_floating(result.dtype)) taken.emplace_back(result);
  }
  const auto describe_pass = [&](const Plan& plan) {
    return request.shows_source ? plan.report + describe_source(plan) : plan.report;
  };
  return text("\nThe forward pass\n{}{}\nThe backward pass\n{}",
              describe_pass(passes.forward.plan(arguments)), saved,
              describe_pass(passes.backward.plan(taken)));
}

}  // namespace

void explain(const ExplainRequest& request) {
  const TextOutput picture(request.svg, request.force, files_read_by(request.call), "a plan's picture",
                           is_drawn);
  const ProgramCall call(request.call, [](const std::string& /*name*/, std::string_view value) {
    return describe_tensor(value);
  });
  const std::shared_ptr<const api::Variant> variant = call.traced().variant(call.operands());
  const Plan plan = variant->describe();
  const std::string passes = request.differentiated.empty() ? "" : describe_passes(call, request);
  if (!request.svg.empty()) picture.write(draw(call.traced().graph(), map_tiles(call, *variant)));
  if (request.svg == "-") return;

  print(text("results: {}\n{}{}", join(call.operands().results, ", ", describe_type), plan.report,
             describe(roofline_of(call))));
  if (request.shows_source) print(describe_source(plan));
  print(passes);
}

}  // namespace fusemm::cli
