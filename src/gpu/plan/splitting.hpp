// Which f32 products are worth splitting.
#pragma once

#include <functional>

#include "fusemm/options.hpp"
#include "gpu/plan/gpu.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

/// As lower::Limits::splits.
std::function<bool(const lower::Step&)> splitting_rule(const Gpu& gpu, const Options& options);

}  // namespace fusemm::gpu
