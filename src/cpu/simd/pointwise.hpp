// One loop over a strip for each pointwise op and register type.
#pragma once

#include <cmath>
#include <iterator>
#include <utility>

#include "cpu/simd/math.hpp"
#include "cpu/simd/vector.hpp"
#include "ir/integers.hpp"

namespace fusemm::cpu::simd {

template <class Isa, class T>
class PointwiseLoops {
  using V = Vectors<Isa, T>;
  using Op = ir::Op;
  using Bool = std::int32_t;

 public:
  static Pointwise find(Op op) { return find_from<0>(op); }

  static Pointwise find_chain(Op first, Op second, int side) {
    if (first == Op::add && second == Op::add) return chunks<Chain<Op::add, Op::add>, T, T, T>;
    if (first == Op::add && second == Op::mul) return chunks<Chain<Op::add, Op::mul>, T, T, T>;
    if (first != Op::mul) return nullptr;
    if (second == Op::add) return chunks<Chain<Op::mul, Op::add>, T, T, T>;
    if (second == Op::mul) return chunks<Chain<Op::mul, Op::mul>, T, T, T>;
    if (second != Op::sub) return nullptr;
    return side == 0 ? chunks<Chain<Op::mul, Op::sub>, T, T, T> : chunks<Chain<Op::mul, Op::sub, 1>, T, T, T>;
  }

  /// By the C library.
  template <Op kOp>
  [[gnu::flatten]] static void one_by_one(const Strip* operands, Extent extent, void* result,
                                          std::int64_t pitch) {
    const StripOf<Isa, T> strip(operands[0]);
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      T* const results = static_cast<T*>(result) + row * pitch;
      for (std::int64_t column = 0; column < extent.columns; ++column)
        results[column] = Functions<Isa, T>::template of_scalar<kOp>(*strip.at(row, column));
    }
  }

 private:
  template <Op kOp>
  struct Single {
    static constexpr bool kIsCommon = std::is_same_v<T, float> && kOp >= Op::add && kOp <= Op::mul;
    template <class... Operand>
    static auto of(Operand... operands) {
      return meaning<kOp>(operands...);
    }
  };

  template <Op kFirst, Op kSecond, int kSide = 0>
  struct Chain {
    static constexpr bool kIsCommon = true;
    static T of(T a, T b, T c) {
      const T first = meaning<kFirst>(a, b);
      return kSide == 0 ? meaning<kSecond>(first, c) : meaning<kSecond>(c, first);
    }
  };

  template <std::size_t kIndex>
  static Pointwise find_from(Op op) {
    if constexpr (kIndex == std::size(ir::kOps)) {
      return nullptr;
    } else {
      constexpr auto kOp = static_cast<Op>(kIndex);
      return op == kOp ? loop_of<kOp>() : find_from<kIndex + 1>(op);
    }
  }

  template <Op kOp>
  static Pointwise loop_of() {
    constexpr bool kIsFunction = kOp >= Op::exp && kOp <= Op::cos;
    constexpr bool kNeedsReals = (kOp >= Op::sqrt && kOp <= Op::cos) || kOp == Op::div || kOp == Op::pow;
    if constexpr (kOp < Op::neg || kOp > Op::where ||
                  (std::is_integral_v<T> ? kNeedsReals : ir::needs_integers(kOp))) {
      return nullptr;
    } else if constexpr (kIsFunction) {
      return function<kOp>;
    } else if constexpr (kOp == Op::where) {
      return chunks<Single<kOp>, Bool, T, T>;
    } else if constexpr (ir::info(kOp).operands == 2) {
      return chunks<Single<kOp>, T, T>;
    } else {
      return chunks<Single<kOp>, T>;
    }
  }

  template <Op kOp>
  static T meaning(T a) {
    if constexpr (kOp == Op::neg) return -a;
    if constexpr (kOp == Op::abs && std::is_integral_v<T>) return a < 0 ? -a : a;
    if constexpr (kOp == Op::abs && !std::is_integral_v<T>) return std::fabs(a);
    if constexpr (kOp == Op::sqrt) return std::sqrt(a);
    if constexpr (kOp == Op::rsqrt) return 1 / std::sqrt(a);
    if constexpr (kOp == Op::floor) return std::floor(a);
    if constexpr (kOp == Op::round) return std::nearbyint(a);
  }

  template <Op kOp>
  static auto meaning(T a, T b) {
    if constexpr (kOp == Op::add) return a + b;
    if constexpr (kOp == Op::sub) return a - b;
    if constexpr (kOp == Op::mul) return a * b;
    if constexpr (kOp == Op::div) return a / b;
    if constexpr (kOp == Op::pow) return std::pow(a, b);
    if constexpr (ir::needs_integers(kOp)) return ir::integer_primitive(kOp, a, b);
    if constexpr (kOp == Op::maximum) return MinOrMax<Isa, true>()(a, b);
    if constexpr (kOp == Op::minimum) return MinOrMax<Isa, false>()(a, b);
    if constexpr (kOp == Op::less) return Bool{a < b};
    if constexpr (kOp == Op::less_equal) return Bool{a <= b};
    if constexpr (kOp == Op::equal) return Bool{a == b};
    if constexpr (kOp == Op::not_equal) return Bool{a != b};
  }

  template <Op kOp>
  static T meaning(Bool condition, T a, T b) {
    return condition != 0 ? a : b;
  }

  template <class Formula, class... Operand>
  [[gnu::flatten]] static void chunks(const Strip* operands, Extent extent, void* result,
                                      std::int64_t pitch) {
    auto* results = static_cast<decltype(Formula::of(Operand{}...))*>(result);
    const auto over = [&](StripOf<Isa, Operand>... strips) {
      for (std::int64_t row = 0; row < extent.rows; ++row) {
        const auto at = [&](std::int64_t column) {
          chunk<Formula>(results + row * pitch + column, strips.at(row, column)...);
        };
        std::int64_t column = 0;
        // For the commonest ops, a loop's own instructions would outnumber those that do the work.
        if constexpr (Formula::kIsCommon) {
          for (; column + 4 * kChunk <= extent.columns; column += 4 * kChunk) {
#pragma GCC unroll 4
            for (int i = 0; i < 4; ++i) at(column + i * kChunk);
          }
        }
        for (; column < extent.columns; column += kChunk) at(column);
      }
    };
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      over(StripOf<Isa, Operand>(operands[kIndex])...);
    }
    (std::index_sequence_for<Operand...>());
  }

  template <class Formula, class Result, class... Operand>
  static void chunk(Result* results, const Operand*... operands) {
#pragma omp simd
    for (int i = 0; i < kChunk; ++i) results[i] = Formula::of(operands[i]...);
  }

  template <Op kOp>
  [[gnu::flatten]] static void function(const Strip* operands, Extent extent, void* result,
                                        std::int64_t pitch) {
    const StripOf<Isa, T> strip(operands[0]);
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      for (std::int64_t column = 0; column < extent.columns; column += V::kLanes) {
        auto x = V::load(strip.at(row, column));
        // xsimd chooses its method by all the lanes, so padding could change the last bit of a result.
        if (extent.columns - column < V::kLanes) x = V::keep_first(extent.columns - column, x, V::splat(1));
        V::store(static_cast<T*>(result) + row * pitch + column, Functions<Isa, T>::template apply<kOp>(x));
      }
    }
  }
};

}  // namespace fusemm::cpu::simd
