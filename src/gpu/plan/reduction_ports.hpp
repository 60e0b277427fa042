// Each warp leaves partial results of a reduction in the workspace, and a second kernel, the fold, combines
// them.
#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// Adds a port, scratch and a FoldPlan for each of the step's reductions. The launch must have its schedule.
void add_reduction_ports(Launch& launch, const Setting& setting);

}  // namespace fusemm::gpu
