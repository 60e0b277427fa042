// From one candidate to its launches. Each function throws a Rejection if there can be none.
#pragma once

#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/plan.hpp"

namespace fusemm::gpu {

/// `config` has at least its main loop, tile, cluster, split_k, skew and the fields that say yes or no.
StepPlan derive_product(const Work& work, const Config& config, const Setting& setting);
StepPlan derive_naive(const Work& work, const Setting& setting);
StepPlan derive_pointwise(const Work& work, const Setting& setting);

/// The step that each cluster of `host`'s kernel runs first. Its shared memory lies after the kernel's own
/// `shared_bytes`.
StepPlan derive_prologue(Work work, const Launch& host, int shared_bytes, const Setting& setting);

/// Whether any segment's operand on that side should be packed for this loop.
bool wants_pack(const Work& work, bool is_left, const MainLoop& loop, const Setting& setting);

/// The same choices, for the transposed product.
Config with_axes_swapped(Config config);

}  // namespace fusemm::gpu
