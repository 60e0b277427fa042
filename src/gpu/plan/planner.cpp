#include "gpu/plan/planner.hpp"

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <utility>

#include "core/integers.hpp"
#include "fusemm/error.hpp"
#include "gpu/plan/candidates.hpp"
#include "gpu/plan/derive.hpp"
#include "gpu/plan/invariance.hpp"
#include "gpu/plan/joining.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/splitting.hpp"
#include "gpu/plan/work.hpp"
#include "lower/axes.hpp"

namespace fusemm::gpu {
namespace {

/// A compile costs a second, so an uncommon candidate must gain enough to be worth one. With stream-K it
/// takes half as long again.
double handicapped(double estimate_ns, const Candidate& candidate) {
  if (candidate.is_common) return estimate_ns;
  return estimate_ns * (candidate.config.stream_k == true ? 1.025 : 1.01) + 150;
}

/// Siblings run at once.
double device_ns(std::span<const StepPlan> steps) {
  double total = 0;
  for (const StepPlan& step : steps)
    total += step.launches.front().joint == lower::Joint::sibling ? 0 : step.estimate_ns;
  return total;
}

int kernels_in(std::span<const StepPlan> steps) {
  int kernels = 0;
  for (const StepPlan& step : steps) {
    for (const Launch& launch : step.launches) kernels += launch.kernels();
  }
  return kernels;
}

/// A fallback seldom runs.
double usual_ns(std::span<const StepPlan> steps) {
  double total = device_ns(steps);
  for (const StepPlan& step : steps)
    total -= is_fallback(step.launches.front().work->step) ? step.estimate_ns : 0;
  return total;
}

constexpr double kHostLaunchNs = 3000;

/// With the host's time for each launch, which decides between kernels that are short.
double call_ns(std::span<const StepPlan> steps) {
  return usual_ns(steps) + kHostLaunchNs * kernels_in(steps);
}

/// Each different reason once.
std::string reasons_of(const std::vector<Verdict>& verdicts) {
  constexpr std::size_t kMostReasons = 6;
  std::vector<std::string> reasons;
  std::string listed;
  for (const Verdict& verdict : verdicts) {
    if (std::find(reasons.begin(), reasons.end(), verdict.rejection) != reasons.end()) continue;
    if (reasons.size() == kMostReasons) break;
    reasons.push_back(verdict.rejection);
    listed += text("\n  {}: {}", to_string(verdict.config), verdict.rejection);
  }
  return listed;
}

Config pinned_by(const Options& options, const Work& work) {
  Config pinned = options.config;
  if (options.strategy != Strategy::residue_first) return pinned;
  const DType dtype = work.dtype();
  require(dtype == DType::f16 || dtype == DType::bf16, "residue_first takes f16 or bf16 operands, not {}",
          to_string(dtype));
  require(pinned.mainloop.value_or(Mainloop::mma) == Mainloop::mma, "residue_first runs on the mma loop");
  pinned.mainloop = Mainloop::mma;
  return pinned;
}

/// Plans for steps that follow one another, and the candidates that each has beaten.
struct Ranking {
  std::vector<StepPlan> steps;
  std::vector<std::vector<Verdict>> others;

  void append(Ranking later) {
    std::ranges::move(later.steps, std::back_inserter(steps));
    std::ranges::move(later.others, std::back_inserter(others));
  }
};

/// derive(config) gives the plans of `count` steps, and throws a Rejection if there are none.
template <class Derive>
Ranking best_of(const std::vector<Candidate>& candidates, std::size_t count, Derive derive) {
  Ranking best{.others = std::vector<std::vector<Verdict>>(count)};
  double best_score = 0;
  for (const Candidate& candidate : candidates) {
    try {
      std::vector<StepPlan> plans = derive(candidate.config);
      const double estimate = device_ns(plans);
      for (std::size_t step = 0; step < count; ++step)
        best.others[step].push_back({plans[step].config, estimate});
      const double score = handicapped(estimate, candidate);
      if (!best.steps.empty() && score >= best_score) continue;
      best.steps = std::move(plans);
      best_score = score;
    } catch (Rejection& rejection) {
      best.others.back().push_back({candidate.config, 0, std::move(rejection.reason)});
    }
  }
  if (best.steps.empty()) throw Rejection{"every candidate was rejected:" + reasons_of(best.others.back())};
  for (std::size_t step = 0; step < count; ++step) {
    std::vector<Verdict>& verdicts = best.others[step];
    std::erase_if(verdicts,
                  [&](const Verdict& verdict) { return verdict.config == best.steps[step].config; });
    std::ranges::stable_sort(verdicts, {}, [](const Verdict& verdict) {
      return std::pair(!verdict.rejection.empty(), verdict.estimate_ns);
    });
  }
  return best;
}

class PipelinePlanner {
 public:
  /// With `leaves_sums`, no kernel folds the sums that an epilogue can.
  PipelinePlanner(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  lower::Pipeline pipeline, bool leaves_sums)
      : problem_(problem), options_(options), plan_{gpu, std::move(pipeline)}, leaves_sums_(leaves_sums) {}

