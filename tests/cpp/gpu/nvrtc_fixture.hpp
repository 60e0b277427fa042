#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "fusemm/error.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/cuda/nvrtc.hpp"
#include "gpu/plan/joining.hpp"

namespace fusemm::test {

/// Skips its tests where there is no NVRTC.
class WithNvrtc : public testing::Test {
 protected:
  void SetUp() override {
    try {
      cuda::nvrtc_info();
    } catch (const Unsupported& missing) {
      GTEST_SKIP() << missing.what();
    }
  }
};

/// Each kernel of the plan for a typical GPU of that capability.
inline std::vector<cuda::Compiled> compile_plan(const lower::Problem& problem, int capability,
                                                const Options& options = {}) {
  std::vector<cuda::Compiled> modules;
  const gpu::GpuPlan plan = gpu::make_plan(problem, options, gpu::typical_gpu(capability));
  for (const gpu::JoinedLaunches& kernel : gpu::kernels_of(plan))
    modules.push_back(cuda::compile(gpu::source_of(kernel), capability));
  return modules;
}

}  // namespace fusemm::test
