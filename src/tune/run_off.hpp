// At its power limit, a device ranks kernels by their energy, which a short turn does not show. So the best
// of a race meet again, in turns that are long enough for the clock to settle.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tune/progress.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

/// A run, and about how long it takes.
struct Entrant {
  std::function<void()> run;
  double seconds = 0;
  std::size_t family = 0;  ///< Entrants of one family draw much the same power.
};

/// The seconds of one run of each. Each runs for `settling_seconds`, and is then timed for as long. Every
/// `round` has another order.
std::vector<double> time_settled(Rig& rig, std::span<const Entrant> entrants, double settling_seconds,
                                 int round);

struct Standings {
  std::size_t winner = 0;
  std::vector<double> seconds;  ///< In long turns, for those that took any.
};

/// The first entrant wins unless another is faster by more than noise.
Standings run_off(Rig& rig, std::span<const Entrant> entrants, Progress* progress = nullptr);

}  // namespace fusemm::tune
