#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "fusemm/fusemm.hpp"
#include "ir/builder.hpp"
#include "lower/coding.hpp"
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
  [[nodiscard]] lower::Pipeline lowered(const lower::Limits& limits, std::int64_t first_row) const {
    ir::Builder builder;
    const Value x = builder.tensor("x", DType::f32, {2, 160});
    const Value w = builder.tensor("w", DType::f32, {5, 160});
    const ir::Graph graph = builder.finish({linear(x, slice(w, 0, first_row, {}))});
    return lower::lower({graph, {{{160, 1}}, {.quantized = q.state()->form}}, {{{5, 1}}}}, limits);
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
    std::shared_ptr<void> memory = quantization::allocate(static_cast<std::int64_t>(bytes), device, {});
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

TEST_F(QuantizedWeights, ACodedOperandDecodesToItsValues) {
  const lower::Pipeline pipeline = lowered({.decodes = [](auto, auto) { return true; }}, 2);
  ASSERT_EQ(pipeline.steps.size(), 1);
  const lower::Product product = lower::transposed(pipeline.steps[0]).product.value();
  ASSERT_TRUE(product.panel_codings.empty());
  for (std::int64_t row = 0; row < 3; ++row) {
    for (std::int64_t k = 0; k < 160; ++k) {
      ASSERT_EQ(lower::decode(product.left, product.left_coding.value(), q.state()->at(0), 0, row, k),
                weights[(row + 2) * 160 + k]);
    }
  }
}

TEST_F(QuantizedWeights, WhatNoMainLoopDecodesIsDequantizedFirst) {
  const lower::Pipeline pipeline = lowered({}, 0);
  EXPECT_FALSE(pipeline.steps.front().product);
  const lower::Product& product = pipeline.steps.back().product.value();
  EXPECT_TRUE(product.panel_codings.empty());
  EXPECT_EQ(product.panels[0].buffer.kind, lower::Buffer::Kind::temporary);
}

}  // namespace
}  // namespace fusemm
