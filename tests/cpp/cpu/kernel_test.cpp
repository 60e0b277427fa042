// Whole problems against the float64 oracle.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>

#include "core/dtype.hpp"
#include "cpu/calls.hpp"
#include "cpu/emulated_tiles.hpp"
#include "cpu/levels.hpp"
#include "fusemm/error.hpp"
#include "support/random_graph.hpp"

namespace fusemm::cpu {
namespace {

using test::Random;
using test::Strides;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// --gtest_random_seed=N tries other problems.
std::int64_t first_kernel_seed() { return std::int64_t{GTEST_FLAG_GET(random_seed)} << 20; }

Config random_config(Random& random) {
  Config config;
  const auto size = [&] { return random.pick({1, 3, 6, 8, 16, 23, 50, 200}); };
  if (!random.one_in(3)) config.tile = {size(), size(), size()};
  if (random.one_in(3)) config.split_k = random.pick({1, 2, 3});
  for (std::optional<bool>* flag : {&config.swap_operands, &config.pack_a, &config.pack_b}) {
    if (random.one_in(2)) *flag = random.one_in(2);
  }
  return config;
}

lower::Problem dense_problem(ir::Graph graph, const std::vector<Dims>& shapes) {
  lower::Problem problem{std::move(graph)};
  for (const Dims& shape : shapes) problem.arguments.push_back({contiguous_strides(shape)});
  for (const ir::NodeId result : problem.graph.results) {
    problem.results.push_back({contiguous_strides(problem.graph.nodes[result].shape)});
  }
  return problem;
}

class Kernels : public LevelTest {
 protected:
  /// Its caches are so small that small problems take several blocks.
  static Machine small_machine() { return {GetParam(), 3, 8 << 10, 16 << 10}; }

