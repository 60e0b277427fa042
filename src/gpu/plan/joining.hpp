// What lies between a plan's steps: kernels that several share, sums that none folds, and early starts.
#pragma once

#include <span>
#include <vector>

#include "gpu/plan/candidates.hpp"
#include "gpu/plan/planner.hpp"

namespace fusemm::gpu {

std::size_t widest_of(std::span<const Work> siblings);

/// Throws a Rejection unless the two can be siblings in one kernel.
void require_alike(const StepPlan& a, const StepPlan& b);

/// Makes one kernel of plans for the whole GPU. Each one's blocks start as those of the one before end.
void queue_up(std::span<StepPlan> siblings, const Gpu& gpu);

/// Those of the widest sibling, on its share of the GPU.
std::vector<Candidate> list_joined_candidates(std::span<const Work> siblings, std::span<const Config> pinned,
                                              const Setting& setting);

/// One kernel for the prologue, if there is one, and the siblings side by side. Gives a plan for each, of
/// which the last has all the scratch, and each sibling's the estimate of them all. Throws a Rejection if
/// they cannot share one.
std::vector<StepPlan> derive_joined(const Work* prologue, std::span<const Work> siblings,
                                    std::span<const Config> pinned, const Config& candidate,
                                    const Setting& setting);

/// Whether the step's reductions are all sums of rows that only the epilogues of later products read.
bool can_leave_sums(const lower::Pipeline& pipeline, const lower::Step& step);

/// Lets each kernel that starts early load an operand that the one before it cannot be writing.
void mark_early_loads(const lower::Problem& problem, GpuPlan& plan);

/// The plan's kernels, but for folds. Unless it `joins`, each launch is one.
std::vector<JoinedLaunches> kernels_of(const GpuPlan& plan, bool joins = true);

}  // namespace fusemm::gpu
