#include "gpu/plan/ranking.hpp"

#include <string>
#include <utility>

#include "core/text.hpp"

namespace fusemm::gpu {
namespace {

/// A compile costs a second, so an uncommon candidate must gain enough to be worth one. A stream-K kernel
/// takes half as long again to compile.
double handicapped(double estimate_ns, const Candidate& candidate) {
  if (candidate.is_common) return estimate_ns;
  return estimate_ns * (candidate.config.stream_k == true ? 1.025 : 1.01) + 150;
}

/// Siblings share a kernel, and the first one's estimate covers them all.
double device_ns(std::span<const StepPlan> steps) {
  double total = 0;
  for (const StepPlan& step : steps)
    total += step.launches.front().joint == lower::Joint::sibling ? 0 : step.estimate_ns;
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

}  // namespace

int kernels_in(std::span<const StepPlan> steps) {
  int kernels = 0;
  for (const StepPlan& step : steps) {
    for (const Launch& launch : step.launches) kernels += launch.kernels();
  }
  return kernels;
}

double usual_ns(std::span<const StepPlan> steps) {
  double total = device_ns(steps);
  for (const StepPlan& step : steps)
    total -= is_fallback(step.launches.front().work->step) ? step.estimate_ns : 0;
  return total;
}

double call_ns(std::span<const StepPlan> steps) {
  return usual_ns(steps) + kHostLaunchNs * kernels_in(steps);
}

Ranking best_of(const std::vector<Candidate>& candidates, std::size_t count,
                const std::function<std::vector<StepPlan>(const Config&)>& derive) {
  Ranking best{.others = std::vector<std::vector<Verdict>>(count)};
  double best_score = 0;
  for (const Candidate& candidate : candidates) {
    try {
      std::vector<StepPlan> plans = derive(candidate.config);
      const double estimate = device_ns(plans);
      for (std::size_t step = 0; step < count; ++step)
        best.others[step].push_back({plans[step].config, estimate});
      const double score = handicapped(estimate, candidate);
      if (!best.steps.empty() && score >= best_score) continue;
      best.steps = std::move(plans);
      best_score = score;
    } catch (Rejection& rejection) {
      best.others.back().push_back({candidate.config, 0, std::move(rejection.reason)});
    }
  }
  if (best.steps.empty()) throw Rejection{"every candidate was rejected:" + reasons_of(best.others.back())};
  for (std::size_t step = 0; step < count; ++step) {
    std::vector<Verdict>& verdicts = best.others[step];
    std::erase_if(verdicts,
                  [&](const Verdict& verdict) { return verdict.config == best.steps[step].config; });
    std::ranges::stable_sort(verdicts, {}, [](const Verdict& verdict) {
      return std::pair(!verdict.rejection.empty(), verdict.estimate_ns);
    });
  }
  return best;
}

}  // namespace fusemm::gpu
