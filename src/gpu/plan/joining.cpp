#include "gpu/plan/joining.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/integers.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/derive.hpp"

namespace fusemm::gpu {
namespace {

/// Each sibling's share of the multiply-adds, with its columns rounded up to tiles of `width`.
std::vector<double> shares_of(std::span<const Work> siblings, int width) {
  std::vector<double> shares;
  for (const Work& work : siblings) {
    const lower::Step& step = work.step;
    shares.push_back(real(step.batches * step.rows) *
                     real(ceil_div(step.columns * step.product->panels(), width)) * real(work.k()));
  }
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share /= total;
  return shares;
}

/// Calls use(setting) for a part of the GPU, with `sms` SMs and that share of the memory's bandwidth.
template <class Use>
auto on_share(const Setting& whole, int sms, double share, Use use) {
  Gpu gpu = whole.gpu;
  gpu.sms = sms;
  gpu.memory_bytes_per_ns *= share;
  return use(
      Setting{gpu, whole.memory, whole.precision, whole.max_sms > 0 ? sms : 0, whole.is_batch_invariant});
}

/// The SMs of each sibling: whole clusters, and at least one. The largest sibling takes what is left.
std::vector<int> share_out_sms(const std::vector<double>& shares, std::size_t largest, int sms, int cluster) {
  std::vector<int> counts;
  counts.reserve(shares.size());
  for (const double share : shares)
    counts.push_back(std::max(static_cast<int>(std::lround(share * sms / cluster)), 1) * cluster);
  counts[largest] += sms - std::accumulate(counts.begin(), counts.end(), 0);
  require(counts[largest] >= cluster, "there are too few SMs to share out");
  return counts;
}

std::vector<StepPlan> derive_siblings(std::span<const Work> siblings, std::span<const Config> pinned,
                                      Config candidate, const Setting& setting) {
  const std::vector<double> shares = shares_of(siblings, (*candidate.tile)[1]);
  const std::vector<int> sms = share_out_sms(shares, largest_sibling(siblings), setting.sms(),
                                             (*candidate.cluster)[0] * (*candidate.cluster)[1]);
  std::vector<StepPlan> plans;
  double estimate = 0;
  for (std::size_t index = 0; index < siblings.size(); ++index) {
    Work work = siblings[index];
    work.left_share = shares[index];
    StepPlan& plan =
        plans.emplace_back(on_share(setting, sms[index], shares[index], [&](const Setting& share) {
          return derive_product(work, overridden(candidate, pinned[index]), share);
        }));
    candidate.warps = plan.config.warps;
    estimate = std::max(estimate, plan.estimate_ns);

    require(plan.launches.size() == 1, "a step of several kernels shares none");
    if (siblings.size() == 1) break;
    require_alike(plans.front(), plan);
    // Over several rounds, any error in the shares would add up.
    const tile::TileSchedule& schedule = plan.launches.front().grid.schedule;
    require(schedule.tiles <= schedule.workers, "side by side, a block takes one tile");
    if (index == 0) continue;
    plan.launches.front().joint = lower::Joint::sibling;
    plans[index - 1].scratch_bytes.clear();
  }
  for (StepPlan& plan : plans) plan.estimate_ns = estimate;
  return plans;
}

}  // namespace

std::size_t largest_sibling(std::span<const Work> siblings) {
  const std::vector<double> shares = shares_of(siblings, 1);
  return std::ranges::max_element(shares) - shares.begin();
}

void require_alike(const StepPlan& a, const StepPlan& b) {
  const auto outline = [](const StepPlan& plan) {
    const Launch& launch = plan.launches.front();
    require(plan.launches.size() == 1 && launch.fold_blocks == 0, "a step of several kernels shares none");
    return std::tuple(launch.loop, launch.threads, launch.cluster_blocks(), launch.shape.cluster_size(),
                      launch.promised_blocks, launch.loop->uses_tma ? launch.resident_blocks : 0);
  };
  require(outline(a) == outline(b), "the blocks of one kernel must be alike");
}

void join_in_sequence(std::span<StepPlan> siblings, const Gpu& gpu) {
  double estimate = siblings.front().estimate_ns;
  for (StepPlan& plan : siblings.subspan(1)) {
    plan.launches.front().joint = lower::Joint::sibling;
    estimate += plan.estimate_ns - gpu.costs.early_start;
  }
  for (StepPlan& plan : siblings) plan.estimate_ns = estimate;
}

std::vector<Candidate> list_joined_candidates(std::span<const Work> siblings, std::span<const Config> pinned,
                                              const Setting& setting) {
  const std::size_t largest = largest_sibling(siblings);
  const double share = shares_of(siblings, 1)[largest];
  return on_share(
      setting, std::max(static_cast<int>(share * setting.sms()), 1), share,
      [&](const Setting& part) { return list_candidates(siblings[largest], pinned[largest], part); });
}

std::vector<StepPlan> derive_joined(const Work* prologue, std::span<const Work> siblings,
                                    std::span<const Config> pinned, const Config& candidate,
                                    const Setting& setting) {
  if (prologue == nullptr) return derive_siblings(siblings, pinned, candidate, setting);
  // Shared memory for the prologue's row totals, with up to two blocks on an SM.
  constexpr int kReservedBytes = 1024;
  Gpu smaller = setting.gpu;
  smaller.block_shared_bytes -= kReservedBytes;
  std::vector<StepPlan> plans = derive_siblings(
      siblings, pinned, candidate,
      {smaller, setting.memory, setting.precision, setting.max_sms, setting.is_batch_invariant});
  int shared_bytes = 0;
  for (const StepPlan& plan : plans)
    shared_bytes = std::max(shared_bytes, plan.launches.front().shared_bytes);
  Launch& host = plans.front().launches.front();
  host.joint = lower::Joint::prologue;
  StepPlan first = derive_prologue(*prologue, host, shared_bytes, setting);
  // Every block runs the prologue, so it is paid again in each wave.
  int blocks = 0;
  for (const StepPlan& plan : plans) blocks += plan.launches.front().blocks();
  first.estimate_ns *= real(ceil_div(blocks, setting.sms() * host.resident_blocks));
  plans.insert(plans.begin(), std::move(first));
  return plans;
}

std::vector<JoinedLaunches> kernels_of(const GpuPlan& plan, bool joins) {
  std::vector<JoinedLaunches> kernels;
  for (const StepPlan& step : plan.steps) {
    for (const Launch& launch : step.launches) {
      if (!joins || launch.joint == lower::Joint::none) kernels.emplace_back();
      if (joins && launch.work->prologue_warps > 0) {
        kernels.back().prologue = &launch;
      } else {
        kernels.back().siblings.push_back(&launch);
      }
    }
  }
  return kernels;
}

}  // namespace fusemm::gpu
