#pragma once

#include <string>

#include "fusemm/error.hpp"
#include "gpu/model/replay.hpp"
#include "npu/model/replay.hpp"
#include "support/call.hpp"

namespace fusemm::test {

/// What the model finds. Empty if nothing.
template <class ChipPlan>
std::string fault_in(const lower::Problem& problem, const ChipPlan& plan, Call& call) {
  try {
    model::replay(problem, plan, {addresses_of(call.arguments), call.scalars, addresses_of(call.results)});
  } catch (const LaunchError& error) {
    return error.what();
  }
  return {};
}

/// That, or else the first difference from the oracle.
template <class ChipPlan>
std::string outcome_of(const ChipPlan& plan, Call call) {
  const std::string fault = fault_in(call.problem(), plan, call);
  return fault.empty() ? call.first_fault() : fault;
}

}  // namespace fusemm::test
