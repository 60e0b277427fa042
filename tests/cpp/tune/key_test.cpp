#include "tune/key.hpp"

#include <gmock/gmock.h>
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

/// Of all its lowerings.
std::vector<std::string> descriptions_with(std::string_view product, const QuantizedForm& form) {
  lower::Problem problem{test::graph_of(product, {{32, 512}, {512, 512}}, DType::f16)};
  problem.arguments = {{.strides = {512, 1}}, {.quantized = form}};
  problem.results = {{.strides = {512, 1}}};
  const lower::Capabilities capabilities{.decodes = [](const auto&, const auto&) { return true; },
                                         .decodes_loads = true};
  std::vector<std::string> descriptions;
  for (const lower::Pipeline& pipeline : lower::lowerings(problem, capabilities))
    descriptions.push_back(describe_problem(problem, pipeline, Sizes::bucketed));
  return descriptions;
}

TEST(Key, MatchesTheRecordsOfQuantizedProductsThatTheFirstReleaseStored) {
  for (const ScaleType scales : {ScaleType::f32, ScaleType::f16, ScaleType::ue8m0, ScaleType::ue4m3}) {
    const QuantizedForm form{CodeType::e2m1, {512, 512}, BlockShape::group(32), scales};
    EXPECT_THAT(descriptions_with("y = x @ transpose(w)", form),
                testing::Contains("32x512x512 f16/k/16 @ e2m1/32, stores f16/n/16"));
    EXPECT_THAT(
        descriptions_with("y = x @ w", form),
        testing::Contains(
            "16 of 32x512, loads e2m1/32*2, does equal floor*2 less maximum*2 mul*6 neg "
            "promote sub*4 where*3, stores f16/n/16; 32x512x512 f16/k/16 @ f16/k/16, stores f16/n/16"));
  }
}

}  // namespace
}  // namespace fusemm::tune
