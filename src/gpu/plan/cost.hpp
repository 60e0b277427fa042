#pragma once

#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"

namespace fusemm::gpu {

/// How long the launch takes on `sms` SMs, with its folds, when its inputs are not in the cache.
double estimate_ns(const Launch& launch, const Gpu& gpu, int sms);

}  // namespace fusemm::gpu
