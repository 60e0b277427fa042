#pragma once

#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

/// Shares out the shared memory of a kernel with TMA between operand stages and the epilogue, and adds its
/// ports. The fragment map's columns come in as blocks of 8, and leave as the subtiles that the ports move.
void fit_staging(Launch& launch, Config& config, const Setting& setting);

}  // namespace fusemm::gpu
