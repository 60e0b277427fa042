// What the C++ snippets of the manual leave to the reader, page by page.
#pragma once

#include <deque>
#include <functional>
#include <fusemm/fusemm.hpp>
#include <numeric>
#include <vector>

namespace given {

using fusemm::DType;

inline fusemm::TensorView zeros(const fusemm::Dims& shape, DType dtype = DType::bf16) {
  static std::deque<std::vector<float>> memory;
  const auto size = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
  return {memory.emplace_back(size).data(), dtype, shape};
}

namespace reference {
constexpr int m = 4;
constexpr int k = 8;
void* const stream = nullptr;
void* const x_data = zeros({m, k}).data;
const auto w = zeros({6, k}), next_w = zeros({6, k}), h = zeros({m, 6}), top = zeros({m});
}  // namespace reference

namespace pytorch {
const auto dense = fusemm::parse("gelu(X @ W.mT + B)");
const auto x = zeros({4, 8}), w = zeros({6, 8}), bias = zeros({6}), y = zeros({4, 6}),
           product = zeros({4, 6});
const auto dx = zeros({4, 8}), dw = zeros({6, 8}), dbias = zeros({6}), dy = zeros({4, 6});
}  // namespace pytorch

namespace quantized {
void* const stream = nullptr;
const auto layer = fusemm::parse("relu(X @ W.mT + B)");
const auto x = zeros({4, 256}), weights = zeros({6, 256}), bias = zeros({6}), y = zeros({4, 6});
}  // namespace quantized

namespace precision {
const auto x = zeros({4, 8}), w = zeros({256, 8});
}  // namespace precision

namespace checkpoints {
const fusemm::Device device = fusemm::Device::cpu();
inline void use(const std::string& /*name*/, const fusemm::Argument& /*tensor*/) {}
}  // namespace checkpoints

namespace npu {
const auto a = zeros({128, 64}), b = zeros({64, 30720}), out = zeros({128, 30720});
}  // namespace npu

namespace cli {
struct Arguments {};
template <int kM, int kN, int kK>
struct MyShape {};
template <class Config>
bool launch(const Arguments& /*arguments*/) {
  return true;
}
inline void cudaStreamSynchronize(void* /*stream*/) {}
void* const stream = nullptr;
const Arguments arguments;
constexpr int m = 4, n = 6, k = 8;
}  // namespace cli

}  // namespace given
