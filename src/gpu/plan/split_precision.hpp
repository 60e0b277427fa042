// precision=split: which f32 products are faster as three products of f16 parts on tensor cores.
#pragma once

#include <functional>

#include "fusemm/options.hpp"
#include "gpu/plan/gpu.hpp"
#include "lower/step.hpp"

namespace fusemm::gpu {

/// Serves as lower::Capabilities::splits. Null if nothing may be split.
std::function<bool(const lower::Step&)> splitting_rule(const Gpu& gpu, const Options& options);

}  // namespace fusemm::gpu
