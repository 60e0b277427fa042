// Random problems and pinned choices, planned and replayed against the float64 oracle.
#include <gtest/gtest.h>

#include <optional>
#include <set>

#include "core/integers.hpp"
#include "core/text.hpp"
#include "gpu/model/replay.hpp"
#include "gpu/plan/main_loop.hpp"
#include "model/outcome.hpp"
#include "support/random_graph.hpp"
#include "support/text_graph.hpp"

namespace fusemm::test {
namespace {

/// --gtest_random_seed=N tries other cases.
template <class Check>
void for_seeds(int count, Check check) {
  const std::int64_t first = std::int64_t{GTEST_FLAG_GET(random_seed)} << 20;
  for (std::int64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed {}", seed));
    Random random(seed);
    check(random);
  }
}

void pin_wgmma(Config& config, Random& random) {
  if (random.one_in(2))
    config.cluster = random.pick<std::array<int, 2>>({{2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}});
  if (random.one_in(3)) config.pingpong = true;
  if (random.one_in(4)) config.epilogue_stages = random.pick({1, 2, 3});
}

/// Few SMs make each block take several tiles, and stream-K cut them.
Options random_options(Random& random, int element_bytes) {
  Options options{.precision = random.pick({Precision::strict, Precision::tf32, Precision::tf32}),
                  .max_sms = random.pick({0, 0, 3, 5, 8})};
  if (random.one_in(20)) return {.strategy = Strategy::naive};
  Config& config = options.config;
  config.mainloop = random.pick({Mainloop::wgmma, Mainloop::wgmma, Mainloop::wgmma, Mainloop::mma,
                                 Mainloop::mma, Mainloop::simt, Mainloop::gemv});
  if (config.mainloop == Mainloop::wgmma) pin_wgmma(config, random);
  if (config.mainloop != Mainloop::gemv && random.one_in(2)) {
    const int depth = config.mainloop == Mainloop::simt ? 8 : tile::kLineBytes / element_bytes;
    const int width = config.mainloop == Mainloop::wgmma ? 8 * static_cast<int>(random.between(1, 32))
                                                         : random.pick({32, 64, 128});
    config.tile = {random.pick({64, 128}), width, depth};
    if (config.mainloop == Mainloop::mma && random.one_in(2)) config.warps = {2, random.pick({1, 2}), 2};
  }
  if (random.one_in(3)) config.swap_operands = random.one_in(2);
  if (random.one_in(4)) config.swizzle = random.pick({1, 2, 3, 8});
  if (random.one_in(8)) config.pack_a = true;
  if (random.one_in(8)) config.pack_b = true;
  if (random.one_in(3)) {
    config.split_k = random.pick({2, 3, 5, 9});
    if (config.mainloop == Mainloop::wgmma && random.one_in(2)) config.split_in_cluster = true;
  } else if (random.one_in(3)) {
    config.stream_k = true;
  }
  return options;
}

/// Nothing, if the pinned choices cannot be met.
std::optional<gpu::GpuPlan> try_to_plan(const Call& call, const Options& options) {
  try {
    return gpu::make_plan(call.problem(), options, gpu::typical_gpu(90));
  } catch (const Unsupported&) {
    return std::nullopt;
  }
}

/// A product, or a sum of two, that spans several tiles, under one of the epilogues that between them use
/// every port.
Call random_layer(Random& random, DType dtype) {
  const std::int64_t unit = random.pick({1, 2, 8, 16, 16, 16});
  const std::int64_t batch = random.pick({1, 1, 2});
  const bool is_deep = random.one_in(3);
  const std::int64_t m = round_up(random.between(1, random.pick({8, 70, is_deep ? 70 : 280})),
                                  random.pick({std::int64_t{1}, unit}));
  const std::int64_t n = round_up(random.between(1, m > 70 || is_deep ? 70 : 300), 2 * unit);
  const bool has_long_rows = is_deep && m <= 16 && unit <= 2;  // Packs realign only those.
  const std::int64_t k = round_up(random.between(1, is_deep ? 600 : 80), unit) + (has_long_rows ? 4096 : 0);
  const bool trans_a = random.one_in(3);
  const bool trans_b = random.one_in(2);
  std::vector<Dims> shapes = {trans_a ? Dims{batch, k, m} : Dims{batch, m, k},
                              trans_b ? Dims{n, k} : Dims{batch, k, n}};
  std::string product = text("{} @ {}", trans_a ? "mT(A)" : "A", trans_b ? "mT(B)" : "B");
  if (random.one_in(5)) {
    const std::int64_t sources = random.between(1, 40);
    const bool splits_k = random.one_in(2);
    shapes = splits_k ? std::vector<Dims>{{k, m}, {sources, n}, {k}, {batch}}
                      : std::vector<Dims>{{sources, k}, {batch * m}, {3, n, k}, {3}};
    product = text("reshape(grouped_mm({}, ends), ({}, {}, {}))",
                   splits_k ? "mT(A), B[places]" : "A[places], mT(B)", batch, m, n);
  } else if (random.one_in(4)) {
    const std::int64_t other_k = round_up(random.between(1, 80), unit);
    const bool trans_v = random.one_in(2);
    shapes.insert(shapes.end(), {{batch, m, other_k}, trans_v ? Dims{n, other_k} : Dims{other_k, n}});
    product += text(" + (X @ {}){}", trans_v ? "mT(V)" : "V", random.one_in(2) ? " * 2" : "");
  }
  const std::pair<std::string, std::vector<Dims>> epilogues[] = {
      {"return H", {}},
      {"return relu(H + bias) * gain, cast(H, f32)", {{n}, {m, 1}}},
      {"D = H + C - mT(T); return D, contiguous(mT(D))", {{batch, m, n}, {n, m}}},
      {"F = cast(H, f32); return sum(F, axis=-1), amax(F, axis=-2), argmin(F, axis=-1), mean(F)", {}},
      {"return logsumexp(H * 0.125, axis=(0, 2)), argmax(H, axis=1)", {}},
      {"return softmax(H * 0.125 + C, axis=-1)", {{m, n}}},
      {"G, U = chunk(H, 2, axis=-1); return relu(G) * U", {}},
      {text("return where(arange({}) < 5, H, C), cast(H, int8), H > 0", n), {{batch, 1, n}}},
      {text("return contiguous(permute(reshape(H + C, ({}, {}, 2, {})), (2, 0, 1, 3)))", batch, m, n / 2),
       {{m, n}}},
      {"return H + C[targets], index_add(H, 1, targets, H), index_copy(H, 1, targets, -H)", {{m, n}, {m}}},
  };
  const auto& [epilogue, side_shapes] = epilogues[random.below(std::size(epilogues))];
  // The language has no arithmetic on fp8.
  if (dtype == DType::e4m3 && !side_shapes.empty()) dtype = DType::bf16;
  shapes.insert(shapes.end(), side_shapes.begin(), side_shapes.end());
  const std::string source = text("H = {}; {}", product, epilogue);
  return {graph_of(source, shapes, dtype), random, random.one_in(4) ? Strides::random : Strides::contiguous};
}

/// A norm and the products that take it, after a product or not.
Call random_block(Random& random, DType dtype) {
  const std::int64_t m = random.between(1, random.pick({4, 20, 80}));
  const std::int64_t width =
      round_up(random.between(200, random.pick({400, 400, 2400})), random.pick({1, 8, 8, 8}));
  const std::int64_t n = 8 * random.between(1, 12);
  std::vector<Dims> shapes{{m, width}};
  std::string source = "Y = X";
  if (random.one_in(2)) {
    shapes.insert(shapes.end(), {{m, 24}, {width, 24}});
    source += " + A @ mT(O)";
    // The oracle rounds an operand after its norm, and a moved norm before.
    if (dtype == DType::bf16) dtype = DType::f32;
  }
  shapes.insert(shapes.end(), {{width}, {2 * n, width}, {n, width}});
  source += text("; H = {}(Y, ({},), G); Q = H @ mT(W); K = H @ mT(V); {}",
                 random.pick({"rms_norm", "rms_norm", "layer_norm"}), width,
                 random.pick({"return Q, K", "L, R = chunk(Q, 2, axis=-1); return L * R, K + 1",
                              "return Y, Q, sum(K, axis=1)"}));
  return {graph_of(source, shapes, dtype), random, random.one_in(4) ? Strides::random : Strides::contiguous};
}

/// Which parts of the plan's vocabulary the replays have met.
struct Coverage {
  std::set<std::string_view> loops;
  std::set<gpu::PortKind> ports;
  std::set<std::string> features;

