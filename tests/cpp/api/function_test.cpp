#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <thread>

#include "fusemm/fusemm.hpp"
#include "support/host_tensor.hpp"

namespace fusemm {
namespace {

using test::HostTensor;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

HostTensor holding(const Dims& shape, const std::vector<double>& values, DType dtype = DType::f32) {
  HostTensor tensor(dtype, shape);
  for (std::int64_t index = 0; index < tensor.size(); ++index) tensor.set(index, values.at(index));
  return tensor;
}

std::vector<double> contents(const HostTensor& tensor) {
  std::vector<double> values(tensor.size());
  for (std::int64_t index = 0; index < tensor.size(); ++index) values[index] = tensor.get(index);
  return values;
}

template <class Change>
TensorView changed(TensorView view, Change change) {
  change(view);
  return view;
}

Value scaled_sum(const Value& a, const Value& b, const Value& c, const Value& alpha) {
  return alpha * matmul(a, b) + c;
}

class Api : public testing::Test {
 protected:
  HostTensor a = holding({2, 2}, {1, 2, 3, 4});
  HostTensor b = holding({2, 2}, {0, 1, 1, 1});  // a @ b is 2, 3, 4, 7.
  HostTensor c = holding({2, 2}, {10, 20, 30, 40});
  HostTensor out{DType::f32, {2, 2}};
  HostTensor row{DType::f32, {2}};
  Function update = jit(scaled_sum);
  Function two_products = jit([](auto x, auto y) { return matmul(matmul(x, y), y); });
};

TEST_F(Api, ACallableMayReturnAValueATupleOrAVector) {
  update({a.view(), b.view(), c.view(), 2.0}, {out.view()});
  EXPECT_THAT(contents(out), ElementsAre(14, 26, 38, 54));

  const auto with_maxima = jit([](const Value& x, const Value& y) {
    const auto h = matmul(x, y);
    return std::tuple{h, amax(h, {-1})};
  });
  with_maxima({a.view(), b.view()}, {out.view(), row.view()});
  EXPECT_THAT(contents(out), ElementsAre(2, 3, 4, 7));
  EXPECT_THAT(contents(row), ElementsAre(3, 7));

  const auto by_row = jit([](auto x) { return unbind(x > 2); });
  EXPECT_THAT(by_row.result_types({a.view()}),
              ElementsAre(TensorType{DType::boolean, {2}}, TensorType{DType::boolean, {2}}));
}

TEST_F(Api, AGradientIsTwoFunctions) {
  const auto squared = jit([](auto x, auto y, auto alpha) { return square(alpha * matmul(x, y)); });
  const Gradient passes = squared.differentiate({a.view(), b.view(), 1.0}, {0});
  EXPECT_THAT(passes.kept_arguments, ElementsAre(1, 2));
  EXPECT_THAT(passes.kept_results, ElementsAre(1));

  HostTensor product(DType::f32, {2, 2});
  passes.forward({a.view(), b.view(), 0.5}, {out.view(), product.view()});
  EXPECT_THAT(contents(out), ElementsAre(1, 2.25, 4, 12.25));
  // (c * product / 2) @ transpose(b)
  passes.backward({b.view(), 0.5, product.view(), c.view()}, {out.view()});
  EXPECT_THAT(contents(out), ElementsAre(30, 40, 140, 200));

  const TensorView nowhere(nullptr, DType::f32, {2, 2});
  EXPECT_EQ(passes.forward.plan({nowhere, nowhere, 0.5}).launches, 1);
  EXPECT_THAT(passes.backward.plan({nowhere, 0.5, nowhere, nowhere}).report, HasSubstr("product 2 x 2 x 2"));

  const auto wrong_shape = [&] { return passes.forward.result_types({row.view(), b.view(), 0.5}); };
  EXPECT_THAT(wrong_shape, ThrowsMessage<InvalidArgument>(HasSubstr("differentiated for f32 [2, 2]")));
  for (const int position : {-1, 2, 3}) {
    EXPECT_THROW((void)squared.differentiate({a.view(), b.view(), 1.0}, {position}), InvalidArgument);
  }
}

TEST_F(Api, ALossAndASearchShareAProduct) {
  const auto score = jit([](auto x, auto y, auto labels) {
    const Value logits = matmul(x, y);
    return std::tuple{cross_entropy(logits, labels, {.reduction = LossReduction::none}),
                      topk(logits, 2).first};
  });
  HostTensor labels = holding({2}, {1, 0}, DType::i64);
  score({a.view(), b.view(), labels.view()}, {row.view(), out.view()});
  EXPECT_NEAR(row.get(0), std::log1p(std::exp(-1)), 1e-6);
  EXPECT_NEAR(row.get(1), std::log1p(std::exp(3)), 1e-6);
  EXPECT_THAT(contents(out), ElementsAre(3, 2, 7, 4));
}

TEST_F(Api, TextParsesAndPrints) {
  const Function parsed = parse("d = alpha * (x @ y); return sum(d, axis=0)");
  EXPECT_THAT(parsed.argument_names(), ElementsAre("alpha", "x", "y"));
  const std::vector<Argument> arguments = {0.5, a.view(), b.view()};
  parse(parsed.text(arguments))(arguments, {row.view()});
  EXPECT_THAT(contents(row), ElementsAre(3, 5));
}

TEST_F(Api, CopiesShareOneTraceForEachSignature) {
  int traces = 0;
  const Function scale = jit([&](auto x, auto factor) { return ++traces, x * factor; });
  const Function copy = scale;  // NOLINT(performance-unnecessary-copy-initialization)
  scale({a.view(), 2.0}, {out.view()});
  copy({changed(a.view(), [](auto& v) { v.strides = {1, 2}; }), 3.0}, {out.view()});
  EXPECT_THAT(contents(out), ElementsAre(3, 9, 6, 12));
  EXPECT_EQ(traces, 1);
  copy({a.view(), b.view()}, {out.view()});
  EXPECT_EQ(traces, 2);
}

TEST_F(Api, TheStrideOfAnAxisOfOneIsNoNewLayout) {
  const auto top_row = [&](std::int64_t stride) {
    return TensorView(a.data(), DType::f32, {1, 2}, {stride, 1});
  };
  const TensorView result(row.data(), DType::f32, {1, 2});
  matmul(top_row(2), b.view(), result);
  const std::int64_t hits = stats().cache_hits;
  matmul(top_row(std::numeric_limits<std::int64_t>::min()), b.view(), result);
  EXPECT_EQ(stats().cache_hits, hits + 1);
  EXPECT_THAT(contents(row), ElementsAre(2, 3));
}

TEST_F(Api, MatmulRoundsOnceToTheOutputsType) {
  HostTensor x = holding({2}, {256, 1}, DType::bf16);
  HostTensor y = holding({2}, {1, 1}, DType::bf16);
  for (const auto& [dtype, sum] : {std::pair{DType::f32, 257}, {DType::bf16, 256}, {DType::i8, 127}}) {
    HostTensor result(dtype, {});
    matmul(x.view(), y.view(), result.view());
    EXPECT_EQ(result.get(0), sum);
  }
}

TEST_F(Api, MatmulKeepsOptionsApart) {
  matmul(a.view(), b.view(), out.view());
  EXPECT_THROW(matmul(a.view(), b.view(), out.view(), {.config = {.mainloop = Mainloop::wgmma}}),
               Unsupported);
}

TEST_F(Api, AddmmFollowsBlas) {
  addmm(c.view(), a.view(), b.view(), c.view(), 2, -1);
  EXPECT_THAT(contents(c), ElementsAre(-6, -14, -22, -26));
  addmm(out.view(), a.view(), b.view(), out.view(), 0.5, 0);  // It holds NaNs.
  EXPECT_THAT(contents(out), ElementsAre(1, 1.5, 2, 3.5));
}

TEST_F(Api, AddmmKeepsEveryBitOfAnInteger) {
  constexpr int kDepth = 2001;
  constexpr int kProduct = 127 * 127 * kDepth;  // Odd, and past what f32 holds.
  constexpr int kAddend = (1 << 30) + 1;
  HostTensor codes = holding({kDepth}, std::vector<double>(kDepth, 127), DType::i8);
  HostTensor addend = holding({}, {kAddend}, DType::i32);
  for (const DType dtype : {DType::i32, DType::i64, DType::f64}) {
    HostTensor total(dtype, {});
    addmm(addend.view(), codes.view(), codes.view(), total.view(), 1, 0);
    EXPECT_EQ(total.get(0), kProduct);
    addmm(addend.view(), codes.view(), codes.view(), total.view(), 3, -1);
    EXPECT_EQ(total.get(0), 3 * kProduct - kAddend);
  }
}

TEST_F(Api, Log2IsExactAtPowersOfTwo) {
  for (const auto& [dtype, least, most] : {std::tuple(DType::f32, -149, 127), {DType::f64, -1074, 1023}}) {
    HostTensor powers(dtype, {most - least + 1});
    HostTensor exponents(dtype, powers.shape());
    for (int exponent = least; exponent <= most; ++exponent)
      powers.set(exponent - least, std::ldexp(1.0, exponent));
    parse("log2(x)")({powers.view()}, {exponents.view()});
    for (int exponent = least; exponent <= most; ++exponent)
      ASSERT_EQ(exponents.get(exponent - least), exponent);
  }
}

TEST_F(Api, PlanningNeedsNoMemory) {
  const TensorView huge(nullptr, DType::f32, {1 << 20, 1 << 20});
  const Plan plan = two_products.plan({huge, huge});
  EXPECT_EQ(plan.launches, 2);
  EXPECT_GE(plan.workspace_bytes, std::size_t{4} << 40);
}

TEST_F(Api, ALaunchOutlivesItsFunctionAndReadsCurrentContents) {
  const Launch launch = parse("z = x @ y @ y").prepare({a.view(), b.view()}, {out.view()});
  EXPECT_TRUE(std::isnan(out.get(0)));
  a.set(0, 0);
  launch();
  EXPECT_THAT(contents(out), ElementsAre(2, 4, 7, 11));
}

TEST_F(Api, EachCopyOfALaunchHasItsOwnAddressesAndScalars) {
  HostTensor other(DType::f32, {2, 2});
  const Launch first = update.prepare({a.view(), b.view(), c.view(), 1.0}, {out.view()});
  Launch second = first;
  const Stats before = stats();
  second.rebind({b.view(), b.view(), a.view(), 10.0}, {other.view()});
  second();
  first();
  EXPECT_THAT(contents(out), ElementsAre(12, 23, 34, 47));
  EXPECT_THAT(contents(other), ElementsAre(11, 12, 13, 24));
  EXPECT_EQ(stats().cache_hits, before.cache_hits);
}

TEST_F(Api, ARefusedRebindingNamesItsCauseAndChangesNothing) {
  Launch launch = update.prepare({a.view(), b.view(), c.view(), 1.0}, {out.view()});
  HostTensor shifted(DType::f32, {2, 2}, {2, 1}, 1);
  const auto refusal = [&](const Argument& left, const TensorView& result) {
    try {
      launch.rebind({left, a.view(), c.view(), 5.0}, {result});
    } catch (const InvalidArgument& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  const auto with = [&](auto change) { return refusal(changed(b.view(), change), out.view()); };
  EXPECT_EQ(with([](TensorView& view) { view.dtype = DType::i32; }),
            "argument 'arg0' is int32 [2, 2], but the launch was prepared for f32 [2, 2]: prepare another");
  EXPECT_THAT(with([](TensorView& view) { view.shape = {1, 2}; }), HasSubstr("is f32 [1, 2]"));
  EXPECT_THAT(with([](TensorView& view) { view.strides = {1, 2}; }), HasSubstr("has strides [1, 2]"));
  EXPECT_THAT(with([](TensorView& view) { view.strides = {1}; }), HasSubstr("each axis needs one stride"));
  EXPECT_THAT(with([](TensorView& view) { view.device = Device::cuda(); }), HasSubstr("is on cuda:0"));
  EXPECT_THAT(with([](TensorView& view) { view.data = nullptr; }), HasSubstr("null address"));
  EXPECT_THAT(refusal(2.0, out.view()), HasSubstr("is a scalar"));
  EXPECT_THAT(refusal(quantize(b.view(), CodeType::int8, {}), out.view()), HasSubstr("int8 codes"));
  EXPECT_THAT(refusal(b.view(), shifted.view()), HasSubstr("aligned to 4 bytes"));
  EXPECT_THAT(refusal(b.view(), b.view()), HasSubstr("operand of a product"));
  EXPECT_THAT(refusal(b.view(), c.view()), HasSubstr("not prepared in place"));
  EXPECT_THAT(
      [&] {
        launch.rebind({a.view(), b.view(), c.view(), 1.0, out.view()}, {});
      },
      ThrowsMessage<InvalidArgument>(HasSubstr("takes 4 arguments")));
  launch();
  EXPECT_THAT(contents(out), ElementsAre(12, 23, 34, 47));
}

TEST_F(Api, ALaunchInPlaceMayBeReboundInPlaceOrApart) {
  Launch launch = update.prepare({a.view(), b.view(), out.view(), 1.0}, {out.view()});
  launch.rebind({a.view(), b.view(), c.view(), 1.0}, {c.view()});
  launch();
  launch.rebind({a.view(), b.view(), c.view(), 1.0}, {out.view()});
  launch();
  EXPECT_THAT(contents(out), ElementsAre(14, 26, 38, 54));
}

TEST_F(Api, ALaunchApartMayBeReboundToInterleavedViews) {
  HostTensor both = holding({2, 2, 4}, {10, 20, 0, 0, 0, 0, 0, 0, 30, 40, 0, 0, 0, 0, 0, 0});
  HostTensor apart(DType::f32, {2, 2}, {8, 1});
  const TensorView side(both.data(), DType::f32, {2, 2}, {8, 1});
  const TensorView between(static_cast<float*>(both.data()) + 4, DType::f32, {2, 2}, {8, 1});
  Launch launch = update.prepare({a.view(), b.view(), side, 1.0}, {apart.view()});
  launch.rebind({a.view(), b.view(), side, 1.0}, {between});
  launch();
  EXPECT_THAT(contents(both), ElementsAre(10, 20, 0, 0, 12, 23, 0, 0, 30, 40, 0, 0, 34, 47, 0, 0));
}

TEST_F(Api, ALaunchMayBeGivenAnotherWorkspace) {
  const std::size_t bytes = two_products.plan({a.view(), b.view()}).workspace_bytes;
  const OwnedTensor memory = allocate_tensor(DType::u8, {static_cast<std::int64_t>(bytes)});
  const std::span workspace(static_cast<char*>(memory.view.data), bytes);
  std::ranges::fill(workspace, 1);
  Launch launch = two_products.prepare({b.view(), b.view()}, {out.view()});
  EXPECT_THAT(
      [&] {
        launch.rebind({a.view(), b.view()}, {out.view()}, workspace.data(), bytes - 1);
      },
      ThrowsMessage<InvalidArgument>(HasSubstr("needs")));
  launch.rebind({a.view(), b.view()}, {out.view()}, workspace.data(), bytes);
  launch();
  EXPECT_THAT(contents(out), ElementsAre(3, 5, 7, 11));
  EXPECT_LT(std::ranges::count(workspace, 1), std::ssize(workspace));
  EXPECT_THAT(
      [&] {
        launch.rebind({a.view(), b.view()}, {{workspace.data(), DType::f32, {2, 2}}});
      },
      ThrowsMessage<InvalidArgument>(HasSubstr("the workspace shares memory")));
}

TEST_F(Api, TensorsAreAllocatedAndCopied) {
  const OwnedTensor owned = allocate_tensor(DType::f32, {2, 2});
  copy_tensor(a.view(), owned.view);
  copy_tensor(owned.view, out.view());
  EXPECT_EQ(allocate_tensor(DType::f32, {0, 2}).memory, nullptr);
  EXPECT_THROW(allocate_tensor(DType::f32, {-1}), InvalidArgument);
  EXPECT_THROW(copy_tensor(row.view(), out.view()), InvalidArgument);
  EXPECT_THROW(copy_tensor({b.data(), DType::f32, {2, 2}, {1, 2}}, out.view()), InvalidArgument);
  EXPECT_THROW(copy_tensor({nullptr, DType::f32, {2, 2}}, out.view()), InvalidArgument);
  EXPECT_THROW(copy_tensor(out.view(), out.view()), InvalidArgument);
  EXPECT_THAT(contents(out), ElementsAre(1, 2, 3, 4));
}

TEST_F(Api, TheCallersWorkspaceIsCheckedAndUsed) {
  const std::size_t bytes = two_products.plan({a.view(), b.view()}).workspace_bytes;
  std::vector<char> memory(bytes + 2 * kWorkspaceAlignment);
  void* start = memory.data();
  std::size_t room = memory.size();
  auto* workspace = static_cast<char*>(std::align(kWorkspaceAlignment, bytes, start, room));
  const auto run = [&](void* address, std::size_t size, const TensorView& result) {
    two_products({a.view(), b.view()}, {result}, {.workspace = address, .workspace_bytes = size});
  };
  EXPECT_THAT([&] { run(workspace, bytes - 1, out.view()); },
              ThrowsMessage<InvalidArgument>(HasSubstr("needs")));
  EXPECT_THAT([&] { run(workspace + 16, bytes, out.view()); },
              ThrowsMessage<InvalidArgument>(HasSubstr("256")));
  EXPECT_THAT(
      [&] {
        run(workspace, bytes, TensorView(workspace + 16, DType::f32, {2, 2}));
      },
      ThrowsMessage<InvalidArgument>(HasSubstr("workspace shares memory with output 0")));
  EXPECT_THAT(memory, testing::Each(0));
  run(workspace, bytes, out.view());
  EXPECT_THAT(contents(out), ElementsAre(3, 5, 7, 11));
  EXPECT_THAT(memory, testing::Contains(testing::Ne(0)));
}

TEST_F(Api, AnUpdateWritesItsArgument) {
  const auto put = jit([](Value cache, Value x, Value w, Value place) {
    return fusemm::update(cache, index_copy(cache, 0, place, matmul(index(x, {place}), w)));
  });
  HostTensor cache = holding({2, 2}, {9, 9, 9, 9});
  HostTensor place = holding({1}, {1}, DType::i32);
  const auto run = [&](const TensorView& result) {
    put({cache.view(), a.view(), b.view(), place.view()}, {result});
  };
  run(cache.view());
  EXPECT_THAT(contents(cache), ElementsAre(9, 9, 4, 7));
  EXPECT_THAT([&] { run(out.view()); },
              ThrowsMessage<InvalidArgument>(HasSubstr("must be that very tensor")));
  place.set(0, 2);
  EXPECT_THAT([&] { run(cache.view()); }, ThrowsMessage<InvalidArgument>(HasSubstr("holds the index 2")));
  EXPECT_THAT(contents(cache), ElementsAre(9, 9, 4, 7));
}

TEST_F(Api, BadCallsAreRefusedBeforeAnyWrite) {
  struct Case {
    std::vector<Argument> arguments;
    std::vector<TensorView> results;
    std::string message;
  };
  const auto with_b = [&](auto change) {
    return std::vector<Argument>{a.view(), changed(b.view(), change), c.view(), 1.0};
  };
  const auto good = with_b([](auto&) {});
  const std::vector<Case> cases = {
      {{a.view()}, {c.view()}, "takes 4 arguments (arg0, arg1, arg2, arg3), but 1"},
      {good, {}, "1 results, but 0 outputs"},
      {good, {row.view()}, "output 0 is f32 [2], but the result is f32 [2, 2]"},
      {good, {changed(c.view(), [](auto& v) { v.dtype = DType::i32; })}, "output 0 is int32"},
      {good,
       {changed(c.view(),
                [](auto& v) {
                  v.strides = {1, 1};
                })},
       "shares memory with itself"},
      {good,
       {changed(c.view(),
                [](auto& v) {
                  v.strides = {1, 2};
                })},
       "'arg2', which is read at other places"},
      {good, {b.view()}, "'arg1', which is an operand of a product"},
      {with_b([](auto& v) { v.device = Device::cuda(1); }),
       {c.view()},
       "'arg1' is on cuda:1, but argument 'arg0'"},
      {with_b([](auto& v) { v.data = nullptr; }), {c.view()}, "'arg1' has a null address"},
      {with_b([](auto& v) { v.data = static_cast<char*>(v.data) + 2; }), {c.view()}, "not a multiple"},
      {with_b([](auto& v) { v.strides = {1}; }), {c.view()}, "each axis needs one stride"},
      {with_b([](auto& v) { v.strides[0] = std::int64_t{1} << 62; }),
       {c.view()},
       "overflow any address space"},
      {with_b([](auto& v) { v.strides[0] = -(std::int64_t{1} << 55); }),
       {c.view()},
       "overflow the address space"},
      {with_b([](auto& v) { v.shape[1] = -2; }), {c.view()}, "negative"},
  };
  update(good, {out.view()});  // Some of the cases will hit what this caches.
  for (const Case& bad : cases) {
    EXPECT_THAT([&] { update(bad.arguments, bad.results); },
                ThrowsMessage<InvalidArgument>(HasSubstr(bad.message)));
    EXPECT_THROW((void)update.prepare(bad.arguments, bad.results), InvalidArgument) << bad.message;
  }
  EXPECT_THAT(contents(c), ElementsAre(10, 20, 30, 40));
  EXPECT_THAT(contents(b), ElementsAre(0, 1, 1, 1));
}

TEST_F(Api, BadOptionsAreRefusedWhenTheFunctionIsMade) {
  EXPECT_THROW(jit(scaled_sum, {.level = 0}), InvalidArgument);
  EXPECT_THROW(jit(scaled_sum, {.config = {.split_k = 0}}), InvalidArgument);
  EXPECT_THROW(Function({}, nullptr), InvalidArgument);
}

TEST_F(Api, ThreadsShareAFunction) {
  std::atomic<int> right = 0;
  const auto work = [&](int alpha) {
    for (std::int64_t rows = 1; rows <= 20; ++rows) {
      HostTensor result(DType::f32, {rows, 2});
      update({TensorView(a.data(), DType::f32, {rows, 2}, {0, 1}), b.view(), 1.0, 1.0 * alpha},
             {result.view()});
      right += result.get(2 * rows - 1) == 3 * alpha + 1 ? 1 : 0;
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int alpha = 0; alpha < 4; ++alpha) threads.emplace_back(work, alpha);
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(right, 80);
}

TEST(PackedWeights, ActAsTheirMatrixInEveryCall) {
  HostTensor weights(DType::f32, {2, 128});
  for (std::int64_t index = 0; index < weights.size(); ++index)
    weights.set(index, static_cast<double>(index));
  const Packed packed(weights.view(), 0);
  weights.set(0, 99);
  HostTensor x = holding({1, 2}, {1, -2});
  HostTensor out(DType::f32, {1, 128});
  matmul(x.view(), packed, out.view());
  for (int column = 0; column < 128; ++column) EXPECT_EQ(out.get(column), column - 2 * (128 + column));

  const auto packing = [](const TensorView& matrix) { return [matrix] { Packed{matrix}; }; };
  EXPECT_THAT(packing({nullptr, DType::f32, {2, 2}}),
              ThrowsMessage<InvalidArgument>(HasSubstr("null address")));
  EXPECT_THAT(packing({nullptr, DType::f32, {2, 2}, Device::cuda()}),
              ThrowsMessage<Unsupported>(HasSubstr("cuda:0")));
  EXPECT_THROW(packing({nullptr, DType::f32, {1LL << 40, 1LL << 40}, {0, 0}})(), InvalidArgument);
}

TEST(PackedWeights, HaveTheGradientOfTheirMatrix) {
  HostTensor weights = holding({2, 128}, std::vector<double>(256, 3));
  const Packed packed(weights.view(), 0);
  const Gradient passes = parse("sum(w * w)").differentiate({packed}, {0});
  HostTensor seed = holding({}, {0.5});
  HostTensor gradient(DType::f32, {2, 128});
  passes.backward({packed, seed.view()}, {gradient.view()});
  EXPECT_THAT(contents(gradient), testing::Each(3));
}

}  // namespace
}  // namespace fusemm
