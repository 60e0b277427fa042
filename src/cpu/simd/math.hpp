// Functions of vectors that are right over their whole range.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

/// The exponential is written here because xsimd's overflows early and has no subnormal results.
template <class Isa, class T>
class Exponential {
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;

  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFraction = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;

 public:
  static Vector exp(Vector x) {
    constexpr T kAllZero = kSingle ? -104 : -746;
    constexpr T kAllInfinite = kSingle ? 89 : 710;
    // Masked scores are common, and arithmetic that underflows is slow.
    const auto vanishes = x < kAllZero;
    const Parts parts = split(vanishes ? Vector{} : (x > kAllInfinite ? V::splat(kAllInfinite) : x));
    // Two factors, since 2^exponent itself may be out of range.
    const Integers half = parts.exponent >> 1;
    const Vector result = parts.fraction * power_of_two(half) * power_of_two(parts.exponent - half);
    return vanishes ? Vector{} : result;
  }

  /// A cheaper exp for x <= 0, in a sum that also has a term of 1. Tiny results come out too large,
  /// but do not count.
  static Vector term(Vector x) {
    constexpr T kNegligible = kSingle ? -80 : -700;
    const Parts parts = split(x < kNegligible ? V::splat(kNegligible) : x);
    return parts.fraction * power_of_two(parts.exponent);
  }

  static Vector sigmoid(Vector x) {
    const Vector small = exp(x < 0 ? x : -x);
    return (x < 0 ? small : V::splat(1)) / (1 + small);
  }

 private:
  /// exp(x) = fraction * 2^exponent.
  struct Parts {
    Vector fraction;
    Integers exponent;
  };

  static Parts split(Vector x) {
    constexpr T kLog2E = 1.442695040888963407;
    // ln 2 in two parts, the first so short that its multiples are exact.
    constexpr T kLn2High = 0.693145751953125;
    constexpr T kLn2Low = 1.42860682030941723212e-6;
    // A sum with this is rounded to a whole number, which its low bits then hold.
    constexpr T kRounder = std::int64_t{3} << (kFraction - 1);
    const Vector rounded = x * kLog2E + kRounder;
    const Vector whole = rounded - kRounder;
    return {taylor<0>(x - whole * kLn2High - whole * kLn2Low),
            std::bit_cast<Integers>(rounded) - std::bit_cast<typename V::Integer>(kRounder)};
  }

  /// The terms from kPower on, over x^kPower. For |x| <= ln 2 / 2, those left out are below rounding.
  template <int kPower, std::int64_t kFactorial = 1>
  static Vector taylor(Vector x) {
    constexpr T kCoefficient = 1.0 / kFactorial;
    if constexpr (kPower == (kSingle ? 7 : 13)) {
      return V::splat(kCoefficient);
    } else {
      return taylor<kPower + 1, kFactorial*(kPower + 1)>(x) * x + kCoefficient;
    }
  }

  static Vector power_of_two(Integers exponent) {
    return std::bit_cast<Vector>((exponent + kBias) << kFraction);
  }
};

/// xsimd's functions where they are accurate, and the C library's for the lanes where they are not.
template <class Isa, class T>
class Functions {
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;
  using Op = ir::Op;

 public:
  template <Op kOp>
  static Vector apply(Vector x) {
    if constexpr (kOp == Op::exp) {
      return Exponential<Isa, T>::exp(x);
    } else if constexpr (kOp == Op::sigmoid) {
      return Exponential<Isa, T>::sigmoid(x);
    } else if constexpr (std::is_void_v<typename Isa::template Batch<T>> || !is_accurate(kOp)) {
      for (int lane = 0; lane < V::kLanes; ++lane) x[lane] = of_scalar<kOp>(x[lane]);
      return x;
    } else {
      constexpr TrustedRange kRange = trusted_range(kOp);
      const auto trusted = (x >= kRange.lowest) & (x <= kRange.highest);
      const typename Isa::template Batch<T> batch(trusted ? x : V::splat(1));
      Vector result = call<kOp>(batch).data;
      // These two lose the sign of a zero.
      if constexpr (kOp == Op::expm1 || kOp == Op::log1p) result = x == 0 ? x : result;
      if (Vectors<Isa, typename V::Integer>::sum(trusted) != -V::kLanes) {
#pragma GCC unroll 1
        for (int lane = 0; lane < V::kLanes; ++lane) {
          if (trusted[lane] == 0) result[lane] = of_scalar<kOp>(x[lane]);
        }
      }
      return result;
    }
  }

  template <Op kOp>
  [[gnu::flatten, gnu::noinline]] static T of_scalar(T x) {
    return call<kOp>(x);
  }

 private:
  struct TrustedRange {
    T lowest;
    T highest;
  };

  /// In f64, xsimd's error functions are tens of units off, and so are its sine and cosine near their zeros.
  static constexpr bool is_accurate(Op op) {
    return sizeof(T) == 4 || (op != Op::erf && op != Op::erfc && op != Op::sin && op != Op::cos);
  }

  static constexpr TrustedRange trusted_range(Op op) {
    constexpr T kLargest = std::numeric_limits<T>::max();
    switch (op) {
      // These two convert a multiple of x to an integer.
      case Op::expm1: return {-1e8, 80};
      case Op::tanh: return {-1e8, 1e8};
      case Op::log:
      case Op::log10: return {std::numeric_limits<T>::min(), kLargest};
      case Op::log1p: return {-0.999, 1e30};
      case Op::erf: return {-1e4, 1e4};
      case Op::erfc: return {-1e4, 4};
      case Op::sin:
      case Op::cos: return {-60, 60};
      default: return {-kLargest, kLargest};
    }
  }

  /// The standard library's function for a scalar, and xsimd's for a batch.
  template <Op kOp, class X>
  static X call(X x) {
    using std::expm1, std::log, std::log10, std::log1p, std::tanh, std::erf, std::erfc, std::sin, std::cos;
    if constexpr (kOp == Op::expm1) return expm1(x);
    if constexpr (kOp == Op::log) return log(x);
    if constexpr (kOp == Op::log10) return log10(x);
    if constexpr (kOp == Op::log1p) return log1p(x);
    if constexpr (kOp == Op::tanh) return tanh(x);
    if constexpr (kOp == Op::erf) return erf(x);
    if constexpr (kOp == Op::erfc) return erfc(x);
    if constexpr (kOp == Op::sin) return sin(x);
    if constexpr (kOp == Op::cos) return cos(x);
  }
};

}  // namespace fusemm::cpu::simd
