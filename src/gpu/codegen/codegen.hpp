// From a launch to CUDA text: its constants, its program's arithmetic, and one instantiation of a main loop.
// No text of the user's goes into it.
#pragma once

#include <string>

#include "gpu/plan/planner.hpp"

namespace fusemm::gpu {

/// The name that profilers show: the main loop, and then what its steps do, as in
/// fusemm_wgmma_paired_sigmoid_mul. No size is in it, since one binary serves them all.
std::string kernel_name(const JoinedLaunches& kernel);
inline constexpr const char* kFoldKernelName = "fusemm_fold";

std::string source_of(const JoinedLaunches& kernel);
/// Of every kernel, one after the other.
std::string source_of(const GpuPlan& plan);

/// The struct `Program`: the launch's ports, and the arithmetic between them for one element.
std::string program_of(const Launch& launch);

/// The device's class that folds reduction number `index`.
std::string reducer_of(const Launch& launch, std::size_t index);

}  // namespace fusemm::gpu