  /// Runs in a workspace full of NaN. Returns false if the options are refused.
  static bool check(test::Call& call, const Options& options, const Machine& machine = small_machine()) {
    std::unique_ptr<target::Kernel> kernel;
    try {
      kernel = make_kernel(call.problem(), options, machine);
    } catch (const Unsupported&) {
      EXPECT_NE(options.config, Config{});
      return false;
    }
    std::vector<double> workspace(kernel->workspace_bytes() / sizeof(double) + 1);
    std::memset(workspace.data(), 0xff, kernel->workspace_bytes());
    run(*kernel, call, workspace.data());
    EXPECT_EQ(call.first_fault(), "") << kernel->describe().report << test::list_nodes(call.graph);
    return true;
  }
};

TEST_P(Kernels, RandomGraphsMatchTheOracle) {
  for (std::int64_t seed = first_kernel_seed(); seed < first_kernel_seed() + 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const test::GraphSize size = seed % 6 == 0 ? test::GraphSize{6, 40, 2048} : test::GraphSize{12, 8, 256};
    test::Call call(test::random_graph(random, size), random, Strides::random);
    Options options;
    if (seed % 4 == 1) options.config = random_config(random);
    if (seed % 8 == 3) options.strategy = Strategy::naive;
    check(call, options);
  }
}

TEST_P(Kernels, AnyBlockingServesAnyEpilogue) {
  const std::vector<std::string_view> epilogues = {
      "return h",
      "return h.sum(dim=(0, 1)), h.amax(dim=(0, 2)), h.argmax(dim=-1), h.argmin(dim=1), h.sum()",
      "return h.float().logsumexp(dim=1), h.mT.contiguous()",
      "return softmax(h.float(), dim=-1)",
      "return relu(slice(h, 2, 0, None, 2)) * slice(h, 2, 1, None, 2)",
  };
  int accepted = 0;
  for (std::int64_t seed = first_kernel_seed(); seed < first_kernel_seed() + 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t batches = random.between(1, 2);
    const std::int64_t m = random.pick({1, 2, 5, 7, 13, 33, 53});
    const std::int64_t n = m < 8 ? random.pick({2, 16, 34, 106}) : random.pick({2, 6, 18, 26});
    const std::int64_t k = random.pick({3, 9, 17, 41});
    const bool a_by_column = random.one_in(2);
    const bool b_by_column = random.one_in(2);
    const std::string source = std::string("h = a") + (a_by_column ? ".mT" : "") + " @ b" +
                               (b_by_column ? ".mT; " : "; ") +
                               std::string(epilogues[seed % epilogues.size()]);
    const DType dtype = random.pick(
        {DType::f32, DType::f32, DType::f32, DType::f64, DType::bf16, DType::f16, DType::e4m3, DType::i8});
    test::Call call(graph_of(source,
                             {a_by_column ? Dims{batches, k, m} : Dims{batches, m, k},
                              b_by_column ? Dims{batches, n, k} : Dims{batches, k, n}},
                             dtype),
                    random, random.one_in(4) ? Strides::random : Strides::contiguous);
    accepted += check(call, {.config = random_config(random)}) ? 1 : 0;
  }
  EXPECT_GT(accepted, 150);
}

TEST_P(Kernels, LargerProblemsAreSharedAmongThreads) {
  const std::vector<std::pair<std::string_view, std::vector<Dims>>> problems = {
      {"h = a @ b.mT + c; return h, h.amax(dim=0), h.sum(dim=1), h.sum()", {{97, 90}, {131, 90}, {97, 131}}},
      {"y = a.mT @ b", {{3001, 9}, {3001, 21}}},
      {"y = a @ b.mT", {{1, 301}, {530, 301}}},
      {"y = a @ b.mT", {{7, 303}, {530, 303}}},
      {"y = a @ b.mT", {{3, 110, 40}, {3, 64, 40}}},
      {"y = a @ b", {{3, 130}, {130, 1030}}},
      {"y = (a @ b).sum(dim=(0, 2))", {{70, 3, 20, 5}, {70, 3, 5, 9}}},
      {"return (a * 2).sum(dim=0), a.argmax(dim=0), a + 1", {{2100, 33}}},
      {"y = a.amin(dim=0)", {{20, 2100}}},
  };
  Random random(1);
  for (const auto& problem : problems) {
    test::Call call(graph_of(problem.first, problem.second), random);
    check(call, {});
    EXPECT_THAT(make_kernel(call.problem(), {}, small_machine())->describe().report,
                HasSubstr("on 3 threads"));
  }
}

TEST_P(Kernels, NarrowProductsTakeAnyLayoutAndBlocking) {
  for (std::int64_t seed = first_kernel_seed(); seed < first_kernel_seed() + 40 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t m = random.pick({3, 16, 35, 64});
    const std::int64_t n = random.pick({14, 32, 54, 134});
    const std::int64_t k = random.pick({31, 64, 130});
    const bool a_by_column = random.one_in(3);
    const bool b_by_column = random.one_in(2);
    const std::string source =
        std::string("h = a") + (a_by_column ? ".mT" : "") + " @ b" + (b_by_column ? ".mT" : "") +
        (random.one_in(3) ? "; y = slice(h, 1, 0, None, 2) - slice(h, 1, 1, None, 2)" : "");
    test::Call call(
        graph_of(source, {a_by_column ? Dims{k, m} : Dims{m, k}, b_by_column ? Dims{n, k} : Dims{k, n}},
                 random.pick({DType::bf16, DType::bf16, DType::i8, DType::i8, DType::e5m2})),
        random, random.one_in(4) ? Strides::random : Strides::contiguous);
    check(call, {.config = random.one_in(2) ? random_config(random) : Config{}});
  }
}

/// Of `a @ b.mT`, where each operand's elements are all the same.
template <class Sum, class T>
std::vector<Sum> product_of_constants(DType dtype, T a, T b, const std::vector<Dims>& shapes,
                                      const Options& options, const SimdLevel& level) {
  std::vector<T> left(shapes[0][0] * shapes[0][1], a);
  std::vector<T> right(shapes[1][0] * shapes[1][1], b);
  std::vector<Sum> sums(shapes[0][0] * shapes[1][0]);
  const std::string_view source = dtype == DType::i8 ? "y = a @ b.mT" : "y = (a @ b.mT).float()";
  make_kernel(dense_problem(graph_of(source, shapes, dtype), shapes), options, {level})
      ->run({std::vector<void*>{left.data(), right.data()}, {}, std::vector<void*>{sums.data()}});
  return sums;
}

TEST_P(Kernels, Int8SumsAreExactForTheExtremeCodesAndWrap) {
  constexpr std::int64_t kDepth = 140'001;
  for (const auto& [a, b] :
       {std::pair<std::int8_t, std::int8_t>{-128, -128}, {-128, 127}, {127, -128}, {127, 127}}) {
    for (const std::int64_t rows : {1, 16}) {
      EXPECT_THAT(
          product_of_constants<std::int32_t>(DType::i8, a, b, {{rows, kDepth}, {17, kDepth}}, {}, GetParam()),
          testing::Each(static_cast<std::int32_t>(kDepth * a * b)));
    }
  }
  EXPECT_THAT(product_of_constants<std::int32_t>(DType::i8, std::int8_t{-127}, std::int8_t{127},
                                                 {{1, kDepth}, {2, kDepth}}, {.strategy = Strategy::naive},
                                                 GetParam()),
              testing::Each(static_cast<std::int32_t>(kDepth * -127 * 127)));
}

TEST_P(Kernels, Bf16ProductsKeepSubnormalFactorsAndSums) {
  const auto bits_of = [](float value) {
    return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16);
  };
  for (const auto& [a, b] :
       {std::pair{0x1p-130F, 0x1p100F}, {0x1p100F, 0x1p-133F}, {0x1p-70F, 0x1p-70F}, {0x1p-56F, 0x1p-56F}}) {
    for (const bool swaps : {false, true}) {
      const Options options = {.config = {.tile = {{64, 64, 64}}, .swap_operands = swaps}};
      EXPECT_THAT(product_of_constants<float>(DType::bf16, bits_of(a), bits_of(b), {{64, 128}, {64, 128}},
                                              options, GetParam()),
                  testing::Each(128 * (a * b)));
    }
  }
}

TEST_P(Kernels, NothingIsReadPastTheEndOfAnOperand) {
  constexpr std::size_t kBytes = 1 << 16;
  auto* const memory =
      static_cast<std::byte*>(mmap(nullptr, 2 * kBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(mprotect(memory + kBytes, kBytes, PROT_NONE), 0);
  const auto check_edge = [&](std::string_view source, DType dtype, const Dims& shape, const Config& config) {
    const std::vector<Dims> shapes(source.ends_with('c') ? 3 : 2, shape);
    std::vector<float> results(shape[0] * shape[0], 1);
    const std::string widened = "y = (" + std::string(source) + ").float()";
    make_kernel(dense_problem(graph_of(widened, shapes, dtype), shapes), {.config = config}, {GetParam()})
        ->run({std::vector<void*>(shapes.size(), memory + kBytes - shape[0] * shape[1] * bytes_of(dtype)),
               {},
               std::vector<void*>{results.data()}});
    EXPECT_THAT(results, testing::Each(0));
  };
  for (const std::int64_t size : {1, 7, 16, 35}) {
    for (const std::string_view source : {"a @ b + c", "a @ b.mT + c", "a.mT @ b + c"}) {
      for (const bool packs : {false, true})
        check_edge(source, DType::f32, {size, size}, {.pack_a = packs, .pack_b = packs});
      for (const DType dtype : {DType::f32, DType::bf16, DType::i8})
        check_edge(source, dtype, {size, size}, {});
    }
    for (const DType dtype : {DType::bf16, DType::i8}) {
      for (const std::int64_t k : {64, 67})
        check_edge("a @ b.mT", dtype, {size, k}, {.swap_operands = false, .pack_a = false});
    }
  }
  munmap(memory, 2 * kBytes);
}

INSTANTIATE_TEST_SUITE_P(Level, Kernels, each_level(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Emulated, Kernels, testing::Values(emulated_tiles()),
                         testing::PrintToStringParamName());

TEST(CpuKernel, AnOutputMayOverwriteASideInputThatOthersUse) {
  const std::vector<Dims> shapes = {{4, 1}, {1, 32}, {4, 32}};
  std::vector<float> ones(32, 1);
  std::vector<float> c(128, 2);
  std::vector<float> copy(128);
  std::vector<float> sums(4);
  make_kernel(dense_problem(graph_of("return a @ b + c, c, c.sum(dim=1)", shapes), shapes), {})
      ->run({std::vector<void*>{ones.data(), ones.data(), c.data()},
             {},
             std::vector<void*>{c.data(), copy.data(), sums.data()}});
  EXPECT_THAT(c, testing::Each(3));
  EXPECT_THAT(copy, testing::Each(2));
  EXPECT_THAT(sums, testing::Each(64));
}

TEST(CpuKernel, NoPackedBlockSurvivesACall) {
  const std::vector<Dims> shapes = {{20, 4}, {32, 4}};
  const auto kernel = make_kernel(dense_problem(graph_of("y = a @ b.mT", shapes), shapes),
                                  {.config = {.pack_a = true, .pack_b = true}});
  std::vector<float> operand(128);
  std::vector<float> results(640);
  for (const float value : {1.F, 3.F}) {
    std::fill(operand.begin(), operand.end(), value);
    kernel->run({std::vector<void*>(2, operand.data()), {}, std::vector<void*>{results.data()}});
    EXPECT_THAT(results, testing::Each(4 * value * value));
  }
}

TEST(CpuKernel, OffsetsHave64Bits) {
  constexpr std::int64_t kPitch = std::int64_t{1} << 32;
  constexpr std::size_t kBytes = (kPitch + 1) * sizeof(float);
  auto* const memory = static_cast<float*>(
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (memory == MAP_FAILED) GTEST_SKIP() << "no room for 16 GiB of addresses";
  memory[0] = 2;
  memory[kPitch] = 3;
  const lower::Problem problem = {graph_of("y = a @ a.mT + a", {{2, 1}}), {{{kPitch, 1}}}, {{{2, 1}}}};
  for (const bool packs : {false, true}) {
    std::vector<float> results(4);
    make_kernel(problem, {.config = {.pack_a = packs, .pack_b = packs}})
        ->run({std::vector<void*>{memory}, {}, std::vector<void*>{results.data()}});
    EXPECT_THAT(results, testing::ElementsAre(6, 8, 9, 12));
  }
  munmap(memory, kBytes);
}

Plan plan_of(std::string_view source, const std::vector<Dims>& shapes, const Options& options = {},
             DType dtype = DType::f32) {
  return make_kernel(dense_problem(graph_of(source, shapes, dtype), shapes), options,
                     {simd_levels().back(), 4})
      ->describe();
}

TEST(CpuPlans, MemoryDoesNotGrowWithTheProduct) {
  const auto scratch_of = [](const Plan& plan) {
    return std::stoll(plan.report.substr(plan.report.find("scratch ") + 8));
  };
  for (const std::int64_t size : {4096, 131072}) {
    const std::vector<Dims> shapes = {{size, 4096}, {size, 4096}};
    const Plan plain = plan_of("y = a @ b.mT", shapes);
    EXPECT_EQ(plain.workspace_bytes, 0);
    EXPECT_LT(scratch_of(plain), 8 << 20);
    EXPECT_LT(plan_of("y = a @ b.mT", shapes, {.config = {.split_k = 3}}).workspace_bytes, 8 << 20);
    EXPECT_LT(plan_of("y = logsumexp(a @ b.mT, dim=-1)", shapes).workspace_bytes, 4096 * size);
  }
  EXPECT_LT(plan_of("y = logsumexp(a @ b.mT, dim=-1)", {{4096, 2048}, {128'000, 2048}}).workspace_bytes,
            8 << 20);
}

TEST(CpuPlans, FitTheShape) {
  const Config decode = plan_of("y = a @ b.mT", {{1, 4096}, {4096, 4096}}).config;
  EXPECT_EQ(decode.pack_b, false);
  EXPECT_EQ(plan_of("y = a @ b.mT", {{1, 4096}, {4096, 4096}}, {}, DType::bf16).config.pack_b, false);
  EXPECT_EQ(plan_of("y = a @ b.mT", {{8, 4096}, {4096, 4096}}).config.pack_b, false);
  EXPECT_EQ(plan_of("y = a @ b", {{4, 4096}, {4096, 4096}}).config.pack_b, false);
  EXPECT_EQ(plan_of("y = a.mT @ b", {{50'000, 48}, {50'000, 48}}).config.split_k.value() % 4, 0);
  EXPECT_EQ(plan_of("y = a @ b", {{2000, 2000}, {2000, 2000}}).config.pack_b, true);
  EXPECT_THAT(plan_of("y = a @ b", {{8, 8}, {8, 8}}).report, HasSubstr("on 1 thread\n"));
}

TEST(CpuPlans, GiveLargeNarrowProductsToTheirOwnMicroKernels) {
  const std::vector<Dims> shapes = {{512, 768}, {3072, 768}};
  const auto report = [&](DType dtype, const Options& options) {
    return make_kernel(dense_problem(graph_of("y = a @ b.mT", shapes, dtype), shapes), options,
                       {emulated_tiles()})
        ->describe()
        .report;
  };
  EXPECT_THAT(report(DType::bf16, {}), HasSubstr("tile micro-kernel"));
  EXPECT_THAT(report(DType::i8, {.batch_invariant = true}), HasSubstr("tile micro-kernel"));
  // Whether the flush guard steps in depends on the other rows.
  EXPECT_THAT(report(DType::bf16, {.batch_invariant = true}), HasSubstr("outer micro-kernel"));
}

TEST(CpuPlans, KeepWhatIsPinnedOrSayWhyNot) {
  const std::vector<Dims> shapes = {{64, 2000}, {2000, 64}};
  const Config pinned = {.mainloop = Mainloop::simd,
                         .tile = {{12, 32, 100}},
                         .split_k = 2,
                         .swap_operands = true,
                         .pack_a = true,
                         .pack_b = false};
  EXPECT_EQ(plan_of("y = a @ b", shapes, {.config = pinned}).config, pinned);

  const std::vector<std::pair<Options, std::string>> refused = {
      {{.strategy = Strategy::residue_first}, "mma main loop"},
      {{.strategy = Strategy::naive, .config = {.split_k = 2}}, "nothing to configure"},
      {{.config = {.mainloop = Mainloop::wgmma}}, "mainloop=wgmma is for GPUs"},
      {{.config = {.stages = 3}}, "stages=3 is for GPUs"},
      {{.config = {.split_k = 2001}}, "more than K"},
      {{.config = {.pack_b = false}}, "pack_b=no needs an f32 or f64 operand"},
  };
  for (const auto& entry : refused) {
    EXPECT_THAT([&] { plan_of("y = a @ b", shapes, entry.first, DType::i8); },
                ThrowsMessage<Unsupported>(HasSubstr(entry.second)));
  }
  EXPECT_THROW(plan_of("y = a @ b", shapes, {.config = {.tile = {{8, 0, 8}}}}), InvalidArgument);
}

TEST(CpuPlans, EachTuningLevelExtendsTheOneBelow) {
  const std::vector<Dims> shapes = {{300, 2000}, {2000, 900}};
  const lower::Problem problem = dense_problem(graph_of("y = a @ b", shapes), shapes);
  Options options = {.config = {.split_k = 1}};
  std::vector<Config> below = {make_kernel(problem, options)->describe().config};
  for (options.level = 1; options.level <= 3; ++options.level) {
    const std::vector<Config> configs = tuning_candidates(problem, options);
    ASSERT_GT(configs.size(), below.size());
    EXPECT_TRUE(std::equal(below.begin(), below.end(), configs.begin()));
    below = configs;
  }
  for (const Config& config : below) {
    EXPECT_EQ(config.split_k, 1);
    EXPECT_EQ(std::count(below.begin(), below.end(), config), 1);
    EXPECT_EQ(make_kernel(problem, {.config = config})->describe().config, config);
  }
  EXPECT_EQ(tuning_candidates(dense_problem(graph_of("y = a + 1", {{4}}), {{4}}), {}).size(), 1);
}

TEST(CpuPlans, TheEnvironmentForcesALevel) {
  EXPECT_THAT([] { find_simd_level("sse"); }, ThrowsMessage<InvalidArgument>(HasSubstr("avx2")));
  EXPECT_THROW(find_simd_level(simd_levels().back().vectors == "neon" ? "avx2" : "neon"), Unsupported);
  setenv("FUSEMM_SIMD", "portable", 1);
  EXPECT_EQ(this_machine().simd.name, "portable");
  unsetenv("FUSEMM_SIMD");
  EXPECT_EQ(this_machine().simd.name, simd_levels().back().name);
}

}  // namespace
}  // namespace fusemm::cpu
