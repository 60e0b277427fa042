// A finished plan: the launches of each step, and the candidates that lost.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fusemm/options.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"
#include "lower/step.hpp"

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
  /// For each step, the other candidates: fastest first, and the rejected last.
  std::vector<std::vector<Verdict>> others;
  std::vector<LoweringVerdict> other_lowerings;
};

/// Whether it is the strict f32 product that runs only if precision=split would be inexact.
inline bool is_fallback(const lower::Step& step) { return step.product && step.product->is_fallback; }

/// Whether a config can be pinned or tuned for the step. One that repeats another takes that one's config,
/// and a fallback takes the cost model's.
inline bool has_own_choice(const lower::Step& step) {
  return step.product && !step.original && !is_fallback(step);
}

}  // namespace fusemm::gpu