  void add(const gpu::GpuPlan& plan) {
    for (const gpu::StepPlan& step : plan.steps) {
      for (const gpu::Launch& launch : step.launches) add(launch);
      if (step.config.pack_a == true) features.insert("pack");
      if (step.config.stream_k == true &&
          step.launches.back().grid.schedule.shares > step.launches.back().grid.schedule.split_tiles) {
        features.insert("stream-K");
      }
    }
  }

  void add(const gpu::Launch& launch) {
    loops.insert(launch.loop->name);
    for (const auto* group : {&launch.loads, &launch.indices, &launch.stores, &launch.reductions}) {
      for (const gpu::Port& port : *group) ports.insert(port.kind);
    }
    const tile::Shape& shape = launch.shape;
    if (shape.split == tile::Split::fix_up) features.insert("fix-up");
    if (shape.split == tile::Split::cluster) features.insert("cluster sum");
    if (launch.joint != lower::Joint::none)
      features.insert(launch.joint == lower::Joint::sibling ? "sibling" : "prologue");
    if (shape.early != tile::OperandSide::none) features.insert("early loads");
    if (shape.map.columns.warps > 1 && reduces_in_program(launch.work->step)) features.insert("long rows");
    if (launch.segments.size() > 1) features.insert(shape.empty_ranges ? "split segments" : "segments");
    if (shape.gathers) features.insert("gather");
    if (shape.groups != tile::GroupAxis::none) features.insert("groups");
    if (shape.cluster_size() > 1) features.insert("cluster");
    if (shape.consumers > 1) features.insert("ping-pong");
    if (shape.left_panels > 1) features.insert("left panels");
    if (shape.right_panels > 1) features.insert("right panels");
  }
};

TEST(RandomGraphs, MatchTheOracleOnEachGpu) {
  for_seeds(300, [](Random& random) {
    const Call call(random_graph(random, {.extent = 16}), random,
                    random.pick({Strides::random, Strides::contiguous}));
    const gpu::Gpu gpu = gpu::typical_gpu(random.pick({90, 90, 80, 89, 75}));
    EXPECT_EQ(outcome_of(gpu::make_plan(call.problem(), {}, gpu), call), "") << list_nodes(call.graph);
  });
}

TEST(RandomGraphs, MatchTheOracleOnAnNpu) {
  int replayed = 0;
  for_seeds(300, [&](Random& random) {
    const Call call(random_graph(random, {.extent = 40}), random, Strides::random);
    try {
      const npu::NpuPlan plan = npu::make_plan(call.problem(), {}, *npu::find_chip("ascend910b3"));
      EXPECT_EQ(outcome_of(plan, call), "") << list_nodes(call.graph);
      ++replayed;
    } catch (const Unsupported& error) {
      EXPECT_NE(std::string(error.what()).find("cube cannot multiply"), std::string::npos);
    }
  });
  EXPECT_GT(replayed, 200);
}

TEST(RandomGraphs, MatchTheOracleUnderPinnedChoices) {
  int replayed = 0;
  for_seeds(300, [&](Random& random) {
    const Call call(random_graph(random, {.extent = 16}), random,
                    random.pick({Strides::random, Strides::contiguous}));
    Options options = random_options(random, 2);
    options.precision = Precision::strict;
    if (const auto plan = try_to_plan(call, options)) {
      EXPECT_EQ(outcome_of(*plan, call), "") << gpu::describe(*plan, call.graph).report;
      ++replayed;
    }
  });
  EXPECT_GT(replayed, 100);
}

TEST(RandomLayers, MatchTheOracleUnderEveryLoopPortAndSchedule) {
  Coverage coverage;
  for_seeds(300, [&](Random& random) {
    const DType dtype = random.pick(
        {DType::f16, DType::f16, DType::bf16, DType::f32, DType::f32, DType::f64, DType::i8, DType::e4m3});
    const Call call = random_layer(random, dtype);
    if (const auto plan = try_to_plan(call, random_options(random, bits_of(dtype) / 8))) {
      EXPECT_EQ(outcome_of(*plan, call), "") << gpu::describe(*plan, call.graph).report;
      coverage.add(*plan);
    }
  });
  for_seeds(60, [&](Random& random) {
    const DType dtype = random.pick({DType::f16, DType::bf16, DType::bf16, DType::f32});
    const Call call = random_block(random, dtype);
    Options options = random.one_in(2) ? random_options(random, 2) : Options{};
    options.precision = Precision::strict;
    if (const auto plan = try_to_plan(call, options)) {
      EXPECT_EQ(outcome_of(*plan, call), "") << gpu::describe(*plan, call.graph).report;
      coverage.add(*plan);
    }
  });
  EXPECT_EQ(join(coverage.loops, ", "),
            "gemv, lists, mma, naive, pointwise, simt, sum_of_parts, wgmma, winners");
  // These layers have no codes. The tests of quantized operands and of fp8 replay those ports.
  using enum gpu::PortKind;
  coverage.ports.insert({decoded_load, row_store, transposed_store});
  EXPECT_EQ(coverage.ports.size(), static_cast<int>(tile_reduction) + 1);
  EXPECT_EQ(join(coverage.features, ", "),
            "cluster, cluster sum, early loads, fix-up, gather, groups, left panels, long rows, pack, "
            "ping-pong, prologue, "
            "right panels, segments, sibling, split segments, stream-K");
}

/// Too large to replay, but the schedules and the resources can still be checked.
TEST(RandomLayers, LargeOnesFitTheGpuAndCoverK) {
  for_seeds(40, [](Random& random) {
    const auto size = [&] {
      return random.between(1, random.pick({16, 1000, 20'000})) * random.pick({1, 8});
    };
    const std::int64_t m = size(), n = random.between(1, 6000), k = size();
    const std::vector<Dims> shapes = {{m, k}, {n, k}, {m, n}};
    lower::Problem problem{graph_of("H = A @ mT(B) + C; return H, amax(H, axis=1)", shapes,
                                    random.pick({DType::bf16, DType::f32}))};
    for (const Dims& shape : shapes) problem.arguments.push_back({contiguous_strides(shape)});
    problem.results = {{{n, 1}}, {{1}}};
    const gpu::GpuPlan plan =
        gpu::make_plan(problem, {.precision = random.pick({Precision::strict, Precision::tf32})},
                       gpu::typical_gpu(random.pick({90, 90, 80, 89})));
    for (const gpu::Launch& launch : plan.steps.at(0).launches) {
      EXPECT_NO_THROW(model::check_resources(launch, plan.gpu));
      EXPECT_NO_THROW(model::check_schedule(launch));
    }
  });
}

}  // namespace
}  // namespace fusemm::test
