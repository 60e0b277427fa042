// Each main loop keeps all its values in registers, under several epilogues and for each generation of GPU.
#include <gmock/gmock.h>

#include <optional>
#include <regex>
#include <string>

#include "core/config_text.hpp"
#include "gpu/nvrtc_fixture.hpp"
#include "support/text_graph.hpp"

namespace fusemm::test {
namespace {

using testing::HasSubstr;

/// The first thing in the assembler's log that would make a kernel slow, or nothing.
std::string fault_in(const std::string& log) {
  if (log.find("bytes stack frame") == std::string::npos) return "the log has no account of the stack";
  // A rolled loop over registers takes stack and reports no spill. C7508 is a setmaxnreg that was ignored.
  static const std::regex faults(R"(\b[1-9]\d* bytes (stack frame|spill \w+)|C7508|C75\d\d.*serialized)");
  std::smatch found;
  return std::regex_search(log, found, faults) ? found.str() : "";
}

struct Layer {
  const char* text;
  std::vector<Dims> shapes;
};

constexpr std::int64_t kSize = 2048;
const Dims kSquare{kSize, kSize};
const Layer kPlain{"D = X @ mT(W)", {kSquare, kSquare}};
const Layer kTransposed{"D = mT(X) @ W", {kSquare, kSquare}};
const Layer kBackward{"D = G @ W", {kSquare, kSquare}};
const Layer kGelu{"D = gelu(X @ mT(W) + B)", {kSquare, kSquare, {kSize}}};
const Layer kGated{"D = silu(X @ mT(W)) * (X @ mT(V))", {kSquare, kSquare, kSquare}};
const Layer kResidual{"H = X @ mT(W) + R; return H, H * G, sum(square(cast(H, f32)), axis=1)",
                      {kSquare, kSquare, kSquare, {kSize}}};
const Layer kDropout{"D = dropout(X @ mT(W) + B, 0.1, seed=seed) + R",
                     {kSquare, kSquare, {kSize}, {}, kSquare}};
const Layer kMaxima{"H = relu(X @ W + R); return H, amax(H, axis=0), argmax(H, axis=1)",
                    {kSquare, kSquare, kSquare}};
const Layer kLoss{"D = logsumexp(cast(X @ mT(W), f32), axis=1)", {kSquare, kSquare}};
const Layer kLongLoss{kLoss.text, {{8192, kSize}, {151'936, kSize}}};
const Layer kSoftmax{"D = softmax(X @ mT(W), axis=-1)", {kSquare, {128, kSize}}};
const Layer kOdd{"D = X @ mT(W) + B", {{2047, 2051}, {2049, 2051}, {2049}}};
const Layer kOddLogits{"D = cast(X @ mT(W), f32)", {kSquare, {2049, kSize}}};
const Layer kDecode{"D = silu(X @ mT(W)) * (X @ mT(V))", {{2, kSize}, kSquare, kSquare}};
const Layer kSum{"D = G @ W + H @ mT(V)", {kSquare, kSquare, {kSize, 520}, {kSize, 520}}};
const Layer kLora{"D = X @ mT(W) + 2 * ((X @ mT(A)) @ mT(B))", {kSquare, kSquare, {16, kSize}, {kSize, 16}}};
const Layer kLongSum{"D = G @ mT(W) + H @ mT(V)",
                     {{kSize, 12'288}, {kSize, 12'288}, {kSize, 8192}, {kSize, 8192}}};
const Layer kDecodeSum{"D = G @ mT(W) + 2 * (H @ mT(V))", {{2, kSize}, kSquare, {2, 16}, {kSize, 16}}};

const Layer kNorm{"D = layer_norm(X, (2048,), G, B)", {kSquare, {kSize}, {kSize}}};
const Layer kWideSoftmax{"D = softmax(X, axis=-1)", {{512, 50'264}}};
const Layer kProjections{"H = rms_norm(X, (2048,), G); return H @ mT(Q), gelu(H @ mT(K))",
                         {{2, kSize}, {kSize}, kSquare, {512, kSize}}};
constexpr const char* kMovedNorm = "D = gelu(rms_norm(X + A @ mT(O), (2048,), G) @ mT(W))";
const Layer kBlock{kMovedNorm, {kSquare, kSquare, kSquare, {kSize}, kSquare}};
const Layer kDecodeBlock{kMovedNorm, {{16, kSize}, {16, kSize}, kSquare, {kSize}, kSquare}};

const Layer kFp8Gradients{"return G @ W, mT(G) @ X", {{2047, kSize}, kSquare, {2047, kSize}}};
const Layer kQuantizedResult{"D = quantize(relu(X @ mT(W)), e4m3, 128)", {kSquare, kSquare}};

const Dims kExperts{8, kSize, kSize};
const Layer kGathered{"G, U = chunk(grouped_mm(X[places], mT(W), ends), 2, axis=-1); D = silu(G) * U",
                      {kSquare, {kSize}, kExperts, {8}}};
const Layer kLongGathered{kGathered.text, {kSquare, {16 * kSize}, {8, 8 * kSize, kSize}, {8}}};
const Layer kGatheredK{"D = grouped_mm(mT(G), X[places], ends)", {kSquare, kSquare, {kSize}, {8}}};
const Layer kScattered{"D = index_copy(C, 0, places, X @ mT(W) + R[places])",
                       {kSquare, {kSize}, kSquare, kSquare, kSquare}};
const Layer kSummed{"D = index_add(X @ mT(W), 0, places, R)", {kSquare, kSquare, {kSize}, kSquare}};

struct Case {
  const char* name;
  int capability;
  const char* config;
  const Layer& layer;
  DType dtype = DType::bf16;
  Precision precision = Precision::strict;
  std::optional<CodeType> weights;

  [[nodiscard]] lower::Problem problem() const {
    lower::Problem made{graph_of(layer.text, layer.shapes, dtype)};
    for (const Dims& shape : layer.shapes) made.arguments.push_back({contiguous_strides(shape)});
    for (const ir::NodeId id : made.graph.results) {
      made.results.push_back({contiguous_strides(made.graph.nodes[id].shape)});
    }
    if (weights) made.arguments[1].quantized = {*weights, layer.shapes[1], BlockShape::group(128)};
    return made;
  }

  friend void PrintTo(const Case& shown, std::ostream* out) { *out << shown.name; }
};

const Case kCases[] = {
    {"CooperativeGelu", 90, "mainloop=wgmma tile=128x256x64 cluster=2x1", kGelu},
    {"CooperativeResidual", 90, "mainloop=wgmma tile=128x256x64", kResidual},
    {"CooperativeGatedStreamK", 90, "mainloop=wgmma tile=128x256x64 stream_k=yes", kGated},
    {"PingpongMaxima", 90, "mainloop=wgmma tile=128x128x64 pingpong=yes", kMaxima, DType::f16},
    {"PingpongDropout", 90, "mainloop=wgmma tile=128x128x64 pingpong=yes", kDropout},
    {"CooperativeDropout", 90, "mainloop=wgmma tile=128x256x64", kDropout},
    {"PingpongLoss", 90, "mainloop=wgmma tile=128x192x64 pingpong=yes", kLoss},
    {"PingpongPacedLoss", 90, "mainloop=wgmma tile=128x192x64 pingpong=yes", kLongLoss},
    {"WgmmaSoftmax", 90, "mainloop=wgmma", kSoftmax},
    {"WgmmaPacked", 90, "mainloop=wgmma", kOdd},
    {"PingpongOddLogits", 90, "mainloop=wgmma tile=128x192x64 pingpong=yes stream_k=no skew=1", kOddLogits},
    {"WgmmaSwappedSplit", 90, "mainloop=wgmma swap_operands=yes split_k=2", kDecode},
    {"WgmmaTf32", 90, "mainloop=wgmma", kGelu, DType::f32, Precision::tf32},
    {"WgmmaSplitF32", 90, "", kTransposed, DType::f32, Precision::split},
    {"AmpereSplitF32", 80, "", kPlain, DType::f32, Precision::split},
    {"WgmmaInt4", 90, "mainloop=wgmma", kGelu, DType::bf16, Precision::strict, CodeType::int4},
    {"WgmmaTransposedInt4", 90, "mainloop=wgmma", kBackward, DType::bf16, Precision::strict, CodeType::int4},
    {"WgmmaFp8", 90, "mainloop=wgmma", kPlain, DType::e4m3},
    {"TransposedFp8Operands", 90, "mainloop=wgmma tile=128x128x128", kFp8Gradients, DType::bf16,
     Precision::fp8},
    {"WgmmaQuantizedResult", 90, "mainloop=wgmma tile=128x128x64", kQuantizedResult},
    {"MmaF64", 90, "mainloop=mma", kPlain, DType::f64},
    {"AmpereGelu", 80, "mainloop=mma", kGelu},
    {"AmpereDropout", 80, "mainloop=mma", kDropout},
    {"AmperePacked", 80, "mainloop=mma pack_a=yes pack_b=yes", kOdd},
    {"AmpereTf32", 80, "mainloop=mma", kTransposed, DType::f32, Precision::tf32},
    {"AmpereInt4", 80, "mainloop=mma", kPlain, DType::f16, Precision::strict, CodeType::int4},
    {"SmallAmpereResidual", 86, "mainloop=mma", kResidual},
    {"AdaGatedSplit", 89, "mainloop=mma tile=256x128x64 split_k=2", kGated},
    {"BlackwellMaxima", 120, "mainloop=mma", kMaxima, DType::f16},
    {"BlackwellGated", 120, "mainloop=mma", kGated},
    {"SimtResidual", 90, "mainloop=simt", kResidual, DType::f32},
    {"TuringSoftmax", 75, "mainloop=simt", kSoftmax, DType::f16},
    {"GemvGated", 90, "mainloop=gemv", kDecode},
    {"GemvSplit", 80, "mainloop=gemv split_k=2", kDecode, DType::f32},
    {"CooperativeSum", 90, "mainloop=wgmma tile=128x256x64 cluster=2x1", kSum},
    {"CooperativeSumStreamK", 90, "mainloop=wgmma tile=128x256x64 stream_k=yes", kSum},
    {"PingpongLora", 90, "mainloop=wgmma tile=128x128x64 pingpong=yes", kLora},
    {"WgmmaLongSum", 90, "mainloop=wgmma split_k=1 stream_k=no", kLongSum},
    {"WgmmaFp8Sum", 90, "mainloop=wgmma", kDecodeSum, DType::e4m3},
    {"AmpereSum", 80, "mainloop=mma", kSum},
    {"AmpereLoraSplit", 80, "mainloop=mma tile=64x128x32 split_k=2", kLora, DType::f16},
    {"SimtSum", 90, "mainloop=simt", kSum, DType::f32},
    {"GemvSum", 90, "mainloop=gemv", kDecodeSum},
    {"LongRows", 90, "", kNorm},
    {"LongestRows", 80, "", kWideSoftmax},
    {"SiblingsWithPrologue", 90, "", kProjections},
    {"AmpereSiblingsWithPrologue", 80, "", kProjections},
    {"CooperativeMovedNorm", 90, "tile=128x256x64", kBlock},
    {"ClusterSumMovedNorm", 90, "swap_operands=yes split_k=4 split_in_cluster=yes", kDecodeBlock},
    {"PingpongGathered", 90, "mainloop=wgmma tile=128x192x64 pingpong=yes", kGathered},
    {"CooperativePacedGathered", 90, "mainloop=wgmma tile=128x256x64 cluster=1x1", kLongGathered},
    {"CooperativeGatheredK", 90, "mainloop=wgmma tile=256x128x64 cluster=1x2", kGatheredK},
    {"WgmmaScattered", 90, "mainloop=wgmma", kScattered},
    {"WgmmaSummed", 90, "mainloop=wgmma", kSummed},
    {"AmpereGathered", 80, "mainloop=mma tile=128x128x64 warps=2x4x1", kGathered},
};

class Kernels : public WithNvrtc, public testing::WithParamInterface<Case> {};

TEST_P(Kernels, UseNoStackAndKeepWgmmaAsynchronous) {
  const Case& tested = GetParam();
  if (cuda::target_for(tested.capability, cuda::nvrtc_info()).starts_with("compute"))
    GTEST_SKIP() << "this NVRTC leaves the assembling to the driver";
  const Options options{.precision = tested.precision, .config = parse_config(tested.config)};
  for (const cuda::Compiled& module : compile_plan(tested.problem(), tested.capability, options)) {
    EXPECT_EQ(fault_in(module.log), "") << module.log;
  }
}

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(kCases), testing::PrintToStringParamName());

using SplitOnAda = WithNvrtc;

// With 128 accumulators in a thread, the fix-up may spill a few words, outside the main loop.
TEST_F(SplitOnAda, ThePlannersTileSpillsNoMoreThanTheManualSays) {
  const Case tested{"", 89, "mainloop=mma split_k=2", kGated};
  const Options options{.config = parse_config(tested.config)};
  for (const cuda::Compiled& module : compile_plan(tested.problem(), tested.capability, options)) {
    std::smatch stack;
    ASSERT_TRUE(std::regex_search(module.log, stack, std::regex(R"((\d+) bytes stack frame)"))) << module.log;
    EXPECT_LE(std::stoi(stack[1]), 32) << module.log;
  }
}

using TheCheck = WithNvrtc;

TEST_F(TheCheck, FindsAnEmptyLog) { EXPECT_THAT(fault_in(""), HasSubstr("no account")); }

TEST_F(TheCheck, FindsAStack) {
  const std::string source = R"(
    extern "C" __global__ void kernel(int* data) {
      int local[64] = {};
      for (int i = 0; i < data[0]; ++i) ++local[data[i]];
      data[0] = local[data[1]];
    })";
  EXPECT_THAT(fault_in(cuda::compile(source, 90).log), HasSubstr("bytes stack frame"));
}

TEST_F(TheCheck, FindsSerializedWgmma) {
  // The sums change between two multiplies of one group.
  const std::string source = R"(
    extern "C" __global__ void kernel(float4* data, unsigned long long tile) {
      float4 sums = *data;
      asm volatile("wgmma.fence.sync.aligned;");
      for (int i = 0; i < 2; ++i) {
        sums.x *= sums.y;
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                     : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) : "l"(tile));
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
      *data = sums;
    })";
  EXPECT_THAT(fault_in(cuda::compile(source, 90).log), HasSubstr("serialized"));
}

}  // namespace
}  // namespace fusemm::test
