// One search for the fastest candidate.
#pragma once

#include <memory>

#include "target/kernel.hpp"
#include "tune/records.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

struct Tuned {
  std::shared_ptr<const target::Kernel> kernel;
  Record record;
};

/// Compiles the candidates, checks each against the cost model's choice, and times them. They read the call's
/// inputs, and write neither its results nor its workspace. The record comes back with no key.
///
/// Throws std::bad_alloc if scratch results do not fit, Interrupted, and whatever the cost model's choice
/// throws.
Tuned search(const Planner& planner, Rig& rig, const lower::Problem& problem, const Options& options,
             const target::Arguments& arguments);

}  // namespace fusemm::tune
