// What autotuning tries.
#include <algorithm>

#include "gpu/plan/candidates.hpp"
#include "gpu/plan/planner.hpp"

namespace fusemm::gpu {
namespace {

/// Changes to the choices that the planner derives by rule, where the cost model sees no difference.
std::vector<Config> variations(const Config& config) {
  std::vector<Config> varied;
  for (const int swizzle :
       {std::max(*config.swizzle / 4, 1), std::max(*config.swizzle / 2, 1), *config.swizzle * 2})
    varied.emplace_back(config).swizzle = swizzle;
  if (!main_loop(*config.mainloop).uses_tensor_cores) return varied;
  // The operands and the epilogue share the memory.
  for (const int stages : {std::max(*config.stages * 3 / 4, 2), *config.stages + 1}) {
    varied.emplace_back(config).stages = stages;
    varied.back().epilogue_stages.reset();
  }
  return varied;
}

std::vector<Config> step_alternatives(const StepPlan& step, const std::vector<Verdict>& others,
                                      const Work& work, const Config& pinned, int level) {
  constexpr std::size_t kRanked[] = {12, 32, 96};
  constexpr std::size_t kVaried[] = {1, 4, 12};
  constexpr double kHopeless[] = {1.5, 2, 4};
  std::vector<Config> listed{step.config};
  const auto add = [&](const Config& config) {
    const Config allowed = overridden(config, pinned);
    if (std::find(listed.begin(), listed.end(), allowed) == listed.end()) listed.push_back(allowed);
  };
  for (const Verdict& other : others) {
    if (!other.rejection.empty() || listed.size() == kRanked[level - 1]) break;
    if (other.estimate_ns < kHopeless[level - 1] * step.estimate_ns) add(other.config);
  }
  const std::size_t varied = std::min(listed.size(), kVaried[level - 1]);
  for (std::size_t rank = 0; rank < varied; ++rank) {
    for (const Config& config : variations(listed[rank])) add(config);
  }
  if (const auto catalog = main_loop(*step.config.mainloop).catalog) {
    for (const Config& config : catalog(work.dtype(), level)) add(config);
  }
  return listed;
}

}  // namespace

Choices choices_of(const GpuPlan& plan) {
  Choices choices;
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    if (has_own_choice(plan.pipeline.steps[step])) choices.push_back(plan.steps[step].config);
  }
  return choices;
}

std::vector<Choices> alternatives(const GpuPlan& plan, const Options& options, int level) {
  const Choices own = choices_of(plan);
  std::vector<Choices> listed{own};
  std::size_t product = 0;
  for (std::size_t index = 0; index < plan.steps.size(); ++index) {
    const StepPlan& step = plan.steps[index];
    if (!step.config.mainloop || !has_own_choice(plan.pipeline.steps[index])) continue;
    const auto main = std::find_if(step.launches.begin(), step.launches.end(),
                                   [](const Launch& launch) { return !launch.work->is_pack; });
    // The steps change together, so that a function of several products costs no more to tune than one.
    const std::vector<Config> configs =
        step_alternatives(step, plan.others[index], *main->work, options.config, level);
    listed.resize(std::max(listed.size(), configs.size()), own);
    for (std::size_t rank = 0; rank < configs.size(); ++rank) listed[rank][product] = configs[rank];
    ++product;
  }
  return listed;
}

}  // namespace fusemm::gpu
