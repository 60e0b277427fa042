// A plan in words.
#include <algorithm>

#include "core/text.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/planner.hpp"

namespace fusemm::gpu {
namespace {

/// The fields that tell one candidate from another.
std::string brief(const Config& config) {
  Config shown{.mainloop = config.mainloop, .tile = config.tile};
  if (config.cluster != std::array{1, 1}) shown.cluster = config.cluster;
  if (config.split_k != 1) shown.split_k = config.split_k;
  if (config.skew != 1) shown.skew = config.skew;
  for (const auto flag : {&Config::stream_k, &Config::pingpong, &Config::swap_operands, &Config::pack_a,
                          &Config::pack_b, &Config::split_in_cluster}) {
    if (config.*flag == true) shown.*flag = true;
  }
  return to_string(shown);
}

std::string describe_launch(const Launch& launch) {
  if (launch.work->prologue_warps > 0)
    return "  in the next step's kernel: each cluster of blocks does all of it first\n";
  std::string lines = launch.joint == lower::Joint::sibling
                          ? text("  in the same kernel: {} more blocks\n", launch.blocks())
                          : text("  kernel: {}, {} blocks of {} threads, {} bytes of shared memory\n",
                                 launch.work->is_pack ? "pack" : launch.loop->name, launch.blocks(),
                                 launch.threads, launch.shared_bytes);
  if (launch.needs_idle_gpu) lines += "  starts once the kernel before it has ended\n";
  if (launch.shape.paces)
    lines += text("  its blocks meet {} times, to keep in step\n", launch.grid.meetings);
  if (launch.fold_blocks > 0) lines += text("  kernel: finish reductions, {} blocks\n", launch.fold_blocks);
  if (launch.work->leaves_sums) lines += "  leaves partial sums, which later epilogues add\n";
  return lines;
}

std::string describe_others(const std::vector<Verdict>& others) {
  constexpr std::ptrdiff_t kShown = 5;
  const auto rejected = std::find_if(others.begin(), others.end(),
                                     [](const Verdict& other) { return !other.rejection.empty(); });
  const std::ptrdiff_t viable = rejected - others.begin();
  std::string lines;
  for (auto other = others.begin(); other != others.begin() + std::min(viable, kShown); ++other) {
    lines += text("  passed over: {}, about {:.1f} us\n", brief(other->config), other->estimate_ns / 1000);
  }
  if (viable > kShown) lines += text("  passed over: {} more that are slower still\n", viable - kShown);

  for (auto first = rejected; first != others.end(); ++first) {
    const auto is_alike = [&](const Verdict& other) { return other.rejection == first->rejection; };
    if (std::any_of(rejected, first, is_alike)) continue;
    lines += text("  rejected: {}\n", first->rejection);
    for (auto other = first; other != others.end(); ++other) {
      if (is_alike(*other)) lines += text("    {}\n", brief(other->config));
    }
  }
  return lines;
}

}  // namespace

Plan describe(const GpuPlan& plan, const ir::Graph& graph) {
  Plan described{.workspace_bytes = static_cast<std::size_t>(plan.pipeline.workspace_bytes)};
  described.report =
      text("{}: compute capability {}.{}, {} SMs\nworkspace {} bytes\n", plan.gpu.name,
           plan.gpu.capability / 10, plan.gpu.capability % 10, plan.gpu.sms, described.workspace_bytes);
  double largest = 0;
  for (std::size_t index = 0; index < plan.steps.size(); ++index) {
    const lower::Step& step = plan.pipeline.steps[index];
    const StepPlan& chosen = plan.steps[index];
    for (const Launch& launch : chosen.launches) described.launches += launch.kernels();
    described.report += lower::describe(plan.pipeline, index, graph);
    if (step.original) continue;
    if (step.product && step.product->is_split)
      described.report += "  a split product: it adds up the f16 parts of f32 operands\n";
    if (is_fallback(step))
      described.report += "  in place of the step before, if splitting would be inexact\n";
    if (chosen.config.mainloop) {
      described.report +=
          text("  chosen: {}, about {:.1f} us\n", to_string(chosen.config), chosen.estimate_ns / 1000);
      const double size = static_cast<double>(step.batches * step.rows) * static_cast<double>(step.columns) *
                          static_cast<double>(step.product->k());
      if (size > largest) described.config = chosen.config;
      largest = std::max(largest, size);
    }
    for (const Launch& launch : chosen.launches) described.report += describe_launch(launch);
    described.report += describe_others(plan.others[index]);
  }
  for (const LoweringVerdict& other : plan.other_lowerings) {
    described.report += text("passed over: {} step{}{}\n", other.steps, other.steps == 1 ? "" : "s",
                             other.estimate_ns > 0 ? text(", about {:.1f} us", other.estimate_ns / 1000)
                                                   : ", which no kernel takes");
  }
  return described;
}

}  // namespace fusemm::gpu
