// Element types, and conversions between them and their registers.
#pragma once

#include "gpu/tile/base.hpp"

#define FUSEMM_INLINE __forceinline__

namespace fusemm::device {

using tile::i64;
using tile::u32;
using tile::u64;
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using f32 = float;
using f64 = double;

struct boolean {
  u8 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kReal = kSame<T, f32> || kSame<T, f64>;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

/// Neighbouring elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

template <class To, class From>
FUSEMM_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FUSEMM_INLINE f32 infinity() { return __int_as_float(0x7f800000); }
FUSEMM_INLINE f32 not_a_number() { return __int_as_float(0x7fffffff); }

template <class T>
FUSEMM_INLINE auto widen(T value) {
  return +value;
}
FUSEMM_INLINE bool widen(boolean value) { return value.bits != 0; }
FUSEMM_INLINE f32 widen(bf16 value) { return __uint_as_float(u32{value.bits} << 16); }
FUSEMM_INLINE f32 widen(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
FUSEMM_INLINE f32 widen(e5m2 value) { return widen(f16{static_cast<u16>(value.bits << 8)}); }
FUSEMM_INLINE f32 widen(e4m3 value) {
  const u32 magnitude = value.bits & 0x7f;
  const f16 scaled{static_cast<u16>((value.bits & 0x80) << 8 | magnitude << 7)};
  return magnitude == 0x7f ? not_a_number() : widen(scaled) * 256.0f;
}

/// The type that holds a T between its load and its store.
template <class T>
using Register = decltype(widen(T{}));

/// To f32, keeping a trace of what was cut off, so that a second rounding gives what a single one would.
template <class From>
FUSEMM_INLINE f32 round_to_odd(From value) {
  if constexpr (kSame<From, f64>) {
    const f32 cut = __double2float_rz(value);
    return __uint_as_float(__float_as_uint(cut) | (cut != value));
  } else if constexpr (kSame<From, i32> || kSame<From, i64>) {
    const f32 cut = __ll2float_rz(value);
    return __uint_as_float(__float_as_uint(cut) | (static_cast<i64>(cut) != value));
  } else {
    return value;
  }
}

FUSEMM_INLINE u16 to_bf16(f32 value) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

template <class T>
FUSEMM_INLINE u8 to_fp8(f32 value) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  if constexpr (kSame<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  }
  return static_cast<u8>(pair);
#else
  constexpr int kMantissa = kSame<T, e4m3> ? 3 : 2;
  constexpr int kBias = kSame<T, e4m3> ? 7 : 15;
  constexpr int kDropped = 23 - kMantissa;
  if (value != value) return 0x7f;
  const f32 magnitude = fminf(fabsf(value), kSame<T, e4m3> ? 448.0f : 57344.0f);
  const u32 bits = __float_as_uint(magnitude);
  const u32 rounded = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const u32 code = magnitude < 1.0f / (1 << (kBias - 1))
                       ? __float2uint_rn(magnitude * (1 << (kBias - 1 + kMantissa)))
                       : rounded - ((127 - kBias) << kMantissa);
  return static_cast<u8>(code | (__float_as_uint(value) >> 24 & 0x80));
#endif
}

template <class T>
FUSEMM_INLINE T saturated(i32 value) {
  if constexpr (sizeof(T) >= sizeof(i32)) {
    return value;
  } else {
    constexpr i32 kHighest = kSame<T, u8> ? 255 : (1 << (8 * sizeof(T) - 1)) - 1;
    constexpr i32 kLowest = kSame<T, u8> ? 0 : -kHighest - 1;
    return static_cast<T>(tile::smaller(tile::larger(value, kLowest), kHighest));
  }
}

template <class T, class From>
FUSEMM_INLINE T to_integer(From value) {
  if constexpr (kReal<From>) {
    // The conversion instruction saturates, but gives NaN a value that depends on the types.
    if (value != value) return 0;
    if constexpr (kSame<T, i64>) return __double2ll_rz(value);
    if constexpr (kSame<From, f32>) return saturated<T>(__float2int_rz(value));
    return saturated<T>(__double2int_rz(value));
  } else {
    return static_cast<T>(value);
  }
}

/// A register as it is stored. A real rounds to nearest even, and saturates in fp8. As an integer, it
/// truncates and saturates. An integer wraps.
template <class T, class From>
FUSEMM_INLINE T narrow(From value) {
  if constexpr (kReal<T>) {
    return static_cast<T>(value);
  } else if constexpr (kSame<T, boolean>) {
    return {value != From{}};
  } else if constexpr (kSame<T, f16>) {
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(round_to_odd(value)));
    return result;
  } else if constexpr (kSame<T, bf16>) {
    return {to_bf16(round_to_odd(value))};
  } else if constexpr (kSame<T, e4m3> || kSame<T, e5m2>) {
    return {to_fp8<T>(round_to_odd(value))};
  } else {
    return to_integer<T>(value);
  }
}

/// The same for neighbours. 16-bit floats and e4m3 take one instruction for two.
template <class T, int kCount, class From>
FUSEMM_INLINE Vector<T, kCount> narrow_vector(const From* values) {
  if constexpr (__CUDA_ARCH__ >= 800 && kCount % 2 == 0 && (kSame<T, f16> || kSame<T, bf16>)) {
    Vector<u32, kCount / 2> pairs;
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const f32 low = round_to_odd(values[2 * pair]);
      const f32 high = round_to_odd(values[2 * pair + 1]);
      if constexpr (kSame<T, f16>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs.at[pair]) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs.at[pair]) : "f"(high), "f"(low));
      }
    }
    return bit_cast<Vector<T, kCount>>(pairs);
  } else if constexpr (__CUDA_ARCH__ >= 890 && kCount % 2 == 0 && kSame<T, e4m3>) {
    Vector<u16, kCount / 2> pairs;
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const f32 low = round_to_odd(values[2 * pair]);
      const f32 high = round_to_odd(values[2 * pair + 1]);
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs.at[pair]) : "f"(high), "f"(low));
    }
    return bit_cast<Vector<T, kCount>>(pairs);
  } else {
    Vector<T, kCount> result;
#pragma unroll
    for (int index = 0; index < kCount; ++index) result.at[index] = narrow<T>(values[index]);
    return result;
  }
}

