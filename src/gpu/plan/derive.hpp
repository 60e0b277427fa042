// From one candidate to its launches. Each function throws a Rejection if there can be none.
#pragma once

#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/planner.hpp"

namespace fusemm::gpu {

/// `config` has at least its main loop, tile, cluster, split_k, skew and the fields that say yes or no.
StepPlan derive_product(const Work& work, const Config& config, const Setting& setting);
StepPlan derive_naive(const Work& work, const Setting& setting);
StepPlan derive_pointwise(const Work& work, const Setting& setting);

/// What each cluster of `host`'s kernel runs first. `shared_bytes` of that kernel's memory are taken.
StepPlan derive_prologue(Work work, const Launch& host, int shared_bytes, const Setting& setting);

/// Whether the loop should load a copy of some operand on that side.
bool wants_pack(const Work& work, bool is_left, const MainLoop& loop, const Setting& setting);

/// The same choices, for the transposed product.
Config with_axes_swapped(Config config);

}  // namespace fusemm::gpu
