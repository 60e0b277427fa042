#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tune/progress.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

/// A smaller gain on the first run is noise.
constexpr double kLeastGain = 1.01;

/// The typical seconds of each run, which must have run once before. They take turns, so that a drifting
/// clock or a noisy neighbour treats all alike, and those that fall far behind drop out. It takes about
/// `seconds`, or three rounds if that is longer.
std::vector<double> race(Rig& rig, std::span<const std::function<void()>> runs, double seconds,
                         Progress* progress = nullptr);

/// At its power limit, a device ranks kernels by their energy, which a short turn does not show. So the best
/// of those that narrowly beat the first run in `times` race it again, in long turns. Gives their new times,
/// and infinity for the others; or `times`, if there are none, or the runs are too short or too long for that
/// to help.
std::vector<double> run_off(Rig& rig, std::span<const std::function<void()>> runs, std::vector<double> times,
                            Progress* progress = nullptr);

}  // namespace fusemm::tune