  GpuPlan plan(std::span<const Config> choices) && {
    const lower::Pipeline& pipeline = plan_.pipeline;
    const auto products = std::ranges::count_if(pipeline.steps, has_own_choice);
    require(choices.empty() || std::ssize(choices) == products, "{} configs were given for {} products",
            choices.size(), products);

    scratch_start_ = pipeline.workspace_bytes;
    while (plan_.steps.size() < pipeline.steps.size()) {
      std::vector<Work> works;
      std::vector<Config> pins;
      for (const lower::Step& step :
           lower::leading_joined(std::span(pipeline.steps).subspan(plan_.steps.size()))) {
        Work& work = works.emplace_back(work_of(step));
        work.leaves_sums = leaves_sums_ && can_leave_sums(pipeline, step);
        if (step.original) {
          pins.push_back(plan_.steps[*step.original].config);
          continue;
        }
        const bool is_chosen = has_own_choice(step) && !choices.empty();
        pins.push_back(has_own_choice(step) ? pins_for(work, is_chosen ? choices.front() : Config{})
                                            : Config{});
        if (is_chosen) choices = choices.subspan(1);
      }
      adopt(plan_run(works, pins, 0));
    }
    mark_early_loads(problem_, plan_);
    return std::move(plan_);
  }

 private:
  /// Calls `use` with a setting whose scratch is empty, and comes after that of `earlier`.
  template <class Use>
  auto afresh(std::size_t earlier, Use use) const {
    Memory memory(problem_, static_cast<int>(plan_.pipeline.temporary_offsets.size() + earlier), unfolded_);
    return use(Setting{plan_.gpu, memory, options_.precision, options_.max_sms, options_.batch_invariant});
  }

  [[nodiscard]] Config pins_for(const Work& work, Config chosen) const {
    const Config pinned = pinned_by(options_, work);
    if (options_.batch_invariant)
      chosen = afresh(
          0, [&](const Setting& setting) { return with_invariant_order(chosen, pinned, work, setting); });
    return overridden(chosen, pinned);
  }

  /// Steps that may be one kernel: as that, or with the first apart, whichever is faster.
  [[nodiscard]] Ranking plan_run(std::span<const Work> works, std::span<const Config> pins,
                                 std::size_t scratch) const {
    Ranking best = plan_step(works.front(), pins.front(), scratch);
    if (works.size() == 1) return best;
    best.append(
        plan_run(works.subspan(1), pins.subspan(1), scratch + best.steps.front().scratch_bytes.size()));
    if (options_.strategy == Strategy::naive) return best;
    for (const auto plan_joined : {&PipelinePlanner::plan_side_by_side, &PipelinePlanner::plan_queued}) {
      try {
        Ranking joined = (this->*plan_joined)(works, pins, scratch);
        if (call_ns(joined.steps) < call_ns(best.steps)) best = std::move(joined);
      } catch (const Rejection&) {
        continue;
      }
    }
    return best;
  }

  /// Each sibling's best plan for the whole GPU, of those that are like the widest one's.
  [[nodiscard]] Ranking plan_queued(std::span<const Work> works, std::span<const Config> pins,
                                    std::size_t scratch) const {
    require(works.front().step.product && options_.max_sms == 0,
            "siblings would take more SMs than they may");
    const std::size_t widest = widest_of(works);
    const Ranking model = plan_step(works[widest], pins[widest], scratch);
    Ranking queued;
    for (std::size_t index = 0; index < works.size(); ++index) {
      queued.append(plan_product(works[index], pins[index], scratch, &model.steps.front()));
      scratch += queued.steps.back().scratch_bytes.size();
    }
    queue_up(queued.steps, plan_.gpu);
    return queued;
  }

