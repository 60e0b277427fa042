// Which back end takes a call.
#pragma once

#include <memory>

#include "fusemm/options.hpp"
#include "gpu/cuda/device.hpp"
#include "lower/problem.hpp"
#include "target/kernel.hpp"

namespace fusemm::api {

/// The options with their defaults filled in. Throws InvalidArgument for a value that is never right.
Options resolve(Options options);

std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem, const Options& options,
                                            Device device, cuda::Partition partition);

/// Throws InvalidArgument for host tensors with a `platform` and no model, which can only be planned for.
void check_runnable(const Options& options, Device device);

}  // namespace fusemm::api
