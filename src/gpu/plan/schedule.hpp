#pragma once

#include <limits>
#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// Leaves room to add a worker's stride to any count.
inline constexpr std::int64_t kLargestCount = 1 << 30;
/// Past this, rows, columns, K and places are counted in 64 bits.
inline constexpr std::int64_t kLargestNarrowIndex = std::numeric_limits<int>::max() - (1 << 16);

/// Fills in the launch's grid: which block takes which tiles and which part of K. Adds a fix-up's scratch.
/// The config's axes are the kernel's, and its swizzle may be open.
void add_schedule(Launch& launch, Config& config, const Setting& setting);

/// The K steps of one tile.
std::int64_t steps_of(const Work& work, int tile_k);

/// A part of a tile must be long enough to be worth its partial sums.
inline constexpr int kFewestStepsInAPart = 4;

}  // namespace fusemm::gpu
