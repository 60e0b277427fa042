#include "gpu/plan/planner.hpp"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "fusemm/error.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/pipeline_planner.hpp"
#include "gpu/plan/ranking.hpp"
#include "gpu/plan/split_precision.hpp"

namespace fusemm::gpu {

lower::Capabilities capabilities_for(const Gpu& gpu, const Options& options) {
  constexpr std::int64_t kLongestRow = 1 << 18;
  static_assert(lower::kMostSegments <= tile::kMostSegments);
  lower::Capabilities capabilities{
      .row_span = kWidestTile,
      .decodes_loads = true,
      .long_row_span = kLongestRow,
      .moves_norms = true,
      .halves_rows = true,
      .shares_padded_operands = options.rounds_intermediates,
      .takes_computed_codes = gpu.has_wgmma(),
      .stores_row_values = true,
      .quantizes_operands = gpu.has_wgmma() && options.precision == Precision::fp8,
      .joins_steps = true,
      .is_batch_invariant = options.batch_invariant,
      .chunk_rows = options.chunk_rows,
      .rounds_intermediates = options.rounds_intermediates,
      .splits = splitting_rule(gpu, options)};
  if (options.strategy != Strategy::naive) capabilities.decodes = std::bind_front(decodes, gpu);
  return capabilities;
}

bool is_bound_by_launches(const GpuPlan& plan) {
  constexpr double kShortKernelNs = 20'000;
  const int kernels = kernels_in(plan.steps);
  return kernels > 1 && usual_ns(plan.steps) < kShortKernelNs * kernels;
}

target::CallEstimate estimate_of(const GpuPlan& plan) {
  const Gpu& gpu = plan.gpu;
  target::Rates rates{kHostLaunchNs + gpu.costs.plain_launch,
                      gpu.memory_bytes_per_ns * gpu.costs.memory_efficiency,
                      gpu.f32_rate * gpu.sms * gpu.cycles_per_ns};
  if (gpu.has_foreign_tensor_cores())
    rates.library_lead = [](DType dtype) { return dtype == DType::f64 ? 1.0 : 4.0; };
  return {call_ns(plan.steps), rates};
}

GpuPlan make_plan(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  std::span<const Config> choices) {
  // Less fusion means more kernels to compile and more memory, so it must gain clearly.
  constexpr double kLeastGain = 1.15;
  // A pin takes the first lowering that can run, which is the most fused. So does batch_invariant, since a
  // choice by estimates would depend on the number of rows.
  const bool is_pinned = !choices.empty() || options.batch_invariant || options.config != Config{} ||
                         options.strategy == Strategy::naive || options.strategy == Strategy::residue_first;
  std::optional<GpuPlan> best;
  std::vector<LoweringVerdict> verdicts;
  std::size_t chosen = 0;
  std::string reason;
  const std::vector<lower::Pipeline> pipelines = lower::lowerings(problem, capabilities_for(gpu, options));
  const bool has_fp8_lowering = std::ranges::any_of(
      pipelines, [](const lower::Pipeline& each) { return (each.omitted & lower::kFp8Operands) != 0; });
  for (const lower::Pipeline& pipeline : pipelines) {
    // A loop over chunks saves memory, so a lowering without it is only a last resort.
    if (best && (pipeline.omitted & (lower::kChunks | lower::kSlicedChains)) != 0) continue;
    LoweringVerdict& verdict = verdicts.emplace_back(LoweringVerdict{pipeline.steps.size()});
    try {
      GpuPlan plan = plan_pipeline(problem, options, gpu, pipeline, choices);
      verdict.estimate_ns = call_ns(plan.steps);
      // Lowerings that quantize to fp8 compete on equal terms, since the most fused one often quantizes in an
      // epilogue that no main loop hides.
      const bool quantizes = has_fp8_lowering && (pipeline.omitted & lower::kFp8Operands) == 0;
      const bool is_shorter = best && !has_fp8_lowering && pipeline.steps.size() < best->steps.size();
      const double gain = quantizes || is_shorter ? 1 : kLeastGain;
      if (best && verdict.estimate_ns * gain >= verdicts[chosen].estimate_ns) continue;
      best = std::move(plan);
      chosen = verdicts.size() - 1;
      if (is_pinned) break;
    } catch (Rejection& rejection) {
      reason = std::move(rejection.reason);
    }
  }
  if (!best) throw Unsupported(text("no kernel for {}: {}", gpu.name, reason));
  verdicts.erase(verdicts.begin() + static_cast<std::ptrdiff_t>(chosen));
  best->other_lowerings = std::move(verdicts);
  return std::move(*best);
}

}  // namespace fusemm::gpu
