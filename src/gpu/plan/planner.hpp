// From a problem and a GPU to kernels: list the candidates, derive or reject each, and rank them by cost.
#pragma once

#include <span>
#include <vector>

#include "fusemm/options.hpp"
#include "fusemm/plan.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/plan.hpp"
#include "lower/lower.hpp"
#include "target/kernel.hpp"

namespace fusemm::gpu {

/// One Config for each step that has_own_choice(), in order.
using target::Choices;

lower::Capabilities capabilities_for(const Gpu& gpu, const Options& options);

/// Of all lowerings and candidates, the plan with the lowest estimate that keeps to `options`, and to
/// `choices` if there are any. Throws Unsupported with the reasons if there is none.
GpuPlan make_plan(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  std::span<const Config> choices = {});

/// Whether it has several kernels, which are so short that the host's time to launch them counts.
bool is_bound_by_launches(const GpuPlan& plan);

target::CallEstimate estimate_of(const GpuPlan& plan);

Choices choices_of(const GpuPlan& plan);

/// What autotuning should time at `level`, starting with the plan's own choices. Some may not fit.
std::vector<Choices> alternatives(const GpuPlan& plan, const Options& options, int level);

/// Fills in every field but `source`.
Plan describe(const GpuPlan& plan, const ir::Graph& graph);

}  // namespace fusemm::gpu
