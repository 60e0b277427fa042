// Least squares on the logarithms of the times, by Levenberg and Marquardt. What counts most is each
// candidate's time beside the others of its problem, since that decides which one runs.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <numeric>
#include <regex>
#include <valarray>

#include "core/files.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "gpu/plan/cost.hpp"
#include "samples.hpp"

namespace fusemm::cost_model {
namespace {

constexpr std::size_t kCount = sizeof(gpu::CostConstants) / sizeof(double);
using Constants = std::array<double, kCount>;
using Column = std::valarray<double>;

/// A problem's timed candidates, as launches.
struct Race {
  const Sample* sample;
  std::vector<std::vector<gpu::Launch>> candidates;
  Column log_ns;

  [[nodiscard]] Column log_estimates(const Constants& constants) const {
    gpu::Gpu tried = sample->gpu;
    tried.costs = std::bit_cast<gpu::CostConstants>(constants);
    Column ns(candidates.size());
    for (std::size_t index = 0; index < candidates.size(); ++index) {
      for (const gpu::Launch& launch : candidates[index])
        ns[index] += gpu::estimate_ns(launch, tried, tried.sms);
    }
    return std::log(ns);
  }
};

std::vector<Race> races_of(const std::vector<Sample>& samples) {
  std::vector<Race> races;
  for (const Sample& sample : samples) {
    if (sample.timings.empty()) continue;
    Race& race = races.emplace_back(Race{&sample, {}, Column(sample.timings.size())});
    const lower::Problem problem = sample.workload.problem();
    for (const auto& [microseconds, config] : sample.timings) {
      race.log_ns[race.candidates.size()] = std::log(1000 * microseconds);
      std::vector<gpu::Launch>& launches = race.candidates.emplace_back();
      for (const gpu::StepPlan& step :
           gpu::make_plan(problem, sample.workload.options(config), sample.gpu).steps)
        launches.insert(launches.end(), step.launches.begin(), step.launches.end());
    }
  }
  if (races.empty()) throw InvalidArgument("there are no timings");
  return races;
}

/// Large errors count less than their squares, since no constant will mend them.
double softened(double error) {
  constexpr double kKnee = 0.04;
  return std::copysign(kKnee * std::sqrt(2 * (std::hypot(1, error / kKnee) - 1)), error);
}

Column residuals(const std::vector<Race>& races, const Constants& constants) {
  constexpr double kLevelWeight = 0.6;
  constexpr double kChoiceWeight = 0.15;
  constexpr double kBlur = 0.015;  // Estimates this close are both likely to be chosen.
  std::vector<double> all;
  for (const Race& race : races) {
    // Models spend their time in large products.
    const double importance = std::clamp(std::pow(std::exp(race.log_ns.min()) / 10e3, 0.25), 1.0, 2.5);
    const Column estimates = race.log_estimates(constants);
    const Column errors = estimates - race.log_ns;
    const Column slowdowns = race.log_ns - race.log_ns.min();
    const Column weights = std::exp(-4.0 * slowdowns);
    const double level = (errors * weights * weights).sum() / (weights * weights).sum();
    for (std::size_t index = 0; index < errors.size(); ++index) {
      // A slow candidate matters only if it is taken for a fast one.
      const double weight = errors[index] < level ? std::sqrt(weights[index]) : weights[index];
      all.push_back(importance * weight * softened(errors[index] - level));
    }
    all.push_back(kLevelWeight * softened(level));
    const Column odds = std::exp((estimates.min() - estimates) / kBlur);
    all.push_back(importance * std::sqrt(kChoiceWeight * (odds * slowdowns).sum() / odds.sum() + 1e-4));
  }
  return {all.data(), all.size()};
}

double loss_of(const Column& residuals) { return (residuals * residuals).sum(); }

/// Constants that the timings hardly bear on stay near where they are.
constexpr double kLeastDamping = 0.02;

/// The constants after the changes of their logarithms that best cancel `errors`.
Constants stepped(Constants constants, const std::vector<Column>& slopes, const Column& errors,
                  double damping) {
  std::vector<Column> rows(kCount, Column(kCount + 1));
  for (std::size_t i = 0; i < kCount; ++i) {
    for (std::size_t j = 0; j <= i; ++j) rows[i][j] = rows[j][i] = (slopes[i] * slopes[j]).sum();
    rows[i][i] += damping;
    rows[i][kCount] = -(slopes[i] * errors).sum();
  }
  for (std::size_t pivot = 0; pivot < kCount; ++pivot) {
    rows[pivot] /= double{rows[pivot][pivot]};
    for (std::size_t i = 0; i < kCount; ++i) {
      if (i != pivot) rows[i] -= rows[pivot] * double{rows[i][pivot]};
    }
  }
  for (std::size_t i = 0; i < kCount; ++i) constants[i] *= std::exp(rows[i][kCount]);
  return constants;
}

std::vector<Column> slopes_at(const std::vector<Race>& races, const Constants& constants,
                              const Column& errors) {
  constexpr double kNudge = 1e-3;
  std::vector<Column> slopes;
  for (std::size_t index = 0; index < kCount; ++index) {
    Constants nudged = constants;
    nudged[index] *= std::exp(kNudge);
    slopes.emplace_back((residuals(races, nudged) - errors) / kNudge);
  }
  return slopes;
}

Constants fitted(const std::vector<Race>& races, Constants constants) {
  constexpr int kRounds = 40;
  double damping = 1;
  for (int round = 0; round < kRounds; ++round) {
    const Column errors = residuals(races, constants);
    const std::vector<Column> slopes = slopes_at(races, constants, errors);
    for (; damping < 1e4; damping *= 4) {
      const Constants tried = stepped(constants, slopes, errors, damping);
      if (!(loss_of(residuals(races, tried)) < loss_of(errors))) continue;
      constants = tried;
      damping = std::max(damping / 4, kLeastDamping);
      break;
    }
  }
  return constants;
}

void report(std::string_view label, const std::vector<Race>& races, const Constants& constants) {
  std::vector<double> errors;
  std::vector<double> losses;
  for (const Race& race : races) {
    const Column estimates = race.log_estimates(constants);
    for (std::size_t index = 0; index < estimates.size(); ++index)
      errors.push_back(std::abs(estimates[index] - race.log_ns[index]));
    const auto chosen = std::min_element(std::begin(estimates), std::end(estimates)) - std::begin(estimates);
    if (estimates.size() > 1) losses.push_back(race.log_ns[chosen] - race.log_ns.min());
  }
  if (losses.empty()) losses.push_back(0);
  std::ranges::sort(errors);
  const auto percent = [](double logarithm) { return 100 * std::expm1(logarithm); };
  std::cout << text(
      "{}: {} timings of {} problems, median error {:.1f}%; the choice is {:.2f}% slower than the fastest, "
      "and at worst {:.0f}%\n",
      label, errors.size(), races.size(), percent(errors[errors.size() / 2]),
      percent(std::reduce(losses.begin(), losses.end()) / static_cast<double>(losses.size())),
      percent(std::ranges::max(losses)));
}

/// The share by which the loss grows if the constant is 0 or 1, whichever does better, and the others adapt.
double earnings(const std::vector<Race>& races, const Constants& constants, std::vector<Column> slopes,
                std::size_t dropped) {
  const double loss = loss_of(residuals(races, constants));
  slopes[dropped] = 0;
  double least = std::numeric_limits<double>::infinity();
  for (const double neutral : {0.0, 1.0}) {
    Constants tried = constants;
    tried[dropped] = neutral;
    const Column errors = residuals(races, tried);
    const Constants adapted = stepped(tried, slopes, errors, kLeastDamping);
    least = std::fmin(least, std::fmin(loss_of(errors), loss_of(residuals(races, adapted))));
  }
  return least / loss - 1;
}

/// The text of cost_constants.hpp, with its members in order.
struct Header {
  explicit Header(const std::string& path) : source(read_file(path)) {
    const std::regex member(R"(double (\w+) = ([\d.e+-]+);)");
    members.assign(std::sregex_iterator(source.begin(), source.end(), member), {});
    if (members.size() != kCount) {
      throw InvalidArgument(
          text("'{}' has {} constants, and this program was built with {}", path, members.size(), kCount));
    }
    std::ranges::transform(members, values.begin(),
                           [](const std::smatch& found) { return std::stod(found.str(2)); });
  }

