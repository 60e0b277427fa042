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

/// A program, and its arguments' shapes with a letter for each size. `r` is a small K, `b` a batch, `g` a
/// number of groups, and `t` that of the tokens that are gathered into them.
struct Pattern {
  int weight;
  const char* shapes;
  const char* program;
};

constexpr Pattern kLayouts[] = {
    {14, "mk nk", "D = X @ mT(W)"},
    {6, "mk kn", "D = X @ W"},
    {6, "km kn", "D = mT(X) @ W"},
};

constexpr Pattern kProducts[] = {
    kLayouts[0],
    kLayouts[1],
    kLayouts[2],
    {2, "bmk bnk", "D = X @ mT(W)"},
    {1, "bmk bkn", "D = X @ W"},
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

constexpr Pattern kGrouped[] = {
    {2, "mk gnk g:ends:m", "D = grouped_mm(X, mT(W), E)"},
    {1, "mk gkn g:ends:m", "D = grouped_mm(X, W, E)"},
    {1, "mk mn g:ends:m", "D = grouped_mm(mT(X), W, E)"},
    {2, "tk m:places:t gnk g:ends:m gnk",
     "Y = X[T]; D = silu(grouped_mm(Y, mT(W), E)) * grouped_mm(Y, mT(V), E)"},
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
    {70, "bf16", "strict", "-", 6e11},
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

  /// Even in its logarithm.
  double number(double least, double most) {
    return std::exp(std::uniform_real_distribution(std::log(least), std::log(most))(engine_));
  }

  /// Most real sizes are round.
  std::int64_t size(double least, double most, bool may_be_odd = true) {
    const double drawn = number(least, most);
    const std::int64_t unit = may_be_odd && chance(0.03)   ? 1
                              : may_be_odd && chance(0.06) ? 8
                              : may_be_odd && chance(0.2)  ? 32
                              : drawn > 700                ? 256
                                                           : 64;
    return drawn < 48 ? std::llround(drawn) : round_up(std::llround(drawn), unit);
  }

 private:
  std::mt19937 engine_;
};

using Sizes = std::map<char, std::int64_t>;

Sizes product_sizes(Dice& dice, const Pattern& pattern, bool is_quantized) {
  const bool is_batched = pattern.shapes[0] == 'b';
  if (is_batched && dice.chance(0.5)) {
    const auto side = [&] { return std::int64_t{8} << dice.size(1, 5); };
    return {{'b', dice.size(64, 16'384, false)}, {'m', side()}, {'n', side()}, {'k', side()}};
  }
  const bool has_few_rows = dice.chance(is_quantized ? 0.6 : 0.25);
  const bool is_narrow = !has_few_rows && !is_quantized && dice.chance(0.08);
  Sizes sizes{{'b', is_batched ? dice.size(2, 47) : 1},
              {'m', has_few_rows ? dice.size(1, 256) : dice.size(256, 50'000)},
              {'n', is_narrow ? 8 * dice.size(1, 16) : dice.size(has_few_rows ? 512 : 200, 50'000)},
              {'k', dice.chance(0.05) ? dice.size(2e4, 1e5)
                                      : dice.size(is_quantized ? 1024 : 80, 2e4, !is_quantized)},
              {'r', 8 * dice.size(1, 16)}};
  // A batch of sequences has any number of tokens.
  if (sizes['m'] > 48 && dice.chance(0.5)) sizes['m'] = round_up(sizes['m'] - dice.size(1, 47), 8);
  return sizes;
}

/// Sizes that leave tiles part empty, and start rows within the cache's lines.
Sizes unround_sizes(Dice& dice) {
  const auto size = [&](double least, double most, int unit) {
    return round_up(std::llround(dice.number(least, most)), unit);
  };
  Sizes sizes{{'b', 1}};
  while (sizes['m'] * sizes['n'] * sizes['k'] < 100'000'000)
    sizes = {{'b', 1}, {'m', size(8, 16e3, 8)}, {'n', size(256, 32e3, 32)}, {'k', size(128, 16e3, 32)}};
  return sizes;
}

Sizes grouped_sizes(Dice& dice) {
  const std::int64_t groups = std::int64_t{4} << dice.size(1, 5);
  const std::int64_t rows = groups * dice.size(2, 2048);
  return {{'b', 1},
          {'g', groups},
          {'t', ceil_div(rows, 4)},
          {'m', rows},
          {'n', dice.size(512, 8192, false)},
          {'k', dice.size(512, 8192, false)}};
}

std::optional<Workload> draw_one(Dice& dice) {
  constexpr double kMostElements = 5e8;
  const bool is_unround = dice.chance(0.5);
  const bool is_pointwise = !is_unround && dice.chance(0.04);
  const bool is_grouped = !is_unround && !is_pointwise && dice.chance(0.1);
  const Types& types = is_unround || is_pointwise || is_grouped ? kTypes[0] : dice.pick(kTypes);
  const bool is_quantized = std::string_view(types.quantized) != "-";
  const Pattern& pattern = is_unround     ? dice.pick(kLayouts)
                           : is_pointwise ? dice.pick(kPointwise)
                           : is_grouped   ? dice.pick(kGrouped)
                           : is_quantized ? kProducts[0]
                                          : dice.pick(kProducts);
  Sizes sizes = is_unround   ? unround_sizes(dice)
                : is_grouped ? grouped_sizes(dice)
                             : product_sizes(dice, pattern, is_quantized);
  Workload workload{types.dtype, types.precision, types.quantized, pattern.shapes, pattern.program};
  const auto count = [&](std::string_view axes) {
    double product = 1;
    for (const char axis : axes) product *= static_cast<double>(sizes[axis]);
    return product;
  };
  if (count("bmnk") > types.most_multiplies ||
      std::max({count("bmn"), count("bmk"), count("bnk"), count("gnk")}) > kMostElements)
    return std::nullopt;
  workload.shapes = join(split(pattern.shapes, " "), " ", [&](std::string_view axes) {
    if (const std::vector<std::string_view> parts = split(axes, ":"); parts.size() > 1)
      return text("{}:{}:{}", sizes[parts[0][0]], parts[1], sizes[parts[2][0]]);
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
