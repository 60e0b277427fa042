// The sources of unusual plans compile. The model back end replays such plans, but never reads their sources.
#include <gtest/gtest.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "core/text.hpp"
#include "core/words.hpp"
#include "gpu/nvrtc_fixture.hpp"
#include "support/call.hpp"
#include "support/random_graph.hpp"
#include "support/text_graph.hpp"

namespace fusemm::test {
namespace {

class Sources : public WithNvrtc {
 protected:
  /// Gives the size of the binaries.
  static std::size_t compile(const Call& call, int capability, const Config& config = {}) {
    std::size_t bytes = 0;
    for (const cuda::Compiled& module : compile_plan(call.problem(), capability, {.config = config})) {
      bytes += module.binary.size();
    }
    return bytes;
  }

  /// --gtest_random_seed=N tries other cases.
  Random random_{static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed))};
};

TEST_F(Sources, OfRandomGraphsCompileForEachGeneration) {
  for (const int capability : {75, 80, 89, 90, 90, 100}) {
    const Call call(random_graph(random_, {.extent = 32}), random_, Strides::random);
    EXPECT_NO_THROW(compile(call, capability)) << list_nodes(call.graph);
  }
}

TEST_F(Sources, StoreEveryTypeOnTheOldestGpuAndThroughTma) {
  const std::string casts =
      join(std::array{"bool", "uint8", "int16", "int32", "int64", "e4m3", "e5m2", "f16", "bf16", "f64"}, ", ",
           [](std::string_view type) { return text("cast(H, {})", type); });
  // TMA cannot store rows of the odd length.
  for (const std::int64_t columns : {32, 31}) {
    const Call call(graph_of("H = A @ mT(B); return " + casts, {{40, 16}, {columns, 16}}, DType::f16),
                    random_);
    EXPECT_NO_THROW(compile(call, 90, {.mainloop = Mainloop::wgmma, .swap_operands = false}));
    EXPECT_NO_THROW(compile(call, 75));
  }
}

TEST_F(Sources, WrapNarrowIntegers) {
  const Call call(
      graph_of("H = A @ mT(B); return cast(H, uint8), log10(cast(H, int16) + 1), cast(H.long(), int8)",
               {{40, 32}, {32, 32}}, DType::i8),
      random_);
  for (const int capability : {75, 90}) EXPECT_NO_THROW(compile(call, capability));
}

TEST_F(Sources, MultiplyOneRowOfFp8) {
  const std::vector<Dims> shapes{{1, 1536}, {64, 1536}};
  lower::Problem problem{graph_of("A @ mT(B)", shapes, DType::bf16)};
  for (const Dims& shape : shapes) {
    problem.arguments.push_back({contiguous_strides(shape)});
    problem.arguments.back().quantized = {CodeType::e4m3, shape, parse_block_shape("row")};
  }
  problem.results.push_back({contiguous_strides(Dims{1, 64})});
  const Config config{.mainloop = Mainloop::gemv, .split_k = 1, .swap_operands = true};
  EXPECT_NO_THROW(compile_plan(problem, 90, {.config = config}));
}

TEST_F(Sources, HoldOneCopyOfALongProgram) {
  constexpr int kLinks = 600;
  std::string source = "H = cast(A @ B, f32)\n";
  for (int link = 0; link < kLinks; ++link) source += "H = sin(H) * C\n";
  const Call call(
      graph_of(source + "return softmax(H, axis=-1), H > 0", {{64, 64}, {64, 64}, {64, 64}}, DType::f16),
      random_);
  // Each of the three passes has the whole chain, and one sine takes over a thousand bytes.
  EXPECT_LT(compile(call, 90, {.mainloop = Mainloop::wgmma}), 3 * kLinks * 400);
}

TEST_F(Sources, CompileForChipsThatAreNewerThanTheCompiler) {
  const Call call(graph_of("A @ B", {{64, 64}, {64, 64}}, DType::f16), random_);
  for (const int capability : {103, 110, 121, 990}) EXPECT_GT(compile(call, capability), 1000) << capability;
}

TEST_F(Sources, StopCompilingOnAnInterrupt) {
  if (cuda::nvrtc_info().major == 12 && cuda::nvrtc_info().minor < 8) GTEST_SKIP() << "it cannot be stopped";
  const Call call(graph_of("A @ B", {{64, 64}, {64, 64}}, DType::f16), random_);
  set_interrupt_check([] { return 1; });
  EXPECT_THROW(compile(call, 90), Interrupted);
  set_interrupt_check(nullptr);
  EXPECT_GT(compile(call, 90), 1000);
}

TEST(Nvrtc, TakesTheNearestTargetThatRunsOnTheChip) {
  const cuda::NvrtcInfo compiler{"", 12, 8, {70, 75, 80, 86, 87, 89, 90, 100, 101, 120}};
  EXPECT_EQ(cuda::target_for(86, compiler), "sm_86");
  EXPECT_EQ(cuda::target_for(90, compiler), "sm_90a");
  EXPECT_EQ(cuda::target_for(103, compiler), "sm_100");
  EXPECT_EQ(cuda::target_for(121, compiler), "sm_120");
  EXPECT_EQ(cuda::target_for(110, compiler), "compute_100");
  EXPECT_EQ(cuda::target_for(120, {"", 12, 6, {80, 90}}), "compute_90");
  EXPECT_THROW(cuda::target_for(61, compiler), Unsupported);
}

[[noreturn]] void report_nvrtc_named(const char* file) {
  setenv("FUSEMM_NVRTC", file, 1);
  try {
    cuda::nvrtc_info();
  } catch (const Unsupported& error) {
    std::fputs(error.what(), stderr);
  }
  std::_Exit(0);
}

TEST(Nvrtc, ThatIsNamedWronglyIsAnErrorAndNoOtherIsUsed) {
  // A process looks for NVRTC once, so each case starts a new one.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(report_nvrtc_named("absent.so"), testing::ExitedWithCode(0),
              "FUSEMM_NVRTC names absent.so.*pip install nvidia-cuda-nvrtc");
  EXPECT_EXIT(report_nvrtc_named("libm.so.6"), testing::ExitedWithCode(0), "libm.so.6 has no nvrtcVersion");
}

}  // namespace
}  // namespace fusemm::test
