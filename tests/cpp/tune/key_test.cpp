#include "tune/key.hpp"

#include <gtest/gtest.h>

#include "core/text.hpp"
#include "lower/lower.hpp"
#include "support/text_graph.hpp"

namespace fusemm::tune {
namespace {

std::string description_of(std::string_view results) {
  lower::Problem problem{test::graph_of(text("h = x @ w; return {}", results), {{8, 8}, {8, 8}}, DType::f16)};
  problem.arguments.assign(2, {.strides = {8, 1}});
  for (const ir::NodeId result : problem.graph.results)
    problem.results.push_back({contiguous_strides(problem.graph.nodes[result].shape)});
  return describe_problem(problem, lower::lower(problem, {}), Sizes::bucketed);
}

TEST(Key, LeavesOutWhatOnlyGradientsAndTheNumericalRulesAdd) {
  EXPECT_EQ(description_of("clamp(h, 0, 1)"), description_of("minimum(maximum(h, 0), 1)"));
  EXPECT_EQ(description_of("max(h, 1)"), description_of("amax(h, 1), argmax(h, 1)"));
  EXPECT_EQ(description_of("h ** 0 * h"), description_of("h"));
  EXPECT_EQ(description_of("log10(h)"), description_of("log(h) * 0.43"));
  EXPECT_EQ(description_of("isinf(h)"), description_of("abs(h) == 1"));
  EXPECT_NE(description_of("isinf(half(h))"), description_of("isinf(h)"));
}

}  // namespace
}  // namespace fusemm::tune
