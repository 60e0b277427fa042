// The one order of summation that makes results batch-invariant. It follows from a sum's length alone.
//
// Every sum is cut into spans. Along K, each is one chain of multiply-adds, and they are added in turn. In a
// reduction, each is folded as a row of a strip is, and a set number of tasks take runs of them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "cpu/schedule.hpp"

namespace fusemm::cpu {

/// A resident block of this many elements each way takes half of a small L2 cache.
inline constexpr std::int64_t kSpan = 256;

/// Whether the order of the step's reductions is fixed along its batches, its rows and its columns. A tile
/// is then one span long that way.
std::array<bool, 3> ordered_axes(const lower::Step& step, SumOrder order);

/// How many tasks share such an axis, of that many batches or tiles.
std::int64_t ordered_shares(int axis, std::int64_t count);

/// Why the schedule would sum in another order than it must, if it would.
std::optional<Rejection> find_reordering(const lower::Step& step, const Schedule& schedule);

}  // namespace fusemm::cpu
