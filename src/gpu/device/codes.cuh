// Quantized codes as numbers, and the scales that go with them. For their layout, see
// core/quantized_form.hpp.
#pragma once

#include "gpu/device/port.cuh"

namespace fusemm::device {

using tile::Code;

/// The code at bit `shift` of a word.
template <Code kCode>
FUSEMM_INLINE f32 code_value(u32 word, int shift) {
  constexpr u32 kUnitsInMantissa = 0x4b000000;  // 2^23
  const u32 bits = word >> shift;
  if constexpr (kCode == Code::int4) {
    return __uint_as_float((bits & 15) | kUnitsInMantissa) - 8388616.0f;
  } else if constexpr (kCode == Code::int2) {
    return __uint_as_float((bits & 3) | kUnitsInMantissa) - 8388610.0f;
  } else if constexpr (kCode == Code::int8) {
    return __uint_as_float((bits & 255) ^ (kUnitsInMantissa | 128)) - 8388736.0f;
  } else if constexpr (kCode == Code::e2m1) {
    return __uint_as_float((bits & 7) << 22 | (bits & 8) << 28) * 0x1p126f;
  } else if constexpr (kCode == Code::e4m3) {
    return widen(e4m3{static_cast<u8>(bits)});
  } else {
    return widen(e5m2{static_cast<u8>(bits)});
  }
}

/// Two f16 from two fp8, on compute capability 8.9 and up.
template <class T>
FUSEMM_INLINE u32 halves_of(u16 codes) {
  u32 halves;
  if constexpr (kSame<T, e4m3>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
  }
  return halves;
}

/// The entry at bit `shift` of a table's word.
template <tile::TableType kType>
FUSEMM_INLINE f32 table_value(u32 word, u32 shift) {
  const u32 bits = word >> shift;
  if constexpr (kType == tile::TableType::f32) {
    return __uint_as_float(word);
  } else if constexpr (kType == tile::TableType::f16) {
    return widen(f16{static_cast<u16>(bits)});
  } else if constexpr (kType == tile::TableType::bf16) {
    return widen(bf16{static_cast<u16>(bits)});
  } else if constexpr (kType == tile::TableType::ue4m3) {
#if __CUDA_ARCH__ >= 890
    // Both entries of a half convert together.
    return widen(f16{static_cast<u16>(halves_of<e4m3>(word >> (shift & 16)) >> (shift & 8) * 2)});
#else
    return widen(e4m3{static_cast<u8>(bits)});
#endif
  } else {
    // ue8m0. The fma turns entry 255 from infinity into NaN, and the maximum turns entry 0 into 2^-127.
    const f32 power = __uint_as_float((bits & 255) << 23);
    return __uint_as_float(tile::larger(__float_as_uint(__fmaf_rn(power, 0.0f, power)), 1U << 22));
  }
}

/// Two f16 or bf16 in a word. Every code is exact in both.
template <class T>
struct Pairs {
  static constexpr bool kHalf = kSame<T, f16>;

  static FUSEMM_INLINE u32 of(f32 low, f32 high) {
    const f32 values[] = {low, high};
    return bit_cast<u32>(narrow_vector<T, 2>(values));
  }

