// One kernel for several steps: siblings, which are products with the same left operand, and a prologue,
// which normalises that operand.
#pragma once

#include <span>
#include <vector>

#include "gpu/plan/candidates.hpp"
#include "gpu/plan/plan.hpp"

namespace fusemm::gpu {

/// The one with the most multiply-adds.
std::size_t largest_sibling(std::span<const Work> siblings);

/// Throws a Rejection unless the two can be siblings in one kernel.
void require_alike(const StepPlan& a, const StepPlan& b);

/// Joins siblings that were each planned for the whole GPU. The blocks of each start as those of the one
/// before end.
void join_in_sequence(std::span<StepPlan> siblings, const Gpu& gpu);

/// The candidates of the largest sibling, on its share of the GPU.
std::vector<Candidate> list_joined_candidates(std::span<const Work> siblings, std::span<const Config> pinned,
                                              const Setting& setting);

/// One kernel for the prologue, if there is one, and the siblings side by side. Gives a plan for each step.
/// The last plan has the scratch of all, and every sibling's estimate is that of the slowest. Throws a
/// Rejection if they cannot share a kernel.
std::vector<StepPlan> derive_joined(const Work* prologue, std::span<const Work> siblings,
                                    std::span<const Config> pinned, const Config& candidate,
                                    const Setting& setting);

/// The plan's kernels, without the folds. If `joins` is false, each launch is a kernel of its own.
std::vector<JoinedLaunches> kernels_of(const GpuPlan& plan, bool joins = true);

}  // namespace fusemm::gpu
