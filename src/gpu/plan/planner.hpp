// From a problem and a GPU to kernels: list the candidates, derive or reject each, and rank them by cost.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fusemm/options.hpp"
#include "fusemm/plan.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"
#include "lower/lower.hpp"
#include "target/kernel.hpp"

namespace fusemm::gpu {

/// One way to run a step.
struct StepPlan {
  Config config;                 ///< Every choice; none if the step has no product.
  std::vector<Launch> launches;  ///< Packs, the step itself, then a skew's edges or a K split's sum.
  std::vector<std::int64_t> scratch_bytes;  ///< Of the temporaries that only these launches use.
  double estimate_ns = 0;
};

/// A candidate that was not chosen.
struct Verdict {
  Config config;
  double estimate_ns = 0;
  std::string rejection;  ///< Empty if it could have run.
};

/// A lowering that was not chosen.
struct LoweringVerdict {
  std::size_t steps = 0;
  double estimate_ns = 0;  ///< 0 if it could not have run.
};

struct GpuPlan {
  Gpu gpu;
  /// The lowered steps. Its temporaries and its workspace include every step's scratch.
  lower::Pipeline pipeline;
  std::vector<StepPlan> steps;
  /// For each step, fastest first and the rejected last.
  std::vector<std::vector<Verdict>> others;
  std::vector<LoweringVerdict> other_lowerings;
};

inline bool is_fallback(const lower::Step& step) { return step.product && step.product->is_fallback; }

/// A step that repeats another takes that one's config. A fallback is neither pinned nor tuned.
inline bool has_own_choice(const lower::Step& step) {
  return step.product && !step.original && !is_fallback(step);
}

/// One Config for each such step, in order.
using target::Choices;

lower::Limits limits_for(const Gpu& gpu, const Options& options);

/// Of all lowerings and candidates, the plan with the lowest estimate that keeps to `options`, and to
/// `choices` if there are any. Throws Unsupported with the reasons if there is none.
GpuPlan make_plan(const lower::Problem& problem, const Options& options, const Gpu& gpu,
                  std::span<const Config> choices = {});

/// Whether it has several kernels, which are so short that the host's time to launch them counts.
bool is_bound_by_launches(const GpuPlan& plan);

target::CallEstimate estimate_of(const GpuPlan& plan);

Choices choices_of(const GpuPlan& plan);

/// What autotuning should time at `level`, starting with the plan's own choices. Some may not fit.
std::vector<Choices> alternatives(const GpuPlan& plan, const Options& options, int level);

/// All but the source.
Plan describe(const GpuPlan& plan, const ir::Graph& graph);

}  // namespace fusemm::gpu
