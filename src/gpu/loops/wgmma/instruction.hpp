#pragma once

#include <string>

#include "gpu/plan/launch.hpp"

namespace fusemm::gpu {

/// The function that wraps the one wgmma instruction that the segment uses.
std::string wgmma_wrapper(const Launch& launch, const SegmentPlan& segment);

}  // namespace fusemm::gpu
