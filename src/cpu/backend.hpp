// The CPU back end.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/machine.hpp"
#include "fusemm/options.hpp"
#include "lower/lower.hpp"
#include "target/rig.hpp"

namespace fusemm::cpu {

/// With these, the most fused lowering always costs the CPU least.
lower::Capabilities capabilities_for(const Options& options);

/// Throws Unsupported if the options pin what the CPU cannot do.
std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem, const Options& options,
                                            const Machine& machine = this_machine());

/// What autotuning should time at options.level, the cost model's choice first. Each agrees with
/// options.config and is accepted by make_kernel, and each level's list starts with that of the level below.
/// Throws as make_kernel does.
std::vector<Config> tuning_candidates(const lower::Problem& problem, const Options& options,
                                      const Machine& machine = this_machine());

std::unique_ptr<target::Planner> make_planner();
std::unique_ptr<target::Rig> make_rig();

/// How many of a matrix's `lines` a Packed puts side by side, so that no call has to pack it again. With 1,
/// each line is contiguous along K.
std::int64_t packing_width(DType dtype, std::int64_t lines);

}  // namespace fusemm::cpu
