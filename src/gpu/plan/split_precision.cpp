#include "gpu/plan/split_precision.hpp"

#include "gpu/plan/cost.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/axes.hpp"

namespace fusemm::gpu {
namespace {

/// A rough estimate is enough, since the planner then ranks the lowering against the one that splits nothing.
bool gains_by_splitting(const Gpu& gpu, const lower::Step& step) {
  constexpr double kShareOfPeak = 0.7;
  constexpr double kProducts = 3;
  /// Over each operand: to find the rows' largest elements, to split them, and to write the parts.
  constexpr double kPasses = 3;
  constexpr double kLaunches = 10;
  const double multiply_adds = real(elements_of(step)) * step.product->panels() * real(step.product->k());
  const auto multiplying_ns = [&](double rate) {
    return multiply_adds / (kShareOfPeak * rate * gpu.sms * gpu.cycles_per_ns);
  };
  double bytes = 0;
  for_each_access(*step.product, [&](const lower::Access& panel, bool) { bytes += distinct_bytes(panel); });
  const double splitting_ns = kPasses * bytes / gpu.memory_bytes_per_ns + kLaunches * gpu.costs.plain_launch;
  return splitting_ns + kProducts * multiplying_ns(gpu.tensor_rate) < multiplying_ns(gpu.f32_rate);
}

}  // namespace

std::function<bool(const lower::Step&)> splitting_rule(const Gpu& gpu, const Options& options) {
  const bool is_free = options.strategy == Strategy::automatic || options.strategy == Strategy::autotune;
  // Not under batch_invariant: one row can send all to the strict fallback, which would change their bits.
  if (options.precision != Precision::split || !is_free || options.batch_invariant || !gpu.has_mma())
    return nullptr;
  if (!options.config.mainloop) return std::bind_front(gains_by_splitting, gpu);
  const bool pins_tensor_cores =
      options.config.mainloop == Mainloop::wgmma || options.config.mainloop == Mainloop::mma;
  return [=](const lower::Step& /*step*/) { return pins_tensor_cores; };
}

}  // namespace fusemm::gpu
