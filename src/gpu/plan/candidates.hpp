#pragma once

#include <vector>

#include "gpu/plan/loops.hpp"

namespace fusemm::gpu {

struct Candidate {
  Config config;
  /// One of the few that serve most problems. Preferring them spares a compile at each new size.
  bool is_common = false;
};

/// The choices that may suit the product, with the fields of `pinned` in each. Never empty.
std::vector<Candidate> list_candidates(const Work& work, const Config& pinned, const Setting& setting);

/// `config`, but for the fields that `pinned` sets.
Config overridden(Config config, const Config& pinned);

}  // namespace fusemm::gpu
