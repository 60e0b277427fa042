#include "ir/builder.hpp"

#include <gmock/gmock.h>

#include "fusemm/error.hpp"
#include "ir/harness.hpp"
#include "ir/vocabulary.hpp"

namespace fusemm::ir::harness {
namespace {

auto is_refused_with(const char* words) {
  return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(words));
}

TEST(Builder, CppAndTextBuildTheSameGraph) {
  Builder builder;
  const Value x = builder.tensor("bf16_4x8", DType::bf16, {4, 8});
  const Value w = builder.tensor("bf16_6x8", DType::bf16, {6, 8});
  const Value alpha = builder.scalar("alpha");
  const Value h = gelu(matmul(x, transpose(w)) * alpha + 1);
  EXPECT_EQ(h.dtype(), DType::bf16);
  EXPECT_EQ(h.shape(), (Dims{4, 6}));
  EXPECT_EQ(builder.finish({h, amax(h, {-1})}),
            build("h = gelu(bf16_4x8 @ bf16_6x8.T * alpha + 1); return h, h.amax(-1)"));
}

TEST(Builder, SharesEqualNodesAndDropsDeadOnes) {
  const Graph graph = build("x = f32_3; unused = log(x); return exp(x) + exp(x), exp(x), exp(x)");
  EXPECT_EQ(operations(graph), "exp add");
  EXPECT_EQ(graph.results, (std::vector<NodeId>{2, 1, 1}));
}

TEST(Builder, ConstantsAreEqualByTheirBitsInRegisters) {
  const auto shared = [](const char* program) {
    const Graph graph = build(program);
    return graph.results[0] == graph.results[1];
  };
  EXPECT_FALSE(shared("f32_3 * 0.0, f32_3 * -0.0"));
  EXPECT_TRUE(shared("f32_3 * nan, f32_3 * -nan"));
  EXPECT_TRUE(shared("f32_3 * 0.1, f32_3 * 0.1000000000001"));
  EXPECT_FALSE(shared("f64_3 * 0.1, f64_3 * 0.1000000000001"));
  EXPECT_FALSE(shared("f16_3 * 0.1, f16_3 * 0.100001"));
}

TEST(Builder, AScalarBringsNoDoublesIntoNarrowArithmetic) {
  for (const Node& node : build("alpha * bf16_3 + beta").nodes) EXPECT_EQ(node.dtype, DType::bf16);
  for (const Node& node : build("sqrt(alpha * beta) * bf16_3").nodes) {
    EXPECT_TRUE(node.dtype == DType::bf16 || node.shape.empty());
  }
}

TEST(Builder, RefusesValuesOfOtherTraces) {
  Builder first;
  Builder second;
  const Value a = first.tensor("a", DType::f32, {2});
  const Value b = second.tensor("b", DType::f32, {2});
  EXPECT_THAT([&] { return a + b; }, is_refused_with("in another trace"));
  EXPECT_THAT([&] { return second.finish({a}); }, is_refused_with("in another trace"));
  first.finish({a});
  EXPECT_THAT([&] { return a + 1; }, is_refused_with("after its trace has ended"));
  EXPECT_THAT([&] { return b + a; }, is_refused_with("after its trace has ended"));
}

TEST(Builder, AValueOutlivesItsBuilderSafely) {
  const Value kept = Builder().tensor("a", DType::f32, {2});
  EXPECT_EQ(kept.shape(), Dims{2});
  EXPECT_THAT([&] { return exp(kept); }, is_refused_with("after its trace has ended"));
}

TEST(Builder, IndicesAndNumbersBelongToEveryTrace) {
  const Value indices = arange(3) * 2;
  for (const DType dtype : {DType::f16, DType::f64}) {
    Builder builder;
    EXPECT_EQ(builder.finish({builder.tensor("a", dtype, {3}) + indices}).nodes.back().dtype, dtype);
  }
}

TEST(Builder, RefusesBadArgumentsAndResults) {
  Builder builder;
  builder.scalar("a");
  EXPECT_THAT([&] { return builder.scalar("a"); }, is_refused_with("two arguments are named 'a'"));
  EXPECT_THAT([&] { return builder.tensor("b", DType::f32, {-1}); }, is_refused_with("negative size"));
  EXPECT_THAT([&] { return builder.finish({}); }, is_refused_with("at least one value"));
}

TEST(Builder, TakesAChainUpToTheLimitAndStopsALongerOneAtOnce) {
  Builder builder;
  Value x = builder.tensor("x", DType::f32, {2, 2});
  for (int node = 1; node < kMaxNodes; ++node) x = x + node;
  EXPECT_THAT([&] { return builder.finish({exp(x)}); }, is_refused_with("4096 nodes"));
  EXPECT_THAT([&] { return exp(exp(x)); }, is_refused_with("4096 nodes"));
  EXPECT_NO_THROW(check(builder.finish({x})));
}

TEST(Builder, VisitsASharedValueOnce) {
  Builder builder;
  Value x = builder.tensor("x", DType::f32, {2});
  for (int level = 0; level < 1000; ++level) x = x + x;
  EXPECT_EQ(builder.finish({x}).nodes.size(), 1001);
}

TEST(Vocabulary, KnowsEveryPrimitiveThatHasNoSyntaxOfItsOwn) {
  for (const OpInfo& op : kOps) {
    const bool has_other_spelling = op.kind == OpKind::source || op.name == "equal" ||
                                    op.name == "topk_positions" || op.name == "scaled_codes";
    EXPECT_TRUE(has_other_spelling || is_known(op.name)) << op.name;
  }
}

TEST(Vocabulary, EveryNameBuildsOrRefusesAnyArguments) {
  Builder builder;
  const Value x = builder.tensor("x", DType::f16, {2, 2});
  const std::vector<Term> samples = {x,         None(),         1,           0.5, true, "tanh",
                                     DType::i8, Integers{1, 0}, Values{x, x}};
  for (const std::string_view name : known_names()) {
    int built = 0;
    const auto attempt = [&](const std::vector<Term>& positional) {
      try {
        call(name, positional);
        ++built;
      } catch (const Error& error) {
        EXPECT_STRNE(error.what(), "");
      }
    };
    attempt({});
    EXPECT_EQ(built, 0) << name;
    for (const Term& first : samples) {
      attempt({first});
      attempt({x, first});
      attempt({x, 1, first, first});
    }
  }
}

}  // namespace
}  // namespace fusemm::ir::harness
