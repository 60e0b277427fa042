// Tools for testing what lowering makes.
#pragma once

#include <string>

#include "lower/lower.hpp"
#include "support/call.hpp"

namespace fusemm::test {

/// Throws std::logic_error if a step breaks a rule of step.hpp, or the capabilities.
void check_pipeline(const lower::Pipeline& pipeline, const lower::Capabilities& capabilities);

/// Runs the steps one element at a time. Throws std::logic_error if one reads what is not an argument's
/// element or was not written by an earlier step, or if an element of a result is not written exactly once.
void run_pipeline(const lower::Pipeline& pipeline, Call& call);

/// Checks and runs, and compares with the oracle. Empty if all is well.
std::string first_fault(const lower::Pipeline& pipeline, const lower::Capabilities& capabilities, Call call);

void require(bool holds, const char* rule);

}  // namespace fusemm::test
