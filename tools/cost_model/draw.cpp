// Random problems of the kinds that users bring.
#include <cmath>
#include <iostream>
#include <map>
#include <random>

#include "core/integers.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "samples.hpp"

namespace fusemm::cost_model {
namespace {

/// A program, and its arguments' shapes with a letter for each size. `r` is a small K, and `b` a batch.
struct Pattern {
  int weight;
  const char* shapes;
  const char* program;
};

constexpr Pattern kProducts[] = {
    {10, "mk nk", "D = X @ mT(W)"},
    {3, "mk kn", "D = X @ W"},
    {3, "km kn", "D = mT(X) @ W"},
    {2, "bmk bnk", "D = X @ mT(W)"},
    {2, "mk nk", "D = cast(X @ mT(W), f32)"},
    {3, "mk nk n", "D = gelu(X @ mT(W) + B)"},
    {2, "mk nk mn", "D = X @ mT(W) + R"},
    {3, "mk nk nk", "D = silu(X @ mT(W)) * (X @ mT(V))"},
    {2, "mk nk mn n", "H = X @ mT(W) + R; return H, H * G, sum(square(cast(H, f32)), axis=1)"},
    {2, "mk kn mn", "H = (X @ W) * sigmoid(R); return H, sum(cast(H, f32), axis=0)"},
    {1, "mk nk mn mn", "H = tanh(X @ mT(W) + R) * S; return H, amax(H, axis=1)"},
    {1, "mk nk", "D = logsumexp(cast(X @ mT(W), f32), axis=1)"},
    {1, "mk nk n", "D = amax(X @ mT(W) + B, axis=1)"},
    {1, "mk nk", "D = contiguous(mT(X @ mT(W)))"},
    {2, "mk nk mr nr", "D = X @ mT(W) + 2.0 * (T @ mT(B))"},
    {1, "mk kn mk kn", "D = G @ W + H @ V"},
};

/// The steps between products count in the ranking of lowerings.
constexpr Pattern kPointwise[] = {
    {1, "mn mn", "D = silu(X) * Y"},
    {1, "mn n", "D = gelu(X + B)"},
    {1, "mn", "D = sum(square(cast(X, f32)), axis=1)"},
    {1, "nm mn", "D = mT(X) + Y"},
    {1, "mn m", "D = exp(X - unsqueeze(S, 1))"},
};

struct Types {
  int weight;
  const char* dtype;
  const char* precision;
  const char* quantized;
  double most_multiplies;  ///< About 2 ms of them.
};

constexpr Types kTypes[] = {
    {50, "bf16", "strict", "-", 6e11},
    {3, "f32", "strict", "-", 6e10},
    {2, "f32", "tf32", "-", 2e11},
    {3, "f64", "strict", "-", 6e10},
    {8, "bf16", "strict", "1:int4:128", 5e11},
    {1, "bf16", "strict", "1:e2m1:32", 5e11},
    {3, "bf16", "strict", "1:int8:row", 5e11},
    {2, "bf16", "strict", "0:int8:row 1:int8:row", 6e11},
    {3, "bf16", "strict", "0:e4m3:row 1:e4m3:row", 6e11},
    {2, "bf16", "strict", "0:e4m3:128 1:e4m3:128x128", 6e11},
    {1, "bf16", "strict", "1:int4:16", 1e11},
};

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  bool chance(double share) { return std::bernoulli_distribution(share)(engine_); }

  template <class T, std::size_t kCount>
  const T& pick(const T (&choices)[kCount]) {
    std::vector<int> weights;
    for (const T& choice : choices) weights.push_back(choice.weight);
    return choices[std::discrete_distribution<>(weights.begin(), weights.end())(engine_)];
  }

  /// Even in its logarithm. Most real sizes are round.
  std::int64_t size(double least, double most, bool may_be_odd = true) {
    const double drawn = std::exp(std::uniform_real_distribution(std::log(least), std::log(most))(engine_));
    const std::int64_t unit = may_be_odd && chance(0.05)   ? 1
                              : may_be_odd && chance(0.08) ? 8
                              : drawn > 700                ? 256
                                                           : 64;
    return drawn < 48 ? std::llround(drawn) : round_up(std::llround(drawn), unit);
  }

 private:
  std::mt19937 engine_;
};

std::optional<Workload> draw_one(Dice& dice) {
  constexpr double kMostElements = 2.7e8;
  const bool is_pointwise = dice.chance(0.06);
  const Types& types = is_pointwise ? kTypes[0] : dice.pick(kTypes);
  const bool is_quantized = std::string_view(types.quantized) != "-";
  const Pattern& pattern = is_pointwise   ? dice.pick(kPointwise)
                           : is_quantized ? kProducts[0]
                                          : dice.pick(kProducts);
  const bool is_batched = pattern.shapes[0] == 'b';
  const bool has_few_rows = dice.chance(is_quantized ? 0.6 : 0.3);
  std::map<char, std::int64_t> sizes{
      {'b', is_batched ? dice.size(2, 47) : 1},
      {'m', has_few_rows ? dice.size(1, 256) : dice.size(256, 70'000)},
      {'n', dice.size(has_few_rows ? 1024 : 200, 60'000)},
      {'k',
       dice.chance(0.04) ? dice.size(2e4, 1e5) : dice.size(is_quantized ? 1024 : 50, 2e4, !is_quantized)},
      {'r', 8 * dice.size(1, 16)}};
  Workload workload{types.dtype, types.precision, types.quantized, pattern.shapes, pattern.program};
  const auto count = [&](std::string_view axes) {
    double product = 1;
    for (const char axis : axes) product *= static_cast<double>(sizes[axis]);
    return product;
  };
  if (count("bmnk") > types.most_multiplies ||
      std::max({count("bmn"), count("bmk"), count("bnk")}) > kMostElements)
    return std::nullopt;
  workload.shapes = join(split(pattern.shapes, " "), " ", [&](std::string_view axes) {
    return join(axes, "x", [&](char axis) { return text("{}", sizes[axis]); });
  });
  return workload;
}

}  // namespace

void draw(int count, unsigned seed) {
  for (Dice dice(seed); count > 0;) {
    const std::optional<Workload> workload = draw_one(dice);
    if (!workload) continue;
    std::cout << line_of(*workload);
    --count;
  }
}

}  // namespace fusemm::cost_model
