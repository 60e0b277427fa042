#pragma once

#include <string>

#include "gpu/plan/launch.hpp"

namespace fusemm::gpu {

/// The member of `Spec` that wraps the one wgmma instruction that the launch uses.
std::string wgmma_wrapper(const gpu::Launch& launch);

}  // namespace fusemm::gpu
