// The language's pointwise primitives, under the names that the generated programs use.
//
// Kernels are compiled with no contraction of multiplies and adds: a value that is computed twice, once for a
// row's maximum and once to subtract that from, must come out the same.
#pragma once

#include "gpu/device/types.cuh"

namespace fusemm::device {
namespace op {

#define FUSEMM_LIBRARY_FUNCTION(name, library)              \
  FUSEMM_INLINE f32 name(f32 x) { return ::library##f(x); } \
  FUSEMM_INLINE f64 name(f64 x) { return ::library(x); }

FUSEMM_LIBRARY_FUNCTION(abs, fabs)
FUSEMM_LIBRARY_FUNCTION(sqrt, sqrt)
FUSEMM_LIBRARY_FUNCTION(rsqrt, rsqrt)
FUSEMM_LIBRARY_FUNCTION(floor, floor)
FUSEMM_LIBRARY_FUNCTION(round, rint)
FUSEMM_LIBRARY_FUNCTION(exp, exp)
FUSEMM_LIBRARY_FUNCTION(expm1, expm1)
FUSEMM_LIBRARY_FUNCTION(log, log)
FUSEMM_LIBRARY_FUNCTION(log1p, log1p)
FUSEMM_LIBRARY_FUNCTION(tanh, tanh)
FUSEMM_LIBRARY_FUNCTION(erf, erf)
FUSEMM_LIBRARY_FUNCTION(erfc, erfc)
FUSEMM_LIBRARY_FUNCTION(sin, sin)
FUSEMM_LIBRARY_FUNCTION(cos, cos)
#undef FUSEMM_LIBRARY_FUNCTION

/// The library's f32 form misses some powers of ten.
FUSEMM_INLINE f32 log10(f32 x) { return static_cast<f32>(::log10(static_cast<f64>(x))); }
FUSEMM_INLINE f64 log10(f64 x) { return ::log10(x); }

FUSEMM_INLINE f32 pow(f32 x, f32 y) { return ::powf(x, y); }
/// The library's f64 form is inexact for some whole powers of two.
FUSEMM_INLINE f64 pow(f64 x, f64 y) { return x == 2 ? ::exp2(y) : ::pow(x, y); }

// Integers must wrap, and C++ defines that only for unsigned ones.
#define FUSEMM_ARITHMETIC(name, symbol)                                      \
  template <class T>                                                         \
  FUSEMM_INLINE T name(T a, T b) {                                           \
    if constexpr (kReal<T>) {                                                \
      return a symbol b;                                                     \
    } else {                                                                 \
      return static_cast<T>(static_cast<u64>(a) symbol static_cast<u64>(b)); \
    }                                                                        \
  }

FUSEMM_ARITHMETIC(add, +)
FUSEMM_ARITHMETIC(sub, -)
FUSEMM_ARITHMETIC(mul, *)
#undef FUSEMM_ARITHMETIC

#define FUSEMM_OPERATOR(name, symbol) \
  template <class T>                  \
  FUSEMM_INLINE auto name(T a, T b) { \
    return a symbol b;                \
  }

FUSEMM_OPERATOR(div, /)
FUSEMM_OPERATOR(bitwise_and, &)
FUSEMM_OPERATOR(bitwise_or, |)
FUSEMM_OPERATOR(bitwise_xor, ^)
FUSEMM_OPERATOR(less, <)
FUSEMM_OPERATOR(less_equal, <=)
FUSEMM_OPERATOR(equal, ==)
FUSEMM_OPERATOR(not_equal, !=)
#undef FUSEMM_OPERATOR

template <class T>
FUSEMM_INLINE T bitwise_left_shift(T a, T b) {
  return static_cast<u64>(b) < 8 * sizeof(T) ? static_cast<T>(static_cast<u64>(a) << b) : 0;
}

template <class T>
FUSEMM_INLINE T bitwise_right_shift(T a, T b) {
  return a >> tile::smaller<u64>(b, 8 * sizeof(T) - 1);
}

template <class T>
FUSEMM_INLINE T floor_divide(T a, T b) {
  if (b == 0 || b == -1) return mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

template <class T>
FUSEMM_INLINE T remainder(T a, T b) {
  return b == 0 ? 0 : sub(a, mul(floor_divide(a, b), b));
}

FUSEMM_INLINE f32 fma(f32 a, f32 b, f32 c) { return ::fmaf(a, b, c); }
FUSEMM_INLINE f64 fma(f64 a, f64 b, f64 c) { return ::fma(a, b, c); }
FUSEMM_INLINE i32 fma(i32 a, i32 b, i32 c) { return add(mul(a, b), c); }

template <class T>
FUSEMM_INLINE T neg(T x) {
  return kReal<T> ? -x : sub(T{}, x);
}

template <class T>
FUSEMM_INLINE T abs(T x) {
  return x < 0 ? neg(x) : x;
}

template <class T>
FUSEMM_INLINE T where(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T>
FUSEMM_INLINE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
FUSEMM_INLINE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

#if __CUDA_ARCH__ >= 800
FUSEMM_INLINE f32 maximum(f32 a, f32 b) {
  f32 result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FUSEMM_INLINE f32 minimum(f32 a, f32 b) {
  f32 result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
#endif

/// For a divisor above 1 whose rounded reciprocal is known. One correction gives the rounded quotient, with
/// no branch. Only for an `x` under 1e-34 may the last bit differ. For an infinite `x` the correction is NaN,
/// and is left out.
FUSEMM_INLINE f32 div_by_constant(f32 x, f32 divisor, f32 reciprocal) {
  const f32 estimate = x * reciprocal;
  const f32 excess = fma(estimate, divisor, -x);
  return excess == excess ? fma(-excess, reciprocal, estimate) : estimate;
}

/// In terms of exp(-|x|), which cannot overflow and keeps the smallest results.
template <class T>
FUSEMM_INLINE T sigmoid(T x) {
  const T small = exp(-abs(x));
  return (x < 0 ? small : T{1}) / (1 + small);
}

}  // namespace op

/// Approximations that replace `op` where only 16 bits of the result are kept. Each is good to about 20 bits,
/// but for results under 1e-38, which may become 0.
namespace fast {

using namespace op;

inline constexpr f32 kLog2E = 1.4426950408889634f;

FUSEMM_INLINE f32 exp2(f32 x) {
  f32 result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FUSEMM_INLINE f32 reciprocal(f32 x) {
  f32 result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FUSEMM_INLINE f32 div(f32 a, f32 b) {
  f32 result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FUSEMM_INLINE f32 sqrt(f32 x) {
  f32 result;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FUSEMM_INLINE f32 exp(f32 x) { return exp2(x * kLog2E); }
FUSEMM_INLINE f32 sigmoid(f32 x) { return reciprocal(1.0f + exp2(x * -kLog2E)); }

/// exp(-x^2) times a polynomial in 1 / (1 + 3x/8), fitted to a relative error of 7e-7.
FUSEMM_INLINE f32 erfc(f32 x) {
  constexpr f32 kTerms[] = {-0.135107026f, 0.387976736f, -0.129651517f, 0.2830998f,
                            0.166650251f,  0.21569185f,  0.21133925f};
  const f32 t = reciprocal(fma(0.375f, abs(x), 1.0f));
  f32 sum = kTerms[0];
#pragma unroll
  for (int term = 1; term < 7; ++term) sum = fma(sum, t, kTerms[term]);
  const f32 tail = sum * t * exp2(x * x * -kLog2E);
  return x < 0 ? 2.0f - tail : tail;
}

}  // namespace fast
}  // namespace fusemm::device
