#pragma once

#include "gpu/plan/loops.hpp"

namespace fusemm::gpu {

/// Fills in the launch's grid: which block takes which tiles and which part of K. Adds a fix-up's scratch.
/// The config's axes are the kernel's, and its swizzle may be open.
void add_schedule(Launch& launch, Config& config, const Setting& setting);

/// A piece of a tile must be long enough to be worth its partial sums.
inline constexpr int kFewestStepsInAPart = 4;

}  // namespace fusemm::gpu