  static FUSEMM_INLINE u32 subtract(u32 a, u32 b) {
    if constexpr (kHalf) {
      asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("sub.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  static FUSEMM_INLINE u32 multiply(u32 a, u32 b) {
    if constexpr (kHalf) {
      asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  /// Broadcasts one half of the pair. The instruction that uses it does so at no cost.
  static FUSEMM_INLINE u32 twice(u32 pair, int half) {
    if (half == 0)
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    if (half == 1)
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    return pair;
  }

  /// Whether T holds every entry of such a table.
  static constexpr bool holds(tile::TableType type) {
    using enum tile::TableType;
    return type == ue4m3 || (kHalf ? type == f16 : type == bf16 || type == ue8m0);
  }

  /// The two entries from bit `shift` on of a table's word, which T holds.
  template <tile::TableType kType>
  static FUSEMM_INLINE u32 from_entries(u32 word, u32 shift) {
    if constexpr (kType == tile::TableType::ue8m0) {
      // As table_value() does.
      u32 powers = __byte_perm(word, 0, shift == 0 ? 0x4140 : 0x4342) << 7;
      asm("fma.rn.bf16x2 %0, %0, %1, %0; max.u16x2 %0, %0, %2;" : "+r"(powers) : "r"(0), "r"(0x00400040));
      return powers;
    } else if constexpr (kType == tile::TableType::ue4m3) {
      return from_halves(halves_of<e4m3>(word >> shift));
    } else {
      return word;
    }
  }

  /// pair * scale. A scale that bf16 cannot hold is applied as two bf16 parts, so that it is not rounded
  /// first.
  template <tile::TableType kType>
  static FUSEMM_INLINE u32 scaled(u32 pair, f32 scale) {
    if constexpr (holds(kType)) return multiply(pair, of(scale, scale));
    static_assert(holds(kType) || !kHalf, "f16 lacks the range of a scale");
    const f32 rest = scale - widen(narrow<T>(scale));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;"
        : "+r"(pair)
        : "r"(of(scale, scale)), "r"(multiply(pair, of(rest, rest))));
    return pair;
  }

  /// Shifts the e2m1 codes in nibble `place` of each half into T's sign, lowest exponent bits and mantissa.
  /// That is exact for subnormal codes too, and gives their values times 2^-14 in f16, or 2^-126 in bf16.
  static FUSEMM_INLINE u32 least_e2m1(u32 word, int place) {
    if constexpr (kHalf)
      return (word >> 4 * place & 0x00070007) << 9 | (word >> 4 * place & 0x00080008) << 12;
    // One multiply makes two shifted copies of the code. The mask keeps the sign of one and the magnitude of
    // the other.
    const int shift = place % 2 * 4;
    return (word >> place / 2 * 8 & 0x000f000f << shift) * (0x1040 >> shift) & 0x81c081c0;
  }

  /// From nibble `place` of each half.
  template <Code kCode>
  static FUSEMM_INLINE u32 from_nibbles(u32 word, int place) {
    if constexpr (kCode == Code::int4) {
      return subtract(with_exponent(word >> 4 * place, 0x000f000f), kUnits | 0x00080008);
    } else {
      return multiply(least_e2m1(word, place), kHalf ? 0x74007400 : 0x7e807e80);
    }
  }

  /// From bytes `first` and `first + 1` of two words.
  template <Code kCode>
  static FUSEMM_INLINE u32 from_bytes(u32 low, u32 high, u32 first) {
    if constexpr (kCode == Code::int8) {
      // bf16 has room for seven bits, so the sign bit goes into the number that is subtracted.
      const u32 word = __byte_perm(low, high, first * 0x0101 + 0x0100);
      return subtract(with_exponent(word, 0x007f007f), with_exponent(word, 0x00800080));
    } else {
      const auto codes = static_cast<u16>(__byte_perm(low, high, first * 0x11 + 0x10));
      return from_halves(halves_of<Either<kCode == Code::e4m3, e4m3, e5m2>>(codes));
    }
  }

 private:
  /// The power of two, 1024 or 128, whose lowest bit is worth 1.
  static constexpr u32 kUnits = kHalf ? 0x64006400 : 0x43004300;

  static FUSEMM_INLINE u32 from_halves(u32 halves) {
    return kHalf ? halves
                 : of(widen(f16{static_cast<u16>(halves)}), widen(f16{static_cast<u16>(halves >> 16)}));
  }

  /// (word & mask) | kUnits. The compiler would take two instructions.
  static FUSEMM_INLINE u32 with_exponent(u32 word, u32 mask) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(kUnits));
    return word;
  }
};

/// The scales and zero points of one K step, from `offset` on in shared memory.
template <class Segment>
struct ScaleTables {
  using Left = typename Segment::Left;
  using Right = typename Segment::Right;

