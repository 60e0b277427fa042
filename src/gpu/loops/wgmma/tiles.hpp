// The tiles that the wgmma main loop offers for a product.
#pragma once

#include "gpu/plan/candidates.hpp"

namespace fusemm::gpu {

inline constexpr int kWarpgroupRows = 64;

void list_wgmma_tiles(TileList& list);

}  // namespace fusemm::gpu
