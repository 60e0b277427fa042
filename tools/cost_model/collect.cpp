// Times each candidate as a model would meet it: in a stream of kernels, with its inputs not in the cache, on
// random numbers, and for long enough that the power limit acts.
#include <algorithm>
#include <bit>
#include <future>
#include <iostream>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <valarray>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/interrupt.hpp"
#include "fusemm/error.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/cuda/backend.hpp"
#include "gpu/cuda/module.hpp"
#include "gpu/plan/joining.hpp"
#include "samples.hpp"
#include "tune/copies.hpp"
#include "tune/race.hpp"
#include "tune/run_off.hpp"

namespace fusemm::cost_model {
namespace {

constexpr std::int64_t kArenaBytes = std::int64_t{8} << 30;

/// What sets apart candidates that the model may misjudge in different ways.
auto kind_of(const Config& config) {
  const auto [down, across] = *config.cluster;
  return std::tuple(*config.mainloop, down * across, *config.split_k > 1, *config.split_in_cluster,
                    *config.stream_k, *config.pingpong, *config.swap_operands);
}

/// The best by the present estimates, the best of each kind, and a spread of the others that are not
/// hopeless.
std::vector<Config> worth_timing(const gpu::GpuPlan& plan, std::mt19937& engine) {
  constexpr std::size_t kBest = 9;
  constexpr std::size_t kBestOfKinds = 18;
  constexpr std::size_t kOthers = 3;
  constexpr int kBestOfATile = 2;
  const auto step = std::ranges::find_if(
      plan.steps, [](const gpu::StepPlan& each) { return each.config.mainloop.has_value(); });
  if (step == plan.steps.end()) return {{}};
  std::vector<Config> configs{step->config};
  std::vector<Config> others;
  for (const gpu::Verdict& other : plan.others[step - plan.steps.begin()]) {
    const double slowdown = other.estimate_ns / step->estimate_ns;
    if (!other.rejection.empty() || slowdown > 2) break;
    const bool is_new_loop = std::ranges::count(configs, other.config.mainloop, &Config::mainloop) == 0;
    if (slowdown > 1.35 && !is_new_loop) continue;
    const bool is_new_kind =
        configs.size() < kBestOfKinds && std::ranges::count(configs, kind_of(other.config), kind_of) == 0;
    const bool is_among_best = configs.size() < kBest &&
                               std::ranges::count(configs, other.config.tile, &Config::tile) < kBestOfATile;
    (is_among_best || is_new_kind || is_new_loop ? configs : others).push_back(other.config);
  }
  std::ranges::sample(others, std::back_inserter(configs), kOthers, engine);
  for (Config& config : configs)
    config.warps = std::nullopt, config.epilogue_stages = config.swizzle = std::nullopt;
  return configs;
}

struct Timed {
  Config config;
  std::unique_ptr<target::Kernel> kernel;
};

/// Its kernels are in the disk cache. To load them now would disturb the timing of others.
std::vector<Timed> compiled_field(const Workload& workload, const gpu::Gpu& gpu, unsigned seed) {
  std::mt19937 engine(seed);
  lower::Problem problem = workload.problem();
  problem.omitted = 0;
  std::vector<Timed> field;
  for (const Config& config : worth_timing(gpu::make_plan(problem, workload.options(), gpu), engine)) {
    const gpu::GpuPlan plan = gpu::make_plan(problem, workload.options(config), gpu);
    if (plan.pipeline.workspace_bytes > kArenaBytes) continue;
    for (const gpu::JoinedLaunches& kernel : gpu::kernels_of(plan, true))
      cuda::binary_of(gpu::source_of(kernel), gpu::kernel_name(kernel), gpu.capability);
    field.push_back({config, cuda::make_kernel(problem, workload.options(config), 0, {})});
  }
  return field;
}

/// Groups as uneven as a router's that is in balance, or places at random.
std::vector<std::int32_t> values_of(const IndexArgument& argument) {
  std::mt19937 engine;
  std::vector<std::int32_t> values(argument.count);
  if (!argument.holds_ends) {
    for (std::int32_t& value : values) value = static_cast<std::int32_t>(engine() % argument.extent);
    return values;
  }
  for (std::int64_t row = 0; row < argument.extent; ++row) ++values[engine() % values.size()];
  std::partial_sum(values.begin(), values.end(), values.begin());
  return values;
}

class Bench {
 public:
  Bench()
      : rig_(tune::rig_for({Device::Kind::cuda, 0}, nullptr)),
        inputs_(rig_->allocate(kArenaBytes)),
        results_(rig_->allocate(kArenaBytes)),
        workspace_(rig_->allocate(kArenaBytes)) {}

  std::vector<double> microseconds(const Workload& workload, std::span<const Timed> field) {
    const lower::Problem problem = workload.problem();
    fill_inputs(workload.dtype == "f64");
    const tune::InputSets sets = input_sets(workload, problem);
    // A framework gives a result the memory that the last one has left.
    std::vector<void*> results;
    std::int64_t next_result = 0;
    for (const ir::NodeId id : problem.graph.results)
      results.push_back(take(results_.get(), next_result, size_of(problem.graph.nodes[id])));
    std::vector<std::function<void()>> runs;
    for (const Timed& timed : field) {
      timed.kernel->compile(false);
      runs.push_back(tune::run_over(
          *rig_, *timed.kernel, {.results = results, .workspace = workspace_.get(), .is_trial = true}, sets));
    }
    std::vector<double> times = seconds(runs, static_cast<double>(sets.size()));
    for (double& time : times) time *= 1e6 / static_cast<double>(sets.size());
    return times;
  }

