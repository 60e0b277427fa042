#pragma once

#include "gpu/plan/planner.hpp"
#include "target/kernel.hpp"

namespace fusemm::model {

/// Runs a plan on host tensors as its chip would. Throws LaunchError at the first fault.
void replay(const lower::Problem& problem, const gpu::GpuPlan& plan, const target::Arguments& arguments);

}  // namespace fusemm::model
