// Plans one lowering: picks each step's candidate, joins steps into one kernel, and lays out their scratch.
#pragma once

#include <span>

#include "fusemm/options.hpp"
#include "gpu/plan/plan.hpp"
#include "lower/problem.hpp"

namespace fusemm::gpu {

/// `choices` is empty, or has a config for each step with a choice of its own. Throws a Rejection if a step
/// has no kernel.
GpuPlan plan_pipeline(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                      const lower::Pipeline& pipeline, std::span<const Config> choices);

}  // namespace fusemm::gpu
