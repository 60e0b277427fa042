// Compiled kernels, kept on disk. Any failure is a miss.
#pragma once

#include "cache/store.hpp"

namespace fusemm::cache {

/// A key is all that its binary depends on. It holds at most FUSEMM_CACHE_MB megabytes, 1,024 by default.
const DiskStore& binaries();

}  // namespace fusemm::cache
