#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "api/memory.hpp"
#include "fusemm/fusemm.hpp"
#include "ir/builder.hpp"
#include "lower/lower.hpp"
#include "quantization/quantized.hpp"

namespace fusemm {
namespace {

/// Whole numbers from -7 to 7, times 1 or 2 by row and group of 32. So int4 holds them exactly.
std::vector<float> weights_of(std::int64_t rows, std::int64_t depth) {
  std::vector<float> weights;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t k = 0; k < depth; ++k) {
      weights.push_back(static_cast<float>(((row + k) % 15 - 7) * ((row + k / 32) % 2 + 1)));
    }
  }
  return weights;
}

class QuantizedWeights : public testing::Test {
 protected:
  /// The steps of x @ transpose(w[first_row:]).
  [[nodiscard]] lower::Pipeline lowered(const lower::Capabilities& capabilities,
                                        std::int64_t first_row) const {
    ir::Builder builder;
    const Value x = builder.tensor("x", DType::f32, {2, 160});
    const Value w = builder.tensor("w", DType::f32, {5, 160});
    const ir::Graph graph = builder.finish({linear(x, slice(w, 0, first_row, {}))});
    return lower::lower({graph, {{{160, 1}}, {.quantized = q.state()->form}}, {{{5, 1}}}}, capabilities);
  }

  std::vector<float> weights = weights_of(5, 160);
  TensorView view{weights.data(), DType::f32, {5, 160}};
  Quantized q = quantize(view, CodeType::int4, BlockShape::group(32));
};

TEST_F(QuantizedWeights, AreArgumentsOfFunctionsAndProducts) {
  std::vector<float> x(160);
  x[37] = 1;
  const TensorView row(x.data(), DType::f32, {160});
  std::array<float, 5> by_function{};
  std::array<float, 5> by_product{};
  const Function layer = jit([](const Value& a, const Value& w) { return linear(a, w); });
  layer({row, q}, {{by_function.data(), DType::f32, {5}}});
  matmul(row, q.transposed(), {by_product.data(), DType::f32, {5}});
  EXPECT_EQ(by_function, (std::array<float, 5>{0, 1, 4, 3, 8}));
  EXPECT_EQ(by_product, by_function);
}

TEST_F(QuantizedWeights, LiveInTheCallersMemory) {
  std::vector<std::weak_ptr<void>> given;
  const auto allocate = [&](std::size_t bytes, Device device) {
    std::shared_ptr<void> memory = api::allocate(static_cast<std::int64_t>(bytes), device, {});
    given.emplace_back(memory);
    return memory;
  };
  {
    const Quantized own = quantize(view, CodeType::int4, q.block(), ScaleType::f16, {.allocate = allocate});
    std::vector<float> values(weights.size());
    dequantize(own, {values.data(), DType::f32, own.shape()});
    EXPECT_EQ(values, weights);
    EXPECT_FALSE(given.front().expired());
  }
  for (const auto& memory : given) EXPECT_TRUE(memory.expired());
  const auto nothing = [](std::size_t, Device) { return std::shared_ptr<void>(); };
  EXPECT_THROW(quantize(view, CodeType::int4, q.block(), ScaleType::f32, {.allocate = nothing}),
               InvalidArgument);
}

TEST_F(QuantizedWeights, AreResultsOfFunctions) {
  const Function encode = jit([](const Value& w) {
    return std::tuple{w, quantize(w, CodeType::int4, BlockShape::group(32), ScaleType::f16)};
  });
  const auto types = encode.quantized_types({view});
  ASSERT_EQ(types, (decltype(types){
                       std::nullopt,
                       QuantizedType{CodeType::int4, q.block(), ScaleType::f16, {view.dtype, view.shape}}}));
  const TensorType bytes = encode.result_types({view})[1];
  const std::shared_ptr<void> memory = api::allocate(bytes.shape[0] + 1, {}, {});
  std::vector<float> values(weights.size());
  const TensorView copy(values.data(), DType::f32, view.shape);
  EXPECT_THROW(encode({view}, {copy, {static_cast<char*>(memory.get()) + 1, bytes.dtype, bytes.shape}}),
               InvalidArgument);

  encode({view}, {copy, {memory.get(), bytes.dtype, bytes.shape}});
  values.assign(values.size(), 0);
  dequantize(Quantized(types[1].value(), memory), copy);
  EXPECT_EQ(values, weights);
  EXPECT_THROW(Quantized(types[1].value(), nullptr), InvalidArgument);
}

TEST_F(QuantizedWeights, ASliceOfRowsTakesItsCodesAndScalesAlong) {
  const lower::Capabilities decodes_all{.decodes = [](auto, auto) { return true; }};
  const lower::Pipeline pipeline = lowered(decodes_all, 2);
  ASSERT_EQ(pipeline.steps.size(), 1);
  const lower::Segment sliced = lower::transposed(pipeline.steps[0]).product.value().segments.at(0);
  const lower::Operand whole = lowered(decodes_all, 0).steps.at(0).product.value().segments.at(0).right;
  EXPECT_FALSE(sliced.right.decoding);
  EXPECT_EQ(sliced.left.decoding.value().group, 32);
  const auto third_row = [](const lower::IndexMap& map) { return map.offset + offset_of(map.row, 2); };
  EXPECT_EQ(sliced.left.map().offset, third_row(whole.map()));
  EXPECT_EQ(sliced.left.decoding.value().scales.at(0).map.offset,
            third_row(whole.decoding.value().scales.at(0).map));
}

TEST_F(QuantizedWeights, WhatNoMainLoopDecodesIsDequantizedFirst) {
  const lower::Pipeline pipeline = lowered({}, 0);
  EXPECT_FALSE(pipeline.steps.front().product);
  const lower::Operand& right = pipeline.steps.back().product.value().segments.at(0).right;
  EXPECT_FALSE(right.decoding);
  EXPECT_EQ(right.panels[0].buffer.kind, lower::Buffer::Kind::temporary);
}

}  // namespace
}  // namespace fusemm
