#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tune/progress.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

/// The typical seconds of each run, which must have run once before. They take turns, so that a drifting
/// clock or a noisy neighbour treats all alike, and those that fall far behind drop out. It takes about
/// `seconds`, or three rounds if that is longer.
std::vector<double> race(Rig& rig, std::span<const std::function<void()>> runs, double seconds,
                         Progress* progress = nullptr);

}  // namespace fusemm::tune
