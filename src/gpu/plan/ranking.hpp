// Compares plans by their estimated times.
#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <span>
#include <vector>

#include "gpu/plan/candidates.hpp"
#include "gpu/plan/plan.hpp"

namespace fusemm::gpu {

inline constexpr double kHostLaunchNs = 3000;

int kernels_in(std::span<const StepPlan> steps);
/// The GPU's time without the fallbacks, which seldom run.
double usual_ns(std::span<const StepPlan> steps);
/// The same with the host's time for each launch, which decides between kernels that are short.
double call_ns(std::span<const StepPlan> steps);

/// Plans for steps that follow one another, and the candidates that each has beaten.
struct Ranking {
  std::vector<StepPlan> steps;
  std::vector<std::vector<Verdict>> others;

  void append(Ranking later) {
    std::ranges::move(later.steps, std::back_inserter(steps));
    std::ranges::move(later.others, std::back_inserter(others));
  }
};

/// The best candidate for `count` steps that share a kernel. derive(config) gives their plans, or throws a
/// Rejection. If it rejects all, so does this function, with the reasons.
Ranking best_of(const std::vector<Candidate>& candidates, std::size_t count,
                const std::function<std::vector<StepPlan>(const Config&)>& derive);

}  // namespace fusemm::gpu
