#include "gpu/plan/pipeline_planner.hpp"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>

#include "core/integers.hpp"
#include "gpu/plan/candidates.hpp"
#include "gpu/plan/derive.hpp"
#include "gpu/plan/early_loads.hpp"
#include "gpu/plan/invariance.hpp"
#include "gpu/plan/joining.hpp"
#include "gpu/plan/partial_sums.hpp"
#include "gpu/plan/ranking.hpp"
#include "gpu/plan/work.hpp"
#include "lower/axes.hpp"

namespace fusemm::gpu {
namespace {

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

class PipelinePlanner {
 public:
  /// With `leaves_sums`, a sum that later epilogues can add gets no fold kernel.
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
      adopt(plan_joinable(works, pins, 0));
    }
    mark_early_loads(problem_, plan_);
    return std::move(plan_);
  }

 private:
  /// Calls use(setting) with no scratch allocated, so that each candidate starts afresh. `taken` counts the
  /// scratch buffers of earlier steps that are planned but not yet adopted.
  template <class Use>
  auto with_setting(std::size_t taken, Use use) const {
    Memory memory(problem_, static_cast<int>(plan_.pipeline.temporary_offsets.size() + taken), unfolded_);
    return use(Setting{plan_.gpu, memory, options_.precision, options_.max_sms, options_.batch_invariant});
  }

  [[nodiscard]] Config pins_for(const Work& work, Config chosen) const {
    const Config pinned = pinned_by(options_, work);
    if (options_.batch_invariant)
      chosen = with_setting(
          0, [&](const Setting& setting) { return with_invariant_order(chosen, pinned, work, setting); });
    return overridden(chosen, pinned);
  }

  /// Plans steps that may share a kernel: all in one, or with the first apart, whichever is faster.
  [[nodiscard]] Ranking plan_joinable(std::span<const Work> works, std::span<const Config> pins,
                                      std::size_t taken) const {
    Ranking best = plan_step(works.front(), pins.front(), taken);
    if (works.size() == 1) return best;
    best.append(
        plan_joinable(works.subspan(1), pins.subspan(1), taken + best.steps.front().scratch_bytes.size()));
    if (options_.strategy == Strategy::naive) return best;
    for (const auto plan_joined : {&PipelinePlanner::plan_side_by_side, &PipelinePlanner::plan_in_sequence}) {
      try {
        Ranking joined = (this->*plan_joined)(works, pins, taken);
        if (call_ns(joined.steps) < call_ns(best.steps)) best = std::move(joined);
      } catch (const Rejection&) {
        continue;
      }
    }
    return best;
  }

  /// One sibling after the other, each on the whole GPU. Each takes its best candidate whose blocks are like
  /// those of the largest sibling's best.
  [[nodiscard]] Ranking plan_in_sequence(std::span<const Work> works, std::span<const Config> pins,
                                         std::size_t taken) const {
    require(works.front().step.product && options_.max_sms == 0,
            "siblings would take more SMs than they may");
    const std::size_t largest = largest_sibling(works);
    const Ranking reference = plan_step(works[largest], pins[largest], taken);
    Ranking joined;
    for (std::size_t index = 0; index < works.size(); ++index) {
      joined.append(plan_product(works[index], pins[index], taken, &reference.steps.front()));
      taken += joined.steps.back().scratch_bytes.size();
    }
    join_in_sequence(joined.steps, plan_.gpu);
    return joined;
  }

  /// All siblings at once, each on its share of the SMs, after the prologue if there is one.
  [[nodiscard]] Ranking plan_side_by_side(std::span<const Work> works, std::span<const Config> pins,
                                          std::size_t taken) const {
    const Work* const prologue = works.front().step.product ? nullptr : works.data();
    // Every cluster reads all of a prologue's rows.
    constexpr std::int64_t kLargestPrologue = 1 << 19;
    require(prologue == nullptr || elements_of(prologue->step) <= kLargestPrologue,
            "its prologue is too large");
    const std::span siblings = works.subspan(prologue != nullptr ? 1 : 0);
    pins = pins.last(siblings.size());
    return best_of(
        with_setting(taken,
                     [&](const Setting& setting) { return list_joined_candidates(siblings, pins, setting); }),
        works.size(), [&](const Config& config) {
          return with_setting(taken, [&](const Setting& setting) {
            return derive_joined(prologue, siblings, pins, config, setting);
          });
        });
  }

  [[nodiscard]] Ranking plan_step(const Work& work, const Config& pinned, std::size_t taken) const {
    if (!work.step.product)
      return {{with_setting(taken, [&](const Setting& setting) { return derive_pointwise(work, setting); })},
              {{}}};
    if (options_.strategy == Strategy::naive) {
      require(options_.config == Config{}, "the naive strategy has no choices to pin");
      return {{with_setting(taken, [&](const Setting& setting) { return derive_naive(work, setting); })},
              {{}}};
    }
    return plan_product(work, pinned, taken, nullptr);
  }

  [[nodiscard]] Ranking plan_product(const Work& work, const Config& pinned, std::size_t taken,
                                     const StepPlan* sibling) const {
    return best_of(
        with_setting(taken, [&](const Setting& setting) { return list_candidates(work, pinned, setting); }),
        1, [&](const Config& config) {
          StepPlan plan = with_setting(
              taken, [&](const Setting& setting) { return derive_product(work, config, setting); });
          if (sibling != nullptr) require_alike(*sibling, plan);
          return std::vector{std::move(plan)};
        });
  }

  /// Adds the steps to the plan, and places their scratch. The next kernel reuses that memory, unless it
  /// holds partial sums for a later epilogue.
  void adopt(Ranking ranking) {
    lower::Pipeline& pipeline = plan_.pipeline;
    bool is_kept = false;
    std::int64_t offset = scratch_start_;
    for (StepPlan& step : ranking.steps) {
      for (const Launch& launch : step.launches) {
        for (std::size_t index = 0; index < launch.folds.size() && launch.work->leaves_sums; ++index) {
          unfolded_[launch.work->step.reductions[index].target.buffer.index] =
              launch.folds[index].unfolded.value();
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

}  // namespace

GpuPlan plan_pipeline(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                      const lower::Pipeline& pipeline, std::span<const Config> choices) {
  GpuPlan folded = PipelinePlanner(problem, options, gpu, pipeline, false).plan(choices);
  if (options.batch_invariant ||
      std::ranges::none_of(pipeline.steps, std::bind_front(can_leave_sums, std::cref(pipeline))))
    return folded;
  // Without the folds, if the epilogues can add the partial sums and that is no slower.
  try {
    GpuPlan unfolded = PipelinePlanner(problem, options, gpu, pipeline, true).plan(choices);
    return call_ns(unfolded.steps) <= call_ns(folded.steps) ? unfolded : folded;
  } catch (const Rejection&) {
    return folded;
  }
}

}  // namespace fusemm::gpu
