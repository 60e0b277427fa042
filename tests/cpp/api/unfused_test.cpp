// Which of fusemm and a compiler with the vendor's products the estimates favour.
#include "api/unfused.hpp"

#include <gtest/gtest.h>

#include "gpu/plan/planner.hpp"
#include "support/text_graph.hpp"

namespace fusemm::test {
namespace {

/// The fused time over the unfused one.
double relative_time(std::int64_t rows, int capability) {
  const auto estimate = [&](const lower::Problem& problem) {
    return gpu::estimate_of(gpu::make_plan(problem, {}, gpu::typical_gpu(capability)));
  };
  lower::Problem problem{graph_of("return gelu(A @ mT(B))", {{rows, 4096}, {4096, 4096}}, DType::bf16)};
  problem.arguments.assign(2, {contiguous_strides({rows, 4096})});
  problem.results.push_back({contiguous_strides({rows, 4096})});
  const target::CallEstimate fused = estimate(problem);
  return fused.ns / api::unfused_ns(problem.graph, fused.rates,
                                    [&](const lower::Problem& bare) { return estimate(bare).ns; });
}

TEST(UnfusedEstimate, IsHigherWhereAMainLoopHasTheTensorCores) {
  for (const int capability : {80, 90}) {
    for (const std::int64_t rows : {4, 8192}) EXPECT_LT(relative_time(rows, capability), 1);
  }
}

TEST(UnfusedEstimate, IsLowerOnBlackwellForLargeProductsAlone) {
  EXPECT_GT(relative_time(8192, 100), 2);
  EXPECT_LT(relative_time(4, 100), 1.15);
}

}  // namespace
}  // namespace fusemm::test
