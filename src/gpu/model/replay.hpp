#pragma once

#include "gpu/plan/planner.hpp"
#include "target/kernel.hpp"

namespace fusemm::model {

/// Runs a plan on host tensors as its chip would. Throws LaunchError at the first fault.
void replay(const lower::Problem& problem, const gpu::GpuPlan& plan, const target::Arguments& arguments);

/// Fails if the GPU lacks the instructions, threads, registers or shared memory.
void check_resources(const gpu::Launch& launch, const gpu::Gpu& gpu);

/// Fails unless the workers' items cover each tile's K exactly once, and number its parts in order.
void check_schedule(const gpu::Launch& launch);

}  // namespace fusemm::model
