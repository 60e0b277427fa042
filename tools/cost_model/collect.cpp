// Times each candidate as a model would meet it: in a stream of kernels, with its inputs not in the cache, on
// random numbers, and for long enough that the power limit acts.
#include <algorithm>
#include <bit>
#include <iostream>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/interrupt.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/backend.hpp"
#include "samples.hpp"
#include "tune/rig.hpp"

namespace fusemm::cost_model {
namespace {

constexpr std::int64_t kArenaBytes = std::int64_t{8} << 30;

/// The best by the present estimates, and a spread of the others that are not hopeless.
std::vector<Config> worth_timing(const gpu::GpuPlan& plan, std::mt19937& engine) {
  constexpr std::size_t kBest = 8;
  constexpr std::size_t kOthers = 5;
  const auto step = std::ranges::find_if(
      plan.steps, [](const gpu::StepPlan& each) { return each.config.mainloop.has_value(); });
  if (step == plan.steps.end()) return {{}};
  std::vector<Config> configs{step->config};
  std::vector<Config> others;
  std::set<Mainloop> loops{*step->config.mainloop};
  for (const gpu::Verdict& other : plan.others[step - plan.steps.begin()]) {
    if (!other.rejection.empty()) break;
    const double slowdown = other.estimate_ns / step->estimate_ns;
    const bool is_new_loop = loops.insert(*other.config.mainloop).second && slowdown < 3;
    if (slowdown < 1.6 || is_new_loop)
      (configs.size() < kBest || is_new_loop ? configs : others).push_back(other.config);
  }
  std::ranges::sample(others, std::back_inserter(configs), kOthers, engine);
  for (Config& config : configs)
    config.warps = std::nullopt, config.epilogue_stages = config.swizzle = std::nullopt;
  return configs;
}

struct Contender {
  Config config;
  std::unique_ptr<target::Kernel> kernel;
};

class Bench {
 public:
  Bench()
      : rig_(tune::rig_for({Device::Kind::cuda, 0}, nullptr)),
        inputs_(rig_->allocate(kArenaBytes)),
        results_(rig_->allocate(kArenaBytes)),
        workspace_(rig_->allocate(kArenaBytes)) {
    // Normal numbers in bf16 are busy bits, and finite, in every other type too.
    std::vector<std::uint16_t> numbers(1 << 25);
    std::mt19937 engine;
    std::normal_distribution<float> normal;
    for (std::uint16_t& bits : numbers) bits = std::bit_cast<std::uint32_t>(normal(engine)) >> 16 & 0xfffe;
    const auto bytes = static_cast<std::int64_t>(numbers.size() * sizeof numbers[0]);
    auto* const start = static_cast<char*>(inputs_.get());
    rig_->copy(start, numbers.data(), bytes);
    for (std::int64_t at = bytes; at < kArenaBytes; at *= 2) rig_->copy(start + at, start, at);
  }

  /// The clock swings by a tenth at the power limit, so the contenders take turns, several times over.
  std::vector<double> microseconds(const lower::Problem& problem, std::span<const Contender> contenders) {
    constexpr std::size_t kRounds = 5;
    std::vector<int> runs(contenders.size(), 1);
    std::vector<std::function<void()>> turns;
    for (std::size_t turn = 0; turn < kRounds * contenders.size(); ++turn) {
      turns.emplace_back([&, index = turn % contenders.size()] {
        for (int run = 0; run < runs[index]; ++run) launch(problem, *contenders[index].kernel);
      });
    }
    const std::vector<double> rough = rig_->time(std::span(turns).first(contenders.size()));
    std::ranges::transform(rough, runs.begin(),
                           [&](double seconds) { return runs_in_a_turn(seconds, std::ranges::min(rough)); });
    const std::vector<double> seconds = rig_->time(turns);
    std::vector<double> means(contenders.size());
    for (std::size_t turn = 0; turn < turns.size(); ++turn)
      means[turn % means.size()] += 1e6 * seconds[turn] / runs[turn % means.size()] / kRounds;
    return means;
  }

 private:
  static int runs_in_a_turn(double seconds, double fastest) {
    // The host queues so many while the rig empties the cache. Only longer kernels can it keep ahead of.
    constexpr int kQueuedRuns = 12;
    if (seconds < 25e-6) return kQueuedRuns;
    return static_cast<int>((seconds < 1.2 * fastest ? 20e-3 : 3e-3) / seconds) + 1;
  }

  static void* take(void* arena, std::int64_t& next, std::int64_t bytes) {
    if (next + bytes > kArenaBytes) next = 0;
    return static_cast<char*>(arena) + std::exchange(next, next + round_up(bytes, 1024));
  }

  void launch(const lower::Problem& problem, const target::Kernel& kernel) {
    const auto size_of = [](const ir::Node& node) {
      return element_count(node.shape) * bytes_of(node.dtype);
    };
    std::vector<void*> tensors(problem.arguments.size());
    std::vector<void*> results;
    for (const ir::Node& node : problem.graph.nodes) {
      if (node.op == ir::Op::input)
        tensors[node.attributes[0]] = take(inputs_.get(), next_input_, size_of(node));
    }
    // A framework gives a result the memory that the last one has left.
    std::int64_t next_result = 0;
    for (const ir::NodeId id : problem.graph.results)
      results.push_back(take(results_.get(), next_result, size_of(problem.graph.nodes[id])));
    kernel.run({.tensors = tensors, .results = results, .workspace = workspace_.get()});
  }

  std::unique_ptr<target::Rig> rig_;
  std::shared_ptr<void> inputs_;
  std::shared_ptr<void> results_;
  std::shared_ptr<void> workspace_;
  std::int64_t next_input_ = 0;
};

}  // namespace

void collect(const std::vector<Sample>& samples) {
  const gpu::Gpu gpu = cuda::gpu_of(0);
  std::mt19937 engine;
  std::vector<std::vector<Contender>> fields;
  std::vector<const target::Kernel*> kernels;
  for (const Sample& sample : samples) {
    lower::Problem problem = sample.workload.problem();
    problem.omitted = 0;
    std::vector<Config> configs =
        worth_timing(gpu::make_plan(problem, sample.workload.options(), gpu), engine);
    std::ranges::shuffle(configs, engine);  // A drift of the clock must not follow the ranking.
    std::vector<Contender>& field = fields.emplace_back();
    for (const Config& config : configs) {
      auto kernel = cuda::make_kernel(problem, sample.workload.options(config), 0, {});
      if (kernel->workspace_bytes() > kArenaBytes) continue;
      kernels.push_back(kernel.get());
      field.push_back({config, std::move(kernel)});
    }
  }
  run_side_by_side(kernels.size(), std::thread::hardware_concurrency(),
                   [&](std::size_t index) { kernels[index]->compile(false); });

  std::cout << line_of(gpu);
  Bench bench;
  for (std::size_t index = 0; index < samples.size(); ++index) {
    const std::vector<Contender>& field = fields[index];
    if (field.empty()) continue;
    const std::vector<double> microseconds = bench.microseconds(samples[index].workload.problem(), field);
    std::cout << line_of(samples[index].workload);
    for (std::size_t rank = 0; rank < field.size(); ++rank)
      std::cout << line_of(Timing{microseconds[rank], field[rank].config});
    std::cout << std::flush;
  }
}

}  // namespace fusemm::cost_model