  u32 offset;
  u32 first = 0;  ///< Where the step starts in each row of codes. Only the reads need it.

  /// Starts the copies of one of kThreads threads, for the step that begins at `first_k`.
  template <int kThreads, class Params, class Index>
  FUSEMM_INLINE void fetch(const Params& params, const tile::WorkItem<Index>& item, Index first_k, Index k,
                           int thread) const {
    constexpr tile::Loader kLeft = Left::kLoader;
    const auto left = tile::CodeTile<Index>::of(kLeft, item.rows, first_k, k);
    copy<Left::kScales, kThreads>(params, item.batch, left, thread);
    copy<Left::kZeroPoints, kThreads>(params, item.batch, left, thread);
    copy<Right::kScales, kThreads>(params, item.batch, tile::CodeTile<Index>{item.columns, first_k, k},
                                   thread);
  }

  // The entries for code `k` of one row of the tile.
  FUSEMM_INLINE f32 left_scale(int k, int row) const { return entry<Left::kScales>(k, row, 1); }
  FUSEMM_INLINE f32 zero_point(int k, int row) const { return entry<Left::kZeroPoints>(k, row, 0); }
  FUSEMM_INLINE f32 right_scale(int k, int column) const { return entry<Right::kScales>(k, column, 1); }

  /// The scales of the even-numbered group at `k` and of the next group, as a pair of T.
  template <class T>
  FUSEMM_INLINE u32 left_scales_along(int k, int row) const {
    constexpr tile::TableLoader kLocal = Left::kScales;
    return Pairs<T>::template from_entries<kLocal.type>(shared_at<u32>(offset + kLocal.offset(k, row)),
                                                        kLocal.shift(first, k));
  }

  // The entries for an even row and the next.
  FUSEMM_INLINE Vector<f32, 2> left_scales(int k, int row) const { return entries<Left::kScales>(k, row, 1); }
  FUSEMM_INLINE Vector<f32, 2> zero_points(int k, int row) const {
    return entries<Left::kZeroPoints>(k, row, 0);
  }
  FUSEMM_INLINE Vector<f32, 2> right_scales(int k, int column) const {
    return entries<Right::kScales>(k, column, 1);
  }

 private:
  template <tile::TableLoader kTable, int kThreads, class Params, class Index>
  FUSEMM_INLINE void copy(const Params& params, int batch, tile::CodeTile<Index> codes, int thread) const {
    constexpr tile::TableLoader kLocal = kTable;
    constexpr int kBytes = kLocal.tensor.vector * sizeof(u32);
    kLocal.each_vector(params.digits, batch, codes, thread, kThreads,
                       [&](int panel, i64 source, int words, u32 to) {
                         const u32* const base = global_at<u32>(params, kTable.tensor.slot + panel);
                         copy_async<kBytes>(shared_base() + offset + to, base + source, words * sizeof(u32));
                       });
  }

  template <tile::TableLoader kTable>
  FUSEMM_INLINE Vector<f32, 2> entries(int k, int row, f32 otherwise) const {
    constexpr tile::TableLoader kLocal = kTable;
    if constexpr (!kLocal.exists() || kLocal.block_rows > 1)
      return {entry<kTable>(k, row, otherwise), entry<kTable>(k, row + 1, otherwise)};
    const auto words = shared_at<Vector<u32, 2>>(offset + kLocal.offset(k, row));
    const u32 shift = kLocal.shift(first, k);
    return {table_value<kLocal.type>(words.at[0], shift), table_value<kLocal.type>(words.at[1], shift)};
  }

  template <tile::TableLoader kTable>
  FUSEMM_INLINE f32 entry(int k, int row, f32 otherwise) const {
    constexpr tile::TableLoader kLocal = kTable;
    if constexpr (!kLocal.exists()) return otherwise;
    return table_value<kLocal.type>(shared_at<u32>(offset + kLocal.offset(k, row)), kLocal.shift(first, k));
  }
};

}  // namespace fusemm::device