  [[nodiscard]] Ranking plan_side_by_side(std::span<const Work> works, std::span<const Config> pins,
                                          std::size_t scratch) const {
    const Work* const prologue = works.front().step.product ? nullptr : works.data();
    // Every cluster reads all of a prologue's rows.
    constexpr std::int64_t kLargestPrologue = 1 << 19;
    require(prologue == nullptr || elements_of(prologue->step) <= kLargestPrologue,
            "its prologue is too large");
    const std::span siblings = works.subspan(prologue != nullptr ? 1 : 0);
    pins = pins.last(siblings.size());
    return best_of(
        afresh(scratch,
               [&](const Setting& setting) { return list_joined_candidates(siblings, pins, setting); }),
        works.size(), [&](const Config& config) {
          return afresh(scratch, [&](const Setting& setting) {
            return derive_joined(prologue, siblings, pins, config, setting);
          });
        });
  }

  [[nodiscard]] Ranking plan_step(const Work& work, const Config& pinned, std::size_t scratch) const {
    if (!work.step.product)
      return {{afresh(scratch, [&](const Setting& setting) { return derive_pointwise(work, setting); })},
              {{}}};
    if (options_.strategy == Strategy::naive) {
      require(options_.config == Config{}, "the naive strategy has no choices to pin");
      return {{afresh(scratch, [&](const Setting& setting) { return derive_naive(work, setting); })}, {{}}};
    }
    return plan_product(work, pinned, scratch, nullptr);
  }

  [[nodiscard]] Ranking plan_product(const Work& work, const Config& pinned, std::size_t scratch,
                                     const StepPlan* sibling) const {
    return best_of(
        afresh(scratch, [&](const Setting& setting) { return list_candidates(work, pinned, setting); }), 1,
        [&](const Config& config) {
          StepPlan plan =
              afresh(scratch, [&](const Setting& setting) { return derive_product(work, config, setting); });
          if (sibling != nullptr) require_alike(*sibling, plan);
          return std::vector{std::move(plan)};
        });
  }

  /// One kernel's scratch is free again when the next starts, unless it holds sums for that one.
  void adopt(Ranking ranking) {
    lower::Pipeline& pipeline = plan_.pipeline;
    bool is_kept = false;
    std::int64_t offset = scratch_start_;
    for (StepPlan& step : ranking.steps) {
      for (const Launch& launch : step.launches) {
        for (std::size_t index = 0; index < launch.folds.size() && launch.work->leaves_sums; ++index) {
          unfolded_[launch.work->step.reductions[index].target.buffer.index] =
              launch.folds[index].left.value();
          is_kept = true;
        }
      }
      if (step.launches.front().joint == lower::Joint::none) offset = scratch_start_;
      for (const std::int64_t bytes : step.scratch_bytes) {
        pipeline.temporary_offsets.push_back(offset);
        offset += round_up(bytes, lower::kWorkspaceAlignment);
      }
      pipeline.workspace_bytes = std::max(pipeline.workspace_bytes, offset);
      if (is_kept) scratch_start_ = offset;
      plan_.steps.push_back(std::move(step));
    }
    std::ranges::move(ranking.others, std::back_inserter(plan_.others));
  }

