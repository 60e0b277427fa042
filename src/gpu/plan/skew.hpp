// For an output whose rows start at addresses that TMA cannot store to.
//
// Every R-th row is misaligned by the same amount. So the rows are dealt into R classes, each a batch of its
// own, and each class starts at a column that is aligned in all its rows. A narrow product of the usual kind
// then covers the columns at both ends, which some classes leave out.
#pragma once

#include <vector>

#include "gpu/plan/work.hpp"

namespace fusemm::gpu {

struct Skewed {
  Work body;
  Work edges;  ///< It overlaps the body.
};

/// The numbers of classes that are worth trying. None if the rows are aligned as they are.
std::vector<int> skew_choices(const Work& work);

/// Throws a Rejection if the work cannot be skewed.
Skewed skewed(const Work& work, int classes);

}  // namespace fusemm::gpu
