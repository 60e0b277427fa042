// Under programmatic dependent launch, a kernel may load an operand while the kernel before it still runs.
#pragma once

#include "gpu/plan/plan.hpp"
#include "lower/problem.hpp"

namespace fusemm::gpu {

/// Sets Shape::early wherever that is safe: the kernel before is of the same call, and nothing in the call
/// writes the operand.
void mark_early_loads(const lower::Problem& problem, GpuPlan& plan);

}  // namespace fusemm::gpu
