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

  /// With one rounding, although `factor` itself may be no bf16.
  static FUSEMM_INLINE u32 multiply(u32 pair, f32 factor) {
    static_assert(!kHalf, "f16 lacks the range of a scale");
    const f32 rest = factor - widen(narrow<T>(factor));
    asm("{ .reg .b32 low; mul.bf16x2 low, %0, %2; fma.rn.bf16x2 %0, %0, %1, low; }"
        : "+r"(pair)
        : "r"(of(factor, factor)), "r"(of(rest, rest)));
    return pair;
  }

  /// From the lowest four bits of each half.
  template <Code kCode>
  static FUSEMM_INLINE u32 from_nibbles(u32 word) {
    if constexpr (kCode == Code::int4) {
      return subtract(with_exponent(word, 0x000f000f), kUnits | 0x00080008);
    } else {
      // As the smallest numbers of the type, where subnormals scale as the code's do.
      u32 small = (word & 0x00070007) << (kHalf ? 9 : 6) | (word & 0x00080008) << 12;
      if constexpr (kHalf) {
        asm("mul.f16x2 %0, %0, %1;" : "+r"(small) : "r"(0x74007400));
      } else {
        asm("mul.bf16x2 %0, %0, %1;" : "+r"(small) : "r"(0x7e807e80));
      }
      return small;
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
      u32 halves;
      if constexpr (kCode == Code::e4m3) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
      } else {
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
      }
      if constexpr (kHalf) return halves;
      return of(widen(f16{static_cast<u16>(halves)}), widen(f16{static_cast<u16>(halves >> 16)}));
    }
  }

 private:
  /// The power of two, 1024 or 128, whose lowest bit is worth 1.
  static constexpr u32 kUnits = kHalf ? 0x64006400 : 0x43004300;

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

  /// Starts the copies of one of kThreads threads, for the step that begins at `first`.
  template <int kThreads, class Params, class Index>
  FUSEMM_INLINE void fetch(const Params& params, const tile::WorkItem<Index>& item, Index first, Index k,
                           int thread) const {
    const auto copy = [&](const tile::TableLoader table, tile::Span<Index> span) {
      table.each_entry(params.digits, item.batch, span, first, k, thread, kThreads,
                       [&](int panel, i64 source, bool is_present, u32 to) {
                         const f32* const base = global_at<f32>(params, table.tensor.slot + panel);
                         copy_async<sizeof(f32)>(shared_base() + offset + to, base + source,
                                                 is_present ? sizeof(f32) : 0);
                       });
    };
    if constexpr (Left::kScales.exists()) copy(Left::kScales, item.rows);
    if constexpr (Left::kZeroPoints.exists()) copy(Left::kZeroPoints, item.rows);
    if constexpr (Right::kScales.exists()) copy(Right::kScales, item.columns);
  }

  FUSEMM_INLINE f32 left_scale(int part, int row) const { return entry(Left::kScales, part, row, 1); }
  FUSEMM_INLINE f32 zero_point(int part, int row) const { return entry(Left::kZeroPoints, part, row, 0); }
  FUSEMM_INLINE f32 right_scale(int part, int column) const { return entry(Right::kScales, part, column, 1); }

 private:
  FUSEMM_INLINE f32 entry(const tile::TableLoader table, int part, int row, f32 otherwise) const {
    return table.exists() ? shared_at<f32>(offset + table.offset(part, row)) : otherwise;
  }
};

}  // namespace fusemm::device