  std::string source;
  std::vector<std::smatch> members;
  Constants values{};
};

}  // namespace

void check(const std::vector<Sample>& samples, const std::string& path) {
  const Header header(path);
  const std::vector<Race> races = races_of(samples);
  for (const Race& race : races) {
    const Column estimates = std::exp(race.log_estimates(header.values)) / 1000.0;
    std::cout << line_of(race.sample->workload);
    for (std::size_t index = 0; index < estimates.size(); ++index)
      std::cout << text("about {:.2f}\t{}", estimates[index], line_of(race.sample->timings[index]));
  }
  report("in all", races, header.values);
}

void fit(const std::vector<Sample>& samples, const std::string& path) {
  const Header header(path);
  const std::vector<std::smatch>& members = header.members;
  const std::vector<Race> races = races_of(samples);
  const Constants constants = fitted(races, header.values);
  report("before", races, header.values);
  report("after", races, constants);
  const std::vector<Column> slopes = slopes_at(races, constants, residuals(races, constants));
  std::string rewritten;
  for (std::size_t index = 0; index < kCount; ++index) {
    const std::string value = text("{:g}", std::stod(text("{:.3g}", constants[index])));
    std::cout << text("{:22} {:>8} -> {:<8} earns {:.2f}%\n", members[index].str(1), members[index].str(2),
                      value, 100 * earnings(races, constants, slopes, index));
    rewritten += text("{}double {} = {};", members[index].prefix().str(), members[index].str(1), value);
  }
  if (!(std::ofstream(path) << rewritten << members.back().suffix() << std::flush)) fail_to("write", path);
}

}  // namespace fusemm::cost_model
