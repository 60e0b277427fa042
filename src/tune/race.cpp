#include "tune/race.hpp"

#include <algorithm>
#include <numeric>

#include "core/interrupt.hpp"
#include "core/stopwatch.hpp"

namespace fusemm::tune {
namespace {

constexpr int kFewestRounds = 3;
constexpr int kMostRounds = 100;
/// A run drops out when its best time is this many times the leader's typical one.
constexpr double kHopeless = 1.15;

/// The mean of the middle half of sorted samples. It ignores outliers, and is finer than the clock's tick.
double typical(std::span<const double> samples) {
  const std::size_t ignored = (samples.size() + 1) / 4;
  const std::span<const double> middle = samples.subspan(ignored, samples.size() - 2 * ignored);
  return std::accumulate(middle.begin(), middle.end(), 0.0) / static_cast<double>(middle.size());
}

}  // namespace

std::vector<double> race(Rig& rig, std::span<const std::function<void()>> runs, double seconds,
                         Progress* progress) {
  std::vector<std::vector<double>> samples(runs.size());
  std::vector<double> times(runs.size());
  // For a run that dropped out: its time over the leader's at that moment.
  std::vector<double> lags(runs.size());
  double best = 0;
  std::vector<std::size_t> field(runs.size());
  std::iota(field.begin(), field.end(), 0);

  const Stopwatch stopwatch;
  for (int round = 1; round <= kMostRounds; ++round) {
    stop_if_interrupted();
    std::vector<std::function<void()>> turn;
    turn.reserve(field.size());
    for (const std::size_t index : field) turn.push_back(runs[index]);
    const std::vector<double> measured = rig.time(turn);
    for (std::size_t place = 0; place < field.size(); ++place) {
      std::vector<double>& own = samples[field[place]];
      own.insert(std::upper_bound(own.begin(), own.end(), measured[place]), measured[place]);
      times[field[place]] = typical(own);
    }
    if (progress != nullptr) progress->show("timing", stopwatch.seconds(), seconds);
    best = times[field[0]];
    for (const std::size_t index : field) best = std::min(best, times[index]);
    if (round >= kFewestRounds) {
      if (stopwatch.seconds() > seconds) break;
      for (const std::size_t index : field) {
        if (best > 0 && samples[index][0] > kHopeless * best) lags[index] = times[index] / best;
      }
      std::erase_if(field, [&](std::size_t index) { return lags[index] > 0; });
      if (field.size() == 1 && runs.size() > 1) break;
    }
    std::rotate(field.begin(), field.begin() + 1, field.end());
  }
  // The machine may have slowed since a run dropped out, which must not make it the winner.
  for (std::size_t index = 0; index < runs.size(); ++index) {
    if (lags[index] > 0) times[index] = lags[index] * best;
  }
  return times;
}

}  // namespace fusemm::tune
