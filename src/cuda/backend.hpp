// The CUDA back end.
#pragma once

#include <memory>
#include <span>

#include "cuda/device.hpp"
#include "plan/kernel.hpp"
#include "plan/planner.hpp"

namespace fusemm::cuda {

/// Plans for that part of `device`, as plan::make_plan does. Nothing is compiled until it is needed.
std::unique_ptr<plan::Kernel> make_kernel(const lower::Problem& problem, const Options& options, int device,
                                          Partition partition, std::span<const Config> choices = {});

}  // namespace fusemm::cuda
