// A GPU starts a kernel while the one before it ends, which favours other plans than a lone run does. So a
// candidate is timed over several runs in a row, each on inputs of its own that the cache has not seen.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lower/problem.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

using InputSets = std::vector<std::vector<void*>>;

struct InputCopies {
  InputSets sets;  ///< The addresses for each run: first the caller's.
  std::vector<std::shared_ptr<void>> memory;
};

/// Makes no copies of inputs that are large, or have gaps that may not be read, or if there is no room.
InputCopies copy_inputs(Rig& rig, const lower::Problem& problem, std::span<void* const> tensors);

/// How many sets of inputs, of `bytes` each, the runs should go through.
std::int64_t sets_to_rotate(const Rig& rig, std::int64_t bytes);

/// Runs the kernel on each set, with the rest of `arguments`.
std::function<void()> run_over(Rig& rig, const target::Kernel& kernel, const target::Arguments& arguments,
                               InputSets sets);

}  // namespace fusemm::tune
