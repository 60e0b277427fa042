#include "tune/race.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/interrupt.hpp"
#include "core/stopwatch.hpp"

namespace fusemm::tune {
namespace {

constexpr int kFewestRounds = 3;
constexpr int kMostRounds = 100;
/// A run drops out when its best time is this many times the leader's typical one.
constexpr double kHopeless = 1.15;

constexpr std::size_t kMostFinalists = 3;
/// A larger gain is more than the power limit takes back.
constexpr double kSureGain = 1.1;
// Seconds.
constexpr double kRunOffSeconds = 0.7;
constexpr double kLongTurn = 0.04;
constexpr double kShortestRun = 20e-6;  ///< The host cannot queue shorter ones as fast as they run.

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
  std::vector<double> lags(runs.size());  // Of those that dropped out: their time over the leader's, then.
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

std::vector<double> run_off(Rig& rig, std::span<const std::function<void()>> runs, std::vector<double> times,
                            Progress* progress) {
  const double best = *std::min_element(times.begin(), times.end());
  std::vector<std::size_t> finalists(runs.size());
  std::iota(finalists.begin(), finalists.end(), 0);
  std::stable_sort(finalists.begin() + 1, finalists.end(),
                   [&](std::size_t a, std::size_t b) { return times[a] < times[b]; });
  finalists.resize(std::min(finalists.size(), kMostFinalists));
  while (finalists.size() > 1 && times[finalists.back()] * kLeastGain > times[0]) finalists.pop_back();
  const bool is_settled = finalists.size() == 1 || best * kSureGain < times[0];
  if (is_settled || best < kShortestRun * rig.runs_in_a_row() || best > kLongTurn) return times;

  const double repeats = std::ceil(kLongTurn / best);
  std::vector<std::function<void()>> turns;
  turns.reserve(finalists.size());
  for (const std::size_t index : finalists) {
    turns.emplace_back([&, index] {
      for (int repeat = 0; repeat < repeats; ++repeat) runs[index]();
    });
  }
  const std::vector<double> seconds = race(rig, turns, kRunOffSeconds, progress);
  times.assign(runs.size(), std::numeric_limits<double>::infinity());
  for (std::size_t place = 0; place < finalists.size(); ++place)
    times[finalists[place]] = seconds[place] / repeats;
  return times;
}

}  // namespace fusemm::tune
