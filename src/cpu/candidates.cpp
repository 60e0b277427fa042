// The configs that autotuning times.
#include <algorithm>
#include <array>
#include <map>

#include "core/integers.hpp"
#include "cpu/backend.hpp"
#include "cpu/operand.hpp"
#include "cpu/schedule.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

constexpr std::array<std::size_t, 3> kCandidatesAtLevel = {5, 14, 40};

/// The planner's candidates that can run, the cheapest first.
std::vector<Config> rank_candidates(const lower::Step& step, const Machine& machine, const Options& options) {
  const SumOrder order = sum_order(options);
  std::multimap<double, Config> by_cost;
  for (const Config& config : list_candidates(step, machine, options.config, order)) {
    const auto derived = derive(step, machine, config, order);
    if (const auto* found = std::get_if<EstimatedSchedule>(&derived)) by_cost.emplace(found->cycles, config);
  }
  std::vector<Config> ranked;
  ranked.reserve(by_cost.size());
  for (const auto& entry : by_cost) ranked.push_back(entry.second);
  return ranked;
}

/// The config with one side of its tile halved or doubled. The cost model knows little of how caches behave.
std::vector<Config> neighbours_of(const Config& config, const lower::Step& step) {
  const std::array<std::int64_t, 3> extents = {step.rows, step.columns, longest_segment(*step.product).k};
  std::vector<Config> neighbours;
  for (int axis = 2; axis >= 0; --axis) {
    const std::int64_t side = (*config.tile)[axis];
    for (const std::int64_t changed : {round_up(ceil_div(side, 2), simd::kChunk), 2 * side}) {
      (*neighbours.emplace_back(config).tile)[axis] = static_cast<int>(std::min(changed, extents[axis]));
    }
  }
  return neighbours;
}

/// A config holds for all the steps, and any of them may refuse it.
bool is_accepted(const lower::Problem& problem, Options options, const Config& config,
                 const Machine& machine) {
  options.config = config;
  try {
    make_kernel(problem, options, machine);
    return true;
  } catch (const Unsupported&) {
    return false;
  }
}

}  // namespace

std::vector<Config> tuning_candidates(const lower::Problem& problem, const Options& options,
                                      const Machine& machine) {
  const std::unique_ptr<target::Kernel> kernel = make_kernel(problem, options, machine);
  const std::vector<lower::Step>& steps = kernel->pipeline().steps;
  const lower::Step* step = largest_product(kernel->pipeline());
  if (step == nullptr || options.strategy == Strategy::naive) return {options.config};

  std::vector<Config> found;
  // No complete config stands for a separate choice in each step.
  if (std::count_if(steps.begin(), steps.end(),
                    [](const lower::Step& each) { return each.product.has_value(); }) > 1) {
    found.push_back(options.config);
  }
  const auto offer = [&](const Config& config) {
    if (found.size() < kCandidatesAtLevel.at(options.level - 1) &&
        std::find(found.begin(), found.end(), config) == found.end() &&
        is_accepted(problem, options, config, machine)) {
      found.push_back(config);
    }
  };
  if (const auto coded = coded_schedule(*step, machine, options.config, sum_order(options)))
    offer(coded->config);
  // Each round adds three more of the ranked candidates, and the neighbours of one.
  const std::vector<Config> ranked = rank_candidates(*step, machine, options);
  for (std::size_t round = 0; round < ranked.size(); ++round) {
    for (std::size_t i = 3 * round; i < std::min(3 * round + 3, ranked.size()); ++i) offer(ranked[i]);
    if (options.config.tile) continue;
    for (const Config& neighbour : neighbours_of(ranked[round], *step)) offer(neighbour);
  }
  if (found.empty()) found.push_back(options.config);
  return found;
}

}  // namespace fusemm::cpu
