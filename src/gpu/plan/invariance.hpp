// batch_invariant: the choices that add a row's terms in one order, however many rows there are.
#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// `simt` and `mma` take the remainder of K first, so their order of adding depends on the tile's K, which
/// must be fixed.
inline constexpr int kInvariantSimtK = 8;

/// Sets the fields of `chosen` on which the order depends. The caller then applies `pinned`.
Config with_invariant_order(Config chosen, const Config& pinned, const Work& work, const Setting& setting);

/// The only split_k that gives the same bits as an unsplit K: one part for each chunk of kChunkK. 1 if there
/// is none.
int invariant_split(const Work& work, const MainLoop& loop);

/// Throws a Rejection if the config would add in another order.
void require_invariant_order(const Work& work, const Config& config);

}  // namespace fusemm::gpu
