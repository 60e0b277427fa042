// The choices that leave a row's sums in one order, however many rows there are.
#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// The remainder of K goes first, so the order of `simt` and `mma` follows their tile's K.
inline constexpr int kInvariantSimtK = 8;

/// `chosen`, with the fields that set that order, unless they are `pinned`.
Config with_invariant_order(Config chosen, const Config& pinned, const Work& work, const Setting& setting);

/// The one split that adds as a whole K does: a part for each chunk. 1 if there is none.
int invariant_split(const Work& work, const MainLoop& loop);

/// Throws a Rejection if the config would add in another order.
void require_invariant_order(const Work& work, const Config& config);

}  // namespace fusemm::gpu
