#pragma once

#include "gpu/plan/loops.hpp"

namespace fusemm::gpu {

/// Shares out the wgmma kernel's shared memory between operand stages and the epilogue, and adds its ports.
/// The fragment map's columns come in as blocks of 8, and leave as the pieces that the ports move.
void fit_staging(Launch& launch, Config& config, const Setting& setting);

}  // namespace fusemm::gpu
