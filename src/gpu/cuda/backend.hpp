// The CUDA back end.
#pragma once

#include <memory>
#include <span>

#include "gpu/cuda/device.hpp"
#include "gpu/plan/planner.hpp"
#include "target/rig.hpp"

namespace fusemm::cuda {

/// Plans for that part of `device`, as gpu::make_plan does. Nothing is compiled until it is needed.
std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem, const Options& options, int device,
                                            Partition partition, std::span<const Config> choices = {});

std::unique_ptr<target::Planner> make_planner(int device, Partition partition);
std::unique_ptr<target::Rig> make_rig(int device, void* stream);

}  // namespace fusemm::cuda
