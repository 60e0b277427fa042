// Sums of products as one product, whose K is in segments.
#pragma once

#include <array>
#include <vector>

#include "lower/step.hpp"

namespace fusemm::lower {

/// Rewrites each sum of up to `most` products as one `matmul`, of their operands joined along K. Its
/// attributes say where the accumulators are scaled, which only segments_of() understands.
void share_accumulators(Problem& problem, int most);

struct SegmentNodes {
  std::array<ir::NodeId, 2> operands;
  Scale scale;
};

/// Of any `matmul`.
std::vector<SegmentNodes> segments_of(const ir::Graph& graph, const ir::Node& product);

}  // namespace fusemm::lower
