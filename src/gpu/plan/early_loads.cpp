#include "gpu/plan/early_loads.hpp"

#include <algorithm>

#include "gpu/plan/cost.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

/// An update is the only way for a call to write to an operand.
bool is_never_written(const lower::Problem& problem, const lower::Access& access) {
  return access.buffer.kind == lower::Buffer::Kind::argument &&
         std::ranges::count(problem.results, std::optional(access.buffer.index), &lower::Layout::updates) ==
             0;
}

/// The larger operand, unless the call writes it.
tile::OperandSide early_side(const lower::Problem& problem, const Launch& launch) {
  const lower::Segment& last = launch.work->segments().back();
  const auto bytes = [](const lower::Operand& operand) {
    return real(std::ssize(operand.panels)) * distinct_bytes(operand.panels.front());
  };
  const bool is_left = bytes(last.left) > bytes(last.right);
  bool is_safe = true;
  for_each_access(*launch.work->step.product, [&](const lower::Access& access, bool is_on_left) {
    is_safe &= is_on_left != is_left || is_never_written(problem, access);
  });
  return !is_safe ? tile::OperandSide::none : is_left ? tile::OperandSide::left : tile::OperandSide::right;
}

}  // namespace

void mark_early_loads(const lower::Problem& problem, GpuPlan& plan) {
  int kernels = 0;
  for (StepPlan& step : plan.steps) {
    for (Launch& launch : step.launches) {
      if (launch.joint == lower::Joint::none) ++kernels;
      // The kernel before a call's first is unknown, and may write anything.
      if (kernels > 1 && launch.shape.prefetches && launch.loop->uses_tma)
        launch.shape.early = early_side(problem, launch);
    }
  }
}

}  // namespace fusemm::gpu
