#include "gpu/plan/planner.hpp"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "core/integers.hpp"
#include "fusemm/error.hpp"
#include "gpu/plan/candidates.hpp"
#include "gpu/plan/derive.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/work.hpp"

namespace fusemm::gpu {
namespace {

/// A compile costs a second, so an uncommon candidate must gain enough to be worth one. With stream-K it
/// takes half as long again.
double handicapped(double estimate_ns, const Candidate& candidate) {
  if (candidate.is_common) return estimate_ns;
  return estimate_ns * (candidate.config.stream_k == true ? 1.025 : 1.01) + 150;
}

/// With the host's time for each launch, which decides between kernels that are short.
double call_ns(const GpuPlan& plan) {
  constexpr double kHostLaunchNs = 3000;
  double total = 0;
  for (const StepPlan& step : plan.steps) {
    total += step.estimate_ns;
    for (const Launch& launch : step.launches) total += kHostLaunchNs * launch.kernels();
  }
  return total;
}

/// Each different reason once.
std::string reasons_of(const std::vector<Verdict>& verdicts) {
  constexpr std::size_t kMostReasons = 6;
  std::vector<std::string> reasons;
  std::string listed;
  for (const Verdict& verdict : verdicts) {
    if (std::find(reasons.begin(), reasons.end(), verdict.rejection) != reasons.end()) continue;
    if (reasons.size() == kMostReasons) break;
    reasons.push_back(verdict.rejection);
    listed += text("\n  {}: {}", to_string(verdict.config), verdict.rejection);
  }
  return listed;
}

Config pinned_by(const Options& options, const Work& work) {
  Config pinned = options.config;
  if (options.strategy != Strategy::residue_first) return pinned;
  const DType dtype = work.dtype();
  require(dtype == DType::f16 || dtype == DType::bf16, "residue_first takes f16 or bf16 operands, not {}",
          to_string(dtype));
  require(pinned.mainloop.value_or(Mainloop::mma) == Mainloop::mma, "residue_first runs on the mma loop");
  pinned.mainloop = Mainloop::mma;
  return pinned;
}

class PipelinePlanner {
 public:
  PipelinePlanner(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  lower::Pipeline pipeline)
      : problem_(problem), options_(options), plan_{gpu, std::move(pipeline)} {}

  GpuPlan plan(std::span<const Config> choices) && {
    lower::Pipeline& pipeline = plan_.pipeline;
    const auto products = std::count_if(pipeline.steps.begin(), pipeline.steps.end(),
                                        [](const lower::Step& step) { return step.product.has_value(); });
    require(choices.empty() || std::ssize(choices) == products, "{} configs were given for {} products",
            choices.size(), products);
    // One step's scratch is free again when the next starts.
    const std::int64_t scratch_start = pipeline.workspace_bytes;
    for (const lower::Step& step : pipeline.steps) {
      const Config* chosen = step.product && !choices.empty() ? choices.data() : nullptr;
      if (chosen != nullptr) choices = choices.subspan(1);
      plan_.others.emplace_back();
      plan_.steps.push_back(plan_step(work_of(step), chosen));
      std::int64_t offset = scratch_start;
      for (const std::int64_t bytes : plan_.steps.back().scratch_bytes) {
        pipeline.temporary_offsets.push_back(offset);
        offset += round_up(bytes, lower::kWorkspaceAlignment);
      }
      pipeline.workspace_bytes = std::max(pipeline.workspace_bytes, offset);
    }
    return std::move(plan_);
  }

 private:
  /// Calls `use` with a setting whose scratch is empty.
  template <class Use>
  auto afresh(Use use) const {
    Memory memory(problem_, static_cast<int>(plan_.pipeline.temporary_offsets.size()));
    return use(Setting{plan_.gpu, memory, options_.precision, options_.max_sms});
  }

  StepPlan plan_step(const Work& work, const Config* chosen) {
    if (!work.step.product)
      return afresh([&](const Setting& setting) { return derive_pointwise(work, setting); });
    if (options_.strategy == Strategy::naive) {
      require(options_.config == Config{}, "the naive strategy has no choices to pin");
      return afresh([&](const Setting& setting) { return derive_naive(work, setting); });
    }
    const Config pinned = overridden(chosen != nullptr ? *chosen : Config{}, pinned_by(options_, work));
    return best_of(work,
                   afresh([&](const Setting& setting) { return list_candidates(work, pinned, setting); }));
  }

  StepPlan best_of(const Work& work, const std::vector<Candidate>& candidates) {
    std::vector<Verdict>& verdicts = plan_.others.back();
    std::optional<StepPlan> best;
    double best_score = 0;
    for (const Candidate& candidate : candidates) {
      try {
        StepPlan plan =
            afresh([&](const Setting& setting) { return derive_product(work, candidate.config, setting); });
        verdicts.push_back({plan.config, plan.estimate_ns});
        const double score = handicapped(plan.estimate_ns, candidate);
        if (best && score >= best_score) continue;
        best = std::move(plan);
        best_score = score;
      } catch (Rejection& rejection) {
        verdicts.push_back({candidate.config, 0, std::move(rejection.reason)});
      }
    }
    if (!best) throw Rejection{"every candidate was rejected:" + reasons_of(verdicts)};
    std::erase_if(verdicts, [&](const Verdict& verdict) { return verdict.config == best->config; });
    std::stable_sort(verdicts.begin(), verdicts.end(), [](const Verdict& a, const Verdict& b) {
      return std::pair(!a.rejection.empty(), a.estimate_ns) < std::pair(!b.rejection.empty(), b.estimate_ns);
    });
    return std::move(*best);
  }

  const lower::Problem& problem_;
  const Options& options_;
  GpuPlan plan_;
};

}  // namespace

lower::Limits limits_for(const Gpu& gpu, const Options& options) {
  constexpr std::int64_t kWidestTile = 256;
  static_assert(lower::kMostSegments <= tile::kMostSegments);
  lower::Limits limits{.row_span = kWidestTile};
  if (options.strategy != Strategy::naive) limits.decodes = std::bind_front(decodes, gpu);
  return limits;
}

GpuPlan make_plan(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  std::span<const Config> choices) {
  // Less fusion means more kernels to compile and more memory, so it must gain clearly.
  constexpr double kLeastGain = 1.15;
  // Whoever pins a kernel means the most fused one that it can be.
  const bool is_pinned = !choices.empty() || options.config != Config{} ||
                         options.strategy == Strategy::naive || options.strategy == Strategy::residue_first;
  std::optional<GpuPlan> best;
  std::vector<LoweringVerdict> verdicts;
  std::size_t chosen = 0;
  std::string reason;
  for (lower::Pipeline& pipeline : lower::lowerings(problem, limits_for(gpu, options))) {
    LoweringVerdict& verdict = verdicts.emplace_back(LoweringVerdict{pipeline.steps.size()});
    try {
      GpuPlan plan = PipelinePlanner(problem, options, gpu, std::move(pipeline)).plan(choices);
      verdict.estimate_ns = call_ns(plan);
      if (best && verdict.estimate_ns * kLeastGain >= verdicts[chosen].estimate_ns) continue;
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