/// Reads or writes a vector as whole words: the compiler would take a struct of narrow members apart.
template <int kBytes>
FUSEMM_INLINE auto words_of() {
  if constexpr (kBytes == 1) {
    return u8{};
  } else if constexpr (kBytes == 2) {
    return u16{};
  } else {
    return Vector<u32, kBytes / 4>{};
  }
}

template <class V>
using Words = decltype(words_of<sizeof(V)>());

template <class V>
FUSEMM_INLINE Words<V> load_words(const void* address) {
  return *static_cast<const Words<V>*>(address);
}

template <class V>
FUSEMM_INLINE void store_words(void* address, const V& value) {
  *static_cast<Words<V>*>(address) = bit_cast<Words<V>>(value);
}

/// The widest load or store.
using Chunk = Vector<u32, 4>;

/// The 16 bytes that start `skipped` bytes into two neighbouring chunks.
FUSEMM_INLINE Chunk realigned(const Chunk& low, const Chunk& high, u32 skipped) {
  u32 words[8];
#pragma unroll
  for (int word = 0; word < 8; ++word) words[word] = (word < 4 ? low : high).at[word % 4];
#pragma unroll
  for (int word = 0; word < 6; ++word) words[word] = (skipped & 8) != 0 ? words[word + 2] : words[word];
#pragma unroll
  for (int word = 0; word < 5; ++word) words[word] = (skipped & 4) != 0 ? words[word + 1] : words[word];
  Chunk result;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    result.at[word] = __funnelshift_r(words[word], words[word + 1], 8 * skipped);
  return result;
}

/// Element `index` of a vector of T that is held as words.
template <class T, class W>
FUSEMM_INLINE Register<T> element_of(const W& words, int index) {
  if constexpr (kSame<T, bf16> && sizeof(W) >= 4) {
    const u32 pair = words.at[index / 2];
    return __uint_as_float(index % 2 == 0 ? pair << 16 : pair & 0xffff0000);
  } else {
    return widen(bit_cast<Vector<T, sizeof(W) / sizeof(T)>>(words).at[index]);
  }
}

}  // namespace fusemm::device
