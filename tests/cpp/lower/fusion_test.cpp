// Which steps common programs become.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "ir/builder.hpp"
#include "ir/parse.hpp"
#include "lower/pipeline.hpp"

namespace fusemm::test {
namespace {

using Shapes = std::map<std::string, Dims>;

const lower::Capabilities kUsualCapabilities{.row_span = 256, .panels = 2};

ir::Graph trace(const std::string& source, const Shapes& shapes, DType dtype = DType::bf16) {
  const ir::ParsedProgram program(source);
  ir::Builder builder;
  std::vector<ir::Term> arguments;
  for (const std::string& name : program.argument_names()) {
    arguments.emplace_back(shapes.contains(name) ? builder.tensor(name, dtype, shapes.at(name))
                                                 : builder.scalar(name));
  }
  return builder.finish(program.evaluate(arguments));
}

/// With row-major tensors, which need not fit in memory.
lower::Pipeline lower_text(const std::string& source, const Shapes& shapes) {
  lower::Problem problem{trace(source, shapes)};
  for (const std::string& name : problem.graph.argument_names) {
    problem.arguments.push_back({contiguous_strides(shapes.contains(name) ? shapes.at(name) : Dims{})});
  }
  for (const ir::NodeId id : problem.graph.results)
    problem.results.push_back({contiguous_strides(problem.graph.nodes[id].shape)});
  return lower::lower(problem, kUsualCapabilities);
}

/// For each step: one @ for each panel, one + for each further segment, batches x rows x columns, and one r
/// for each Reduction.
std::string outline(const lower::Pipeline& pipeline) {
  return join(pipeline.steps, " ", [](const lower::Step& step) {
    return text("{}{}{}x{}x{}{}", std::string(step.product ? step.product->panels() : 0, '@'),
                std::string(step.product ? step.product->segments.size() - 1 : 0, '+'), step.batches,
                step.rows, step.columns, std::string(step.reductions.size(), 'r'));
  });
}

struct Pattern {
  std::string source;
  std::string steps;
  Shapes shapes = {};  ///< Those that differ from kUsualShapes.
  lower::Capabilities capabilities = kUsualCapabilities;
};

const Shapes kUsualShapes = {{"x", {6, 4}},  {"w", {4, 16}}, {"v", {4, 16}},
                             {"u", {16, 4}}, {"c", {6, 16}}, {"bias", {16}}};
const Shapes kBatched = {{"x", {3, 6, 4}}, {"w", {3, 4, 16}}, {"c", {3, 6, 16}}};
const Shapes kWide = {{"x", {2, 4}}, {"w", {4, 300}}, {"c", {2, 300}}};
const Shapes kHeads = {{"x", {2, 4}}, {"w", {4, 96}}, {"co", {2, 1, 16}}, {"si", {2, 1, 16}}};

void check_patterns(const std::vector<Pattern>& patterns) {
  for (Pattern pattern : patterns) {
    SCOPED_TRACE(pattern.source);
    pattern.shapes.insert(kUsualShapes.begin(), kUsualShapes.end());
    Random random(0);
    const Call call(trace(pattern.source, pattern.shapes), random);
    const lower::Pipeline pipeline = lower::lower(call.problem(), pattern.capabilities);
    EXPECT_EQ(outline(pipeline), pattern.steps);
    EXPECT_EQ(first_fault(pipeline, pattern.capabilities, call), "");
  }
}

TEST(Fusion, Epilogues) {
  check_patterns({
      {"return gelu(alpha * (x @ w) + bias) + c", "@1x6x16"},
      {"h = x @ w; z = relu(h); return h, z, z + z, z.float(), z", "@1x6x16"},
      {"return where(arange(16) <= arange(6).unsqueeze(1), x @ w, -1000.0)", "@1x6x16"},
      {"return x @ w + c, c * 2", "@1x6x16"},
      {"return x @ w + bias", "@1x18x16", {{"x", {3, 6, 4}}}},
      {"return x @ w + c", "@3x64x16", {{"x", {3, 64, 4}}, {"c", {64, 1}}}},
      {"return x @ w + c", "@1x18x16", {{"x", {3, 6, 4}}, {"c", {6, 1}}}},
      {"return x @ w", "@1x1x1", {{"x", {4}}, {"w", {4}}}},
      {"return x @ w + c", "1x1x96", {{"x", {6, 0}}, {"w", {0, 16}}}},
      {"return x @ w", "", {{"x", {0, 4}}}},
      {"return c, c, arange(96), alpha", "1x1x1 1x1x96"},
  });
}

TEST(Fusion, AChainComputesOnlyTheRowsThatAreUsed) {
  check_patterns({
      {"return (relu(x @ w + c) @ u)[-2:]", "@1x2x16 @1x2x4"},
      {"return (relu(x @ w) @ u)[:, -1]", "@1x3x16 @1x3x4", {{"x", {3, 6, 4}}}},
      {"h = relu(x @ w); return h, (h @ u)[-2:]", "@1x6x16 @1x2x4"},
  });
}

// A tuning record may have been made for those steps.
TEST(Fusion, ASlicedChainAlsoHasALoweringWithAllItsRows) {
  Random random(0);
  const Call call(trace("return (relu(x @ w) @ u)[-2:]", {{"x", {6, 4}}, {"w", {4, 16}}, {"u", {16, 4}}}),
                  random);
  EXPECT_TRUE(outline(lower::lowerings(call.problem(), kUsualCapabilities).back()).starts_with("@1x6x16"));
}

TEST(Fusion, Layouts) {
  const Shapes tall = {{"x", {30, 4}}, {"w", {4, 24}}, {"bias", {24}}};
  check_patterns({
      {"return (x @ w + bias).reshape(-1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)", "@1x30x24", tall},
      {"return (x @ w + bias).reshape(-1, 5, 3, 2, 12).permute(2, 0, 3, 1, 4)", "@1x30x24", tall},
      {"h = x @ w; return h, (h + c).mT", "@3x6x16", kBatched},
      {"return (x @ w).permute(1, 0, 2) + c.reshape(6, 3, 16)", "@3x6x16", kBatched},
      {"return (x @ w).reshape(3, 2, 3, 4, 4).permute(0, 1, 3, 2, 4)", "@3x6x16", kBatched},
      {"return (x @ w).reshape(16, 6) + c.reshape(16, 6)", "@1x6x16"},
      {"return (x @ w)[1:5, ::3]", "@1x4x6"},
      {"h = x @ w; return h, h[::-1, ::-1]", "@1x6x16"},
      {"return c.reshape(6, 4, 4).mT.reshape(6, 16)[::2] @ w.mT", "@1x3x4"},
      {"return (x @ w).reshape(16, 6).mT", "@1x6x16 1x1x96"},
      {"h = x @ w; return h + h.mT", "@1x16x16 1x1x256", {{"x", {16, 4}}}},
      {"return c * (x @ w[:, :1])", "@1x6x1 1x1x96"},
      {"return x @ w + cat((bias[:5], bias[:11]))", "1x1x5 1x1x11 @1x6x16"},
  });
}

TEST(Fusion, ColumnPairs) {
  const std::string rope = "lo, hi = (x @ w).reshape(2, 3, 32).chunk(2, -1)\n";
  const std::string neighbours = "h = (x @ w).reshape(2, 3, 32); lo = h[..., ::2]; hi = h[..., 1::2]\n";
  check_patterns({
      {"a, b = (x @ w + bias).chunk(2, -1); return silu(a) * b", "@@1x6x8"},
      {"h = x @ w; return silu(h[:, ::2]) * h[:, 1::2]", "@@1x6x8"},
      {"return silu(x @ w) * (x @ v)", "@@1x6x16"},
      {"return x @ w, x @ v", "@@1x6x16"},
      {"h = x @ w; a, b = h.chunk(2, -1); return h, silu(a) * b", "@@1x6x8"},
      {"h = x @ w; return h, silu(h[:, ::2]) * h[:, 1::2]", "@@1x6x8"},
      {"h = x @ w; return h, relu(h[:, 8:])", "@@1x6x8"},
      {"a, b = (x @ w).chunk(2, -1); y = a * b; return y, y.amax(-1)", "@@1x6x8r"},
      {rope + "return cat((lo * co - hi * si, hi * co + lo * si), -1).permute(1, 0, 2)", "@@1x2x48", kHeads},
      {neighbours + "return stack((lo * co - hi * si, hi * co + lo * si), -1).flatten(-2)", "@@1x2x48",
       kHeads},
      {rope + "return cat((lo, hi), -1) * cat((co, co), -1) + cat((-hi, lo), -1) * cat((si, si), -1)",
       "@@1x2x48", kHeads},
      {"return (x @ w).chunk(3, -1)", "@@1x2x32 @1x2x32", kHeads},
      {"a, b = (x @ w).chunk(2, -1); return a * b", "@1x6x16 1x1x48", {}, {.panels = 1}},
      {"return (x @ w) * (x @ v)", "@1x6x16 @1x6x16", {}, {.panels = 1}},
      {"return (x @ w) * (x @ u.mT)", "@1x6x16 @1x6x16"},
  });
}

TEST(Fusion, Reductions) {
  check_patterns({
      {"h = x @ w + c; return h, h.amax((0, 1)), relu(h).float().amax((0, 2))", "@3x6x16rr", kBatched},
      {"h = x @ w; return h.sum(2), h.mean(1), h.amin((1, 2)), h.logsumexp((0, 1, 2))", "@3x6x16rrrr",
       kBatched},
      {"h = x @ w; return h.argmax(-1), h.argmin(0), h.mT.argmax()", "@1x6x16rrr"},
      {"h = x @ w; return h.sum(0), h.sum(1)", "@1x1x16rr", {{"x", {1, 4}}}},
      {"h = x @ w; return stack((h.amin(1), h.amax(1)), 1).half()", "@1x6x16rr"},
      {"return (x @ w).sum(-1)", "@1x18x16r", {{"x", {3, 6, 4}}}},
      {"return (x @ w).sum(1)", "@3x6x16r", {{"x", {3, 6, 4}}}},
      {"h = x @ w; return h, h.reshape(2, 3, 32).amax(-1)", "@3x2x32r", kHeads},
      {"return (x @ w).reshape(2, 32, 16).sum(1)", "@2x32x16r", {{"x", {64, 4}}}},
      {"return (x @ w).reshape(6, 4, 4).amax(-1)", "@1x6x16 1x24x4r"},
      {"return (x @ w).sum(0)", "@3x6x16 1x3x96r", kBatched},
      {"return c.sum(0), c.sum(1), c.sum()", "1x6x16rrr"},
  });
}

TEST(Fusion, ReductionsThatFeedLaterNodes) {
  const std::string both = "h = x @ w; return softmax(h, -1), h * rsqrt(h.square().mean(-1, True) + 1e-6)";
  check_patterns({
      {both, "@1x6x16"},
      {both, "@1x2x300rrr 1x2x300", kWide},
      {both, "@1x6x16rrr 1x1x96", {}, {.row_span = 0}},
      {"return layer_norm(x @ w + c, (16,)) * bias", "@1x6x16"},
      {"return layer_norm(x @ w + c, (300,))", "@1x2x300r 1x2x300r 1x2x300", kWide},
      {"h = x @ w; return h, rms_norm(h.reshape(2, 3, 32), (32,))", "@3x2x32", kHeads},
      {"return rms_norm((x @ w).reshape(2, 3, 32), (32,))",
       "@1x2x96 1x6x32",
       kHeads,
       {.row_span = 256, .column_blocks = false}},
      {"h = x @ w; top = h.amax(-1, True); return h - top, top", "@1x6x16r"},
      {"return softmax(x @ w, -1).sum(0)", "@1x6x16r"},
      {"return softmax(x @ w, 0)", "@1x6x16 1x16x6"},
      {"h = x @ w; return h.logsumexp(-1) - (h * c).sum(-1)", "@1x2x300rr 1x1x2", kWide},
      {"return (x @ w) * rsqrt(x.square().mean(-1, True) + 1)", "1x6x4r @1x6x16"},
  });
}

TEST(Fusion, SeveralProducts) {
  check_patterns({
      {"return x + gelu(x @ w) @ u", "@1x6x16 @1x6x4"},
      {"h = x @ w; return h, relu(h) @ u", "@1x6x16 @1x6x4"},
      {"y = rms_norm(x, (4,)); return (silu(y @ w) * (y @ v)) @ u", "1x6x4 @@1x6x16 @1x6x4"},
      {"y = x + relu(x @ w) @ u; return y + relu(y @ v) @ u", "@1x6x16 @1x6x4 @1x6x16 @1x6x4"},
      {"return softmax(x @ w, -1) @ u", "@1x6x16 @1x6x4"},
      {"return x @ (w * 2)", "1x1x64 @1x18x16", {{"x", {3, 6, 4}}}},
      {"g = c * tanh(c); return g @ u, g.mT @ x, g.sum(0)", "1x6x16r @1x6x4 @1x16x4"},
  });
}

TEST(Fusion, SumsOfProducts) {
  const Shapes other = {{"y", {6, 5}}, {"z", {5, 16}}};
  check_patterns({
      {"return x @ w + c[:, :4] @ v", "@+1x6x16"},
      {"return x @ w + bias + y @ z + c + x @ v", "@++1x6x16", other},
      {"return x @ w + (z.mT @ y.mT).mT", "@+1x6x16", other},
      {"return x @ w + alpha / 4 * (y @ z)", "@+1x6x16", other},
      {"return x @ w + 2.0 * ((c @ u) @ v)", "@1x6x4 @+1x6x16"},
      {"a, b = (x @ w + y @ z).chunk(2, -1); return silu(a) * b", "@@+1x6x8", other},
      {"return softmax(x @ w + y @ z, -1).sum(0)", "@+1x6x16r", other},
      {"return x @ w - y @ z", "@1x6x16 @1x6x16", other},
      {"return (x @ w).half() + (y @ z).half()", "@1x6x16 @1x6x16", other},
      {"return x @ w + y @ z", "@1x6x16 @1x6x16", other, {.segments = 1}},
  });
}

TEST(Fusion, AStepThatMayWorkInPlaceRunsAfterOtherReaders) {
  check_patterns({
      {"return x @ w + c, c @ u", "@1x6x4 @1x6x16"},
      {"return x @ w + c, c[:2].sum(1)", "1x2x16r @1x6x16"},
  });
}

TEST(Fusion, AReducedProductIsNeverStored) {
  const auto pipeline =
      lower_text("return logsumexp((x @ w.mT).float(), -1)", {{"x", {4096, 2048}}, {"w", {128000, 2048}}});
  EXPECT_EQ(outline(pipeline), "@1x4096x128000r");
  EXPECT_EQ(pipeline.workspace_bytes, 0);
}

TEST(Fusion, OffsetsAreSixtyFourBits) {
  constexpr std::int64_t kSide = std::int64_t{1} << 24;
  const auto pipeline =
      lower_text("return (x @ w)[-1:, ::2].mT", {{"x", {kSide, kSide}}, {"w", {kSide, kSide}}});
  ASSERT_EQ(outline(pipeline), "@1x1x8388608");
  EXPECT_EQ(pipeline.steps[0].product->segments[0].left.map().offset, (kSide - 1) * kSide);
}

TEST(Fusion, ComputedOperandsHaveAlignedRowsAlongK) {
  const auto pipeline = lower_text("return (x * 2) @ (w * 2)", {{"x", {6, 5}}, {"w", {5, 3}}});
  const lower::Segment& segment = pipeline.steps.back().product.value().segments.at(0);
  EXPECT_EQ(segment.left.map(), (lower::IndexMap{0, {}, {{6, 8}}, {{5, 1}}}));
  EXPECT_EQ(segment.right.map(), (lower::IndexMap{0, {}, {{3, 8}}, {{5, 1}}}));
}

TEST(Fusion, JoinedPiecesShareLoadsAndInstructions) {
  const auto pipeline = lower_text("h = x @ w + c; return h, (h * c).bfloat16()", kUsualShapes);
  EXPECT_EQ(pipeline.steps.at(0).loads.size(), 1);
  EXPECT_EQ(pipeline.steps.at(0).program.size(), 4);
}

TEST(Fusion, OnlyNarrowStoresAllowApproximations) {
  const std::map<std::string, bool> allowed = {
      {"t * 2", true},           {"t.to(\"e4m3\")", true},      {"t.float()", false},
      {"t, t.float()", false},   {"floor(t)", false},           {"t.sum(0)", false},
      {"t.to(\"int8\")", false}, {"where(t > 0, c, 1)", false}, {"t.half() + 1", false}};
  for (const auto& [results, expected] : allowed) {
    const auto pipeline = lower_text("t = tanh(x @ w); return " + results, kUsualShapes);
    const auto& program = pipeline.steps.at(0).program;
    const auto tanh = std::find_if(program.begin(), program.end(),
                                   [](const auto& each) { return each.op == ir::Op::tanh; });
    ASSERT_NE(tanh, program.end());
    EXPECT_EQ(tanh->may_approximate, expected) << results;
  }
}

TEST(Fusion, StepsDescribeThemselves) {
  const std::string source = "h = (x @ w) * (x @ v) + c; return h, h.float().sum((0, 1))";
  Shapes shapes = kBatched;
  shapes["v"] = shapes["w"];
  EXPECT_EQ(lower::describe(lower_text(source, shapes).steps.at(0), trace(source, shapes)),
            "product 6 x 16 x 4 in 3 batches: x (bf16) times w (bf16) paired with v (bf16)\n"
            "  reads c (bf16)\n"
            "  writes result 0 (bf16)\n"
            "  writes result 1 (f32): sum over batches and rows");
}

std::string repeated(const std::string& statement, int times) {
  std::string source = "y = x\n";
  for (int i = 0; i < times; ++i) source += statement + "\n";
  return source + "return y";
}

TEST(Growth, WorkspaceIsReused) {
  const Shapes shapes = {{"x", {64, 64}}, {"w", {64, 64}}};
  EXPECT_EQ(lower_text(repeated("y = relu(y @ w)", 50), shapes).workspace_bytes,
            2 * 64 * 64 * bytes_of(DType::bf16));
}

TEST(Growth, InstructionsAreLinearInTheGraph) {
  const auto instructions = [](const std::string& statement, int times) {
    std::size_t count = 0;
    for (const lower::Step& step :
         lower_text(repeated(statement, times), {{"x", {12, 12}}, {"w", {12, 12}}}).steps) {
      count += step.program.size();
    }
    return count;
  };
  for (const char* statement :
       {"y = y * y + w", "y = y + y @ w", "y = y + y.mT", "y = softmax(y, 0) + y.sum(1)",
        "y = y + y.reshape(9, 16).mT.reshape(12, 12)", "y = y + cat((y[1:], y[:1]))",
        "y = y * cat((y[:, 6:], y[:, :6]), 1).mT", "y = y + y.reshape(2, 72).mT.reshape(12, 12)"}) {
    EXPECT_LT(instructions(statement, 120), 5 * instructions(statement, 30)) << statement;
  }
}

TEST(Growth, TheLargestGraphLowers) {
  const auto pipeline = lower_text(repeated("y = y * w", ir::kMaxNodes - 2), {{"x", {8}}, {"w", {8}}});
  EXPECT_EQ(pipeline.steps.at(0).program.size(), ir::kMaxNodes);
}

TEST(Growth, ManyResultsShareTheirWork) {
  constexpr int kResults = 600;
  std::string source = "y0 = x @ w\n";
  std::string results = "return y0";
  for (int i = 1; i < kResults; ++i) {
    source += text("y{} = y{} + c\n", i, i - 1);
    results += text(", y{}", i);
  }
  Random random(0);
  const Call call(trace(source + results, {{"x", {2, 2}}, {"w", {2, 2}}, {"c", {2}}}), random);
  const lower::Pipeline pipeline = lower::lower(call.problem(), kUsualCapabilities);
  std::size_t instructions = 0;
  for (const lower::Step& step : pipeline.steps) instructions += step.program.size();
  EXPECT_LT(instructions, 3 * kResults);
  EXPECT_EQ(first_fault(pipeline, kUsualCapabilities, call), "");
}

}  // namespace
}  // namespace fusemm::test
