#include <cstdio>
#include <fusemm/fusemm.hpp>

int main() {
  float input[] = {1, 2, 3, -4};
  float output[4] = {};
  const fusemm::TensorView a(input, fusemm::DType::f32, {2, 2});
  const fusemm::TensorView out(output, fusemm::DType::f32, {2, 2});

  const auto layer = fusemm::jit([](const fusemm::Value& x) { return relu(matmul(x, x)) + 1; });
  layer({a}, {out});
  std::printf("%g %g %g %g\n", output[0], output[1], output[2], output[3]);
  try {
    layer({a}, {a});
  } catch (const fusemm::InvalidArgument& error) {
    std::printf("InvalidArgument: %s\n", error.what());
  }
}
