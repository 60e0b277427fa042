// What a tuning result is filed under.
#pragma once

#include <cstdint>
#include <string>

#include "fusemm/options.hpp"
#include "lower/problem.hpp"
#include "lower/step.hpp"

namespace fusemm::tune {

struct RecordKey {
  std::string machine;
  std::string problem;
  std::string options;
};

/// The largest size that shares a tuning result with `size`.
std::int64_t bucket_of(std::int64_t size);

enum class Sizes : std::uint8_t { bucketed, exact };

/// The steps' sizes, types, layouts and operations. Names, constants and the order of arguments are left out,
/// so one program has one description in every language.
std::string describe_problem(const lower::Problem& problem, const lower::Pipeline& pipeline, Sizes sizes);

/// The options that change the candidates, except for the level.
std::string describe_options(const Options& options);

}  // namespace fusemm::tune
