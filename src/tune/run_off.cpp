#include "tune/run_off.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "core/interrupt.hpp"

namespace fusemm::tune {
namespace {

constexpr std::size_t kMostChallengers = 4;
constexpr int kMostOfAFamily = 2;
/// Long turns do not reverse a larger lead.
constexpr double kSureLead = 1.12;
constexpr double kLeastGain = 0.01;
constexpr std::size_t kFewestLongTurns = 3;
constexpr std::size_t kMostLongTurns = 5;

struct Finalist {
  std::size_t index;
  std::vector<double> log_seconds;  ///< One for each round.

  [[nodiscard]] double mean() const {
    return std::reduce(log_seconds.begin(), log_seconds.end()) / static_cast<double>(log_seconds.size());
  }
};

/// Whether `ahead` gains kLeastGain, and twice the standard error. Comparing round by round cancels drift.
bool is_clearly_faster(const Finalist& ahead, const Finalist& behind) {
  const double gain = behind.mean() - ahead.mean();
  const auto rounds = static_cast<double>(ahead.log_seconds.size());
  double squares = 0;
  for (std::size_t round = 0; round < ahead.log_seconds.size(); ++round)
    squares += std::pow(behind.log_seconds[round] - ahead.log_seconds[round] - gain, 2);
  return gain > std::max(kLeastGain, 2 * std::sqrt(squares / (rounds - 1) / rounds));
}

/// The first entrant comes first, if it is among them.
std::vector<Finalist> finalists_of(std::span<const Entrant> entrants) {
  std::vector<std::size_t> order(entrants.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order.begin() + 1, order.end(), {},
                           [&](std::size_t i) { return entrants[i].seconds; });
  std::vector<std::size_t> field{0};
  std::map<std::size_t, int> family_sizes;
  for (const std::size_t index : std::span(order).subspan(1)) {
    if (field.size() <= kMostChallengers && ++family_sizes[entrants[index].family] <= kMostOfAFamily)
      field.push_back(index);
  }
  const double best = std::ranges::min(entrants, {}, &Entrant::seconds).seconds;
  std::vector<Finalist> finalists;
  for (const std::size_t index : field) {
    if (entrants[index].seconds <= kSureLead * best) finalists.push_back({index});
  }
  return finalists;
}

}  // namespace

std::vector<double> time_settled(Rig& rig, std::span<const Entrant> entrants, double settling_seconds,
                                 int round) {
  std::vector<std::size_t> order(entrants.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand(round + 1));
  std::vector<std::function<void()>> halves;
  std::vector<std::size_t> timed_half(entrants.size());
  std::vector<double> repeats(entrants.size(), 1);
  for (const std::size_t index : order) {
    const Entrant& entrant = entrants[index];
    if (entrant.seconds < settling_seconds) repeats[index] = std::ceil(settling_seconds / entrant.seconds);
    // A very long run settles as it goes.
    const int count = entrant.seconds < 4 * settling_seconds ? 2 : 1;
    halves.insert(halves.end(), count, [&, index] {
      for (int repeat = 0; repeat < repeats[index]; ++repeat) entrants[index].run();
    });
    timed_half[index] = halves.size() - 1;
  }
  const std::vector<double> measured = rig.time(halves);
  std::vector<double> seconds;
  for (std::size_t index = 0; index < entrants.size(); ++index)
    seconds.push_back(measured[timed_half[index]] / repeats[index]);
  return seconds;
}

Standings run_off(Rig& rig, std::span<const Entrant> entrants, Progress* progress) {
  Standings result;
  for (const Entrant& entrant : entrants) result.seconds.push_back(entrant.seconds);
  std::vector<Finalist> field = finalists_of(entrants);
  for (std::size_t round = 1; round <= kMostLongTurns && field.size() > 1; ++round) {
    stop_if_interrupted();
    std::vector<Entrant> running;
    for (const Finalist& finalist : field) running.push_back(entrants[finalist.index]);
    const std::vector<double> seconds =
        time_settled(rig, running, rig.settling_seconds(), static_cast<int>(round));
    for (std::size_t place = 0; place < field.size(); ++place) {
      field[place].log_seconds.push_back(std::log(seconds[place]));
      result.seconds[field[place].index] = std::exp(field[place].mean());
    }
    if (progress != nullptr) progress->show("timing the best", static_cast<double>(round), kMostLongTurns);
    if (round < kFewestLongTurns) continue;
    const Finalist leader = std::ranges::min(field, {}, &Finalist::mean);
    std::erase_if(field, [&](const Finalist& other) { return is_clearly_faster(leader, other); });
  }
  const bool is_decided = field.size() == 1 || field.front().index == 0;
  result.winner = is_decided ? field.front().index : std::ranges::min(field, {}, &Finalist::mean).index;
  return result;
}

}  // namespace fusemm::tune
