// What can be checked of a launch before it runs.
#pragma once

#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"

namespace fusemm::model {

/// Fails if the GPU lacks the instructions, threads, registers or shared memory.
void check_resources(const gpu::Launch& launch, const gpu::Gpu& gpu);

/// Fails unless the workers' items cover each tile's K exactly once, and number its parts in order.
void check_schedule(const gpu::Launch& launch);

}  // namespace fusemm::model
