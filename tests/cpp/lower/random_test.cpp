#include <gtest/gtest.h>

#include <algorithm>

#include "lower/pipeline.hpp"
#include "support/oracle.hpp"
#include "support/random_graph.hpp"

namespace fusemm::test {
namespace {

/// --gtest_random_seed=N tries other graphs.
std::int64_t first_seed() { return std::int64_t{GTEST_FLAG_GET(random_seed)} << 20; }

bool has_segments(const lower::Step& step) { return step.product && step.product->segments.size() > 1; }

bool inverts(const lower::Step& step) { return step.inversion.has_value(); }

void check_random_graphs(int count, const GraphSize& size) {
  int with_segments = 0;
  int with_groups = 0;
  int with_inversions = 0;
  for (std::int64_t seed = first_seed(); seed < first_seed() + count; ++seed) {
    Random random(seed);
    const Call call(random_graph(random, size), random, Strides::random);
    const lower::Capabilities capabilities{.row_span = random.pick({256, 256, 8, 0}),
                                           .panels = random.pick({2, 2, 2, 1}),
                                           .segments = random.pick({lower::kMostSegments, 2}),
                                           .gathers_operands = !random.one_in(4),
                                           .long_row_span = random.pick({0, 1024}),
                                           .joins_steps = true,
                                           .is_batch_invariant = random.one_in(5)};
    for (const lower::Pipeline& pipeline : lower::lowerings(call.problem(), capabilities)) {
      ASSERT_EQ(first_fault(pipeline, capabilities, call), "")
          << "seed " << seed << " without " << pipeline.omitted;
      with_segments += std::ranges::any_of(pipeline.steps, has_segments) ? 1 : 0;
      with_groups += std::ranges::any_of(pipeline.steps, lower::groups_of) ? 1 : 0;
      with_inversions += std::ranges::any_of(pipeline.steps, inverts) ? 1 : 0;
    }
  }
  EXPECT_GT(std::min({with_segments, with_groups, with_inversions}), count / 20);
}

TEST(RandomGraphs, ShortOnesMatchTheOracle) {
  check_random_graphs(2000, {.operations = 6, .extent = 6, .elements = 128});
}
TEST(RandomGraphs, LongOnesMatchTheOracle) {
  check_random_graphs(500, {.operations = 30, .extent = 6, .elements = 128});
}
TEST(RandomGraphs, WideOnesMatchTheOracle) {
  check_random_graphs(300, {.operations = 6, .extent = 12, .elements = 1024});
}

// The oracle knows of no roundings between steps, so only wider graphs are held against it.
TEST(RandomGraphs, KeptIntermediatesMatchTheOracle) {
  const auto has_16_bits = [](const ir::Node& node) {
    return node.dtype == DType::f16 || node.dtype == DType::bf16;
  };
  int compared = 0;
  for (std::int64_t seed = first_seed(); seed < first_seed() + 1500; ++seed) {
    Random random(seed);
    const Call call(random_graph(random, {.operations = random.pick({6, 20}), .extent = 6, .elements = 128}),
                    random);
    const lower::Capabilities capabilities{.row_span = random.pick({256, 3, 0}),
                                           .long_row_span = random.pick({0, 1024}),
                                           .moves_norms = true,
                                           .rounds_intermediates = true};
    const lower::Pipeline pipeline = lower::lower(call.problem(), capabilities);
    check_pipeline(pipeline, capabilities);
    if (std::ranges::any_of(call.graph.nodes, has_16_bits)) continue;
    ASSERT_EQ(first_fault(pipeline, capabilities, call), "") << "seed " << seed;
    ++compared;
  }
  EXPECT_GT(compared, 100);
}

TEST(RandomGraphs, TransposedStepsGiveTheSameResults) {
  const lower::Capabilities capabilities{.row_span = 0};
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const Call call(random_graph(random, {.elements = 128}), random, Strides::random);
    lower::Pipeline pipeline = lower::lower(call.problem(), capabilities);
    for (lower::Step& step : pipeline.steps) step = step.inversion ? step : lower::transposed(step);
    ASSERT_EQ(first_fault(pipeline, capabilities, call), "") << "seed " << seed;
  }
}

TEST(RandomGraphs, TheChecksCatchAReversedStore) {
  int caught = 0;
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const Call call(random_graph(random, {.operations = 3, .elements = 128}), random);
    lower::Pipeline pipeline = lower::lower(call.problem(), {});
    for (lower::Step& step : pipeline.steps) {
      for (lower::Store& store : step.stores) {
        for (lower::Digit& digit : store.target.map.column) {
          store.target.map.offset += digit.stride * (digit.extent - 1);
          digit.stride = -digit.stride;
        }
      }
    }
    caught += first_fault(pipeline, {}, call).empty() ? 0 : 1;
  }
  EXPECT_GT(caught, 60);
}

TEST(RandomGraphs, TheOracleIsSureOfMostElements) {
  std::int64_t all = 0;
  std::int64_t sure = 0;
  for (int seed = 0; seed < 300; ++seed) {
    Random random(seed);
    const Call call(random_graph(random, {.elements = 128}), random);
    for (const auto& result : expected_results(call.graph, call.arguments, call.scalars)) {
      all += std::ssize(result);
      for (const Estimate& element : result) sure += element.error < 0.01 ? 1 : 0;
    }
  }
  EXPECT_GT(sure, all * 9 / 10);
}

}  // namespace
}  // namespace fusemm::test