  const lower::Problem& problem_;
  const Options& options_;
  GpuPlan plan_;
  bool leaves_sums_;
  UnfoldedSums unfolded_;
  std::int64_t scratch_start_ = 0;
};

/// With sums left to the epilogues that read them, if those can take them and it is no slower.
GpuPlan plan_pipeline(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                      const lower::Pipeline& pipeline, std::span<const Config> choices) {
  GpuPlan folded = PipelinePlanner(problem, options, gpu, pipeline, false).plan(choices);
  if (options.batch_invariant ||
      std::ranges::none_of(pipeline.steps, std::bind_front(can_leave_sums, std::cref(pipeline))))
    return folded;
  try {
    GpuPlan left = PipelinePlanner(problem, options, gpu, pipeline, true).plan(choices);
    return call_ns(left.steps) <= call_ns(folded.steps) ? left : folded;
  } catch (const Rejection&) {
    return folded;
  }
}

}  // namespace

lower::Limits limits_for(const Gpu& gpu, const Options& options) {
  constexpr std::int64_t kLongestRow = 1 << 18;
  static_assert(lower::kMostSegments <= tile::kMostSegments);
  lower::Limits limits{.row_span = kWidestTile,
                       .decodes_loads = true,
                       .long_row_span = kLongestRow,
                       .moves_norms = true,
                       .halves_rows = true,
                       .shares_padded_operands = options.rounds_intermediates,
                       .takes_computed_codes = gpu.has_wgmma(),
                       .stores_row_values = true,
                       .quantizes_operands = gpu.has_wgmma() && options.precision == Precision::fp8,
                       .joins_steps = true,
                       .is_batch_invariant = options.batch_invariant,
                       .chunk_rows = options.chunk_rows,
                       .rounds_intermediates = options.rounds_intermediates,
                       .splits = splitting_rule(gpu, options)};
  if (options.strategy != Strategy::naive) limits.decodes = std::bind_front(decodes, gpu);
  return limits;
}

bool is_bound_by_launches(const GpuPlan& plan) {
  constexpr double kShortKernelNs = 20'000;
  const int kernels = kernels_in(plan.steps);
  return kernels > 1 && usual_ns(plan.steps) < kShortKernelNs * kernels;
}

target::CallEstimate estimate_of(const GpuPlan& plan) {
  const Gpu& gpu = plan.gpu;
  target::Rates rates{kHostLaunchNs + gpu.costs.plain_launch,
                      gpu.memory_bytes_per_ns * gpu.costs.memory_efficiency,
                      gpu.f32_rate * gpu.sms * gpu.cycles_per_ns};
  if (gpu.has_foreign_tensor_cores())
    rates.library_lead = [](DType dtype) { return dtype == DType::f64 ? 1.0 : 4.0; };
  return {call_ns(plan.steps), rates};
}

GpuPlan make_plan(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  std::span<const Config> choices) {
  // Less fusion means more kernels to compile and more memory, so it must gain clearly.
  constexpr double kLeastGain = 1.15;
  // Whoever pins a kernel means the most fused one that it can be. Estimates follow the number of rows.
  const bool is_pinned = !choices.empty() || options.batch_invariant || options.config != Config{} ||
                         options.strategy == Strategy::naive || options.strategy == Strategy::residue_first;
  std::optional<GpuPlan> best;
  std::vector<LoweringVerdict> verdicts;
  std::size_t chosen = 0;
  std::string reason;
  const std::vector<lower::Pipeline> pipelines = lower::lowerings(problem, limits_for(gpu, options));
  const bool has_fp8_lowering = std::ranges::any_of(
      pipelines, [](const lower::Pipeline& each) { return (each.omitted & lower::kFp8Operands) != 0; });
  for (const lower::Pipeline& pipeline : pipelines) {
    // A loop is there to save memory, whatever the time.
    if (best && (pipeline.omitted & (lower::kChunks | lower::kSlicedChains)) != 0) continue;
    LoweringVerdict& verdict = verdicts.emplace_back(LoweringVerdict{pipeline.steps.size()});
    try {
      GpuPlan plan = plan_pipeline(problem, options, gpu, pipeline, choices);
      verdict.estimate_ns = call_ns(plan.steps);
      // Among those with fp8 operands, the most fused often moves its work into an epilogue that nothing
      // hides.
      const bool quantizes = has_fp8_lowering && (pipeline.omitted & lower::kFp8Operands) == 0;
      const bool is_shorter = best && !has_fp8_lowering && pipeline.steps.size() < best->steps.size();
      const double gain = quantizes || is_shorter ? 1 : kLeastGain;
      if (best && verdict.estimate_ns * gain >= verdicts[chosen].estimate_ns) continue;
      best = std::move(plan);
      chosen = verdicts.size() - 1;
      if (is_pinned) break;
    } catch (Rejection& rejection) {
      reason = std::move(rejection.reason);
    }
  }
  if (!best) throw Unsupported(text("no kernel for {}: {}", gpu.name, reason));
  verdicts.erase(verdicts.begin() + static_cast<std::ptrdiff_t>(chosen));
  best->other_lowerings = std::move(verdicts);
  return std::move(*best);
}

}  // namespace fusemm::gpu