 private:
  /// Normal numbers in bf16 are busy bits, and finite, in every other type too. But as f64 they differ so
  /// much in size that they hardly add, and draw too little power.
  void fill_inputs(bool is_f64) {
    if (std::exchange(holds_f64_, is_f64) == is_f64) return;
    std::vector<std::uint64_t> words(1 << 23);
    std::mt19937 engine;
    std::normal_distribution<double> normal;
    for (std::uint64_t& word : words) {
      if (is_f64) word = std::bit_cast<std::uint64_t>(normal(engine));
      for (int part = 0; !is_f64 && part < 4; ++part)
        word = word << 16 | (std::bit_cast<std::uint32_t>(static_cast<float>(normal(engine))) >> 16 & 0xfffe);
    }
    const auto bytes = static_cast<std::int64_t>(words.size() * sizeof words[0]);
    auto* const start = static_cast<char*>(inputs_.get());
    rig_->copy(start, words.data(), bytes);
    for (std::int64_t at = bytes; at < kArenaBytes; at *= 2) rig_->copy(start + at, start, at);
  }

  /// Only the fastest runs get long turns. The others are taken to slow down as much at the power limit.
  std::vector<double> seconds(std::span<const std::function<void()>> runs, double calls_in_a_run) {
    constexpr int kRounds = 2;
    constexpr std::size_t kMostContenders = 9;
    // Short kernels draw less power, and settle sooner.
    constexpr double kCallsToSettle = 300;
    rig_->time(runs);
    std::vector<double> times = tune::race(*rig_, runs, 0);
    std::vector<std::size_t> order(runs.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t index) { return times[index]; });
    const double least = times[order.front()];
    std::vector<tune::Entrant> contenders;
    for (const std::size_t index : order) {
      if (contenders.size() < kMostContenders && times[index] < 1.2 * least)
        contenders.push_back({runs[index], times[index]});
    }
    const double settling = std::min(rig_->settling_seconds(), kCallsToSettle * least / calls_in_a_run);
    std::valarray<double> settled(contenders.size());
    for (int round = 0; round < kRounds; ++round) {
      const std::vector<double> turns = tune::time_settled(*rig_, contenders, settling, round);
      settled += std::valarray<double>(turns.data(), turns.size()) / kRounds;
    }
    double rough = 0;
    for (const tune::Entrant& contender : contenders) rough += contender.seconds;
    for (double& time : times) time *= settled.sum() / rough;
    for (std::size_t place = 0; place < settled.size(); ++place) times[order[place]] = settled[place];
    return times;
  }

  static std::int64_t size_of(const ir::Node& node) {
    return element_count(node.shape) * bytes_of(node.dtype);
  }

  static void* take(void* arena, std::int64_t& next, std::int64_t bytes) {
    if (next + bytes > kArenaBytes) next = 0;
    return static_cast<char*>(arena) + std::exchange(next, next + round_up(bytes, 1024));
  }

  tune::InputSets input_sets(const Workload& workload, const lower::Problem& problem) {
    std::vector<std::int64_t> bytes(problem.arguments.size());
    for (const ir::Node& node : problem.graph.nodes) {
      if (node.op == ir::Op::input) bytes[node.attributes[0]] = size_of(node);
    }
    const std::int64_t held = std::reduce(bytes.begin(), bytes.end()) / (workload.quantized == "-" ? 1 : 4);
    tune::InputSets sets(tune::sets_to_rotate(*rig_, held));
    for (std::vector<void*>& set : sets) {
      for (const std::int64_t size : bytes) set.push_back(take(inputs_.get(), next_input_, size));
    }
    indices_.clear();
    for (const IndexArgument& argument : workload.indices()) {
      const std::vector<std::int32_t> values = values_of(argument);
      void* const address = indices_.emplace_back(rig_->allocate(bytes[argument.position])).get();
      rig_->copy(address, values.data(), bytes[argument.position]);
      for (std::vector<void*>& set : sets) set[argument.position] = address;
    }
    return sets;
  }

  std::unique_ptr<target::Rig> rig_;
  std::shared_ptr<void> inputs_;
  std::shared_ptr<void> results_;
  std::shared_ptr<void> workspace_;
  std::vector<std::shared_ptr<void>> indices_;
  std::int64_t next_input_ = 0;
  std::optional<bool> holds_f64_;
};

}  // namespace

void collect(const std::vector<Sample>& samples) {
  const gpu::Gpu gpu = cuda::gpu_of(0);
  // Later problems compile while earlier ones are timed.
  std::vector<std::promise<std::vector<Timed>>> fields(samples.size());
  const std::jthread compiler([&] {
    run_side_by_side(
        samples.size(), std::max(std::thread::hardware_concurrency(), 2U) - 1, [&](std::size_t index) {
          try {
            fields[index].set_value(compiled_field(samples[index].workload, gpu, index));
          } catch (const std::exception& error) {
            std::cerr << "left out: " << line_of(samples[index].workload) << error.what() << '\n';
            fields[index].set_value({});
          }
        });
  });

  std::cout << line_of(gpu);
  Bench bench;
  for (std::size_t index = 0; index < samples.size(); ++index) {
    const std::vector<Timed> field = fields[index].get_future().get();
    if (field.empty()) continue;
    const std::vector<double> microseconds = bench.microseconds(samples[index].workload, field);
    std::cout << line_of(samples[index].workload);
    for (std::size_t rank = 0; rank < field.size(); ++rank)
      std::cout << line_of(Timing{microseconds[rank], field[rank].config});
    std::cout << std::flush;
  }
}

}  // namespace fusemm::cost_model
