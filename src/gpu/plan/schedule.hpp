#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// Fills in the launch's grid: which block takes which tiles and which part of K. Adds a fix-up's scratch.
/// The config's axes are the kernel's, and its swizzle may be open.
void add_schedule(Launch& launch, Config& config, const Setting& setting);

/// The K steps of one tile.
std::int64_t steps_of(const Work& work, int tile_k);

/// A part of a tile must be long enough to be worth its partial sums.
inline constexpr int kFewestStepsInAPart = 4;

}  // namespace fusemm::gpu
