// For x86-64 with AVX-512 F, CD, DQ, BW and VL. VNNI, BF16 and AMX are written in assembly, so that the
// compiler uses them nowhere else.

// GCC 12 warns of its own intrinsics.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include <xsimd/xsimd.hpp>

#include "cpu/simd/amx.hpp"
#include "cpu/simd/bf16.hpp"
#include "cpu/simd/table.hpp"
#include "cpu/simd/vnni.hpp"

namespace fusemm::cpu::simd {
namespace {

struct Avx512 {
  static constexpr int kVectorBytes = 64;
  static constexpr int kRegisters = 32;
  static constexpr bool kConvertsF16 = true;
  static constexpr bool kUnrolls = false;
  template <class T>
  using Batch = xsimd::batch<T, xsimd::avx512bw>;

  static __m512 repeat_group(const void* from) {
    return _mm512_broadcast_f32x4(_mm_loadu_ps(static_cast<const float*>(from)));
  }
  static void widen_f16(const std::uint16_t* from, float* to) {
    _mm512_storeu_ps(to, _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
  }
  static void widen_bf16(const std::uint16_t* from, float* to) {
    const __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
    _mm512_storeu_ps(to, _mm512_castsi512_ps(_mm512_slli_epi32(words, 16)));
  }
  static void narrow_f16(const float* from, std::uint16_t* to) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_cvtps_ph(_mm512_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
  }
  template <class Indices>
  static __m512 look_up(__m512 table, Indices indices) {
    return _mm512_permutexvar_ps(reinterpret_cast<__m512i>(indices), table);
  }
  static __m512i quarter_of(const std::int32_t* run, int quarter) {
    const __m512i words = _mm512_add_epi32(
        _mm512_set1_epi32(quarter), _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 0, 0, 4, 4, 8, 8, 12, 12));
    return _mm512_srlv_epi32(_mm512_permutexvar_epi32(words, _mm512_loadu_si512(run)),
                             _mm512_setr_epi32(0, 16, 0, 16, 0, 16, 0, 16, 4, 20, 4, 20, 4, 20, 4, 20));
  }
  static __m512i widen_i8(const std::int8_t* from) {
    return _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  static __m512i sign_extend_bytes(const void* from) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  }
  template <class Words>
  static Words add_short_pairs(Words a, Words b, Words sum) {
    Words products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
  }
  template <class Words>
  static Words add_byte_quads(Words with_signs, Words without_signs, Words sum) {
    asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(with_signs), "v"(without_signs));
    return sum;
  }
};

struct Avx512Bf16 : Avx512 {
  static constexpr bool kRoundsToBf16 = true;

  static __m512 add_bf16_pairs(__m512 a, __m512 b, __m512 sum) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  static bool has_subnormals(__m512 first, __m512 second) {
    constexpr int kSubnormal = 0x20;
    return _kortestz_mask16_u8(_mm512_fpclass_ps_mask(first, kSubnormal),
                               _mm512_fpclass_ps_mask(second, kSubnormal)) == 0;
  }
  /// It takes subnormal numbers for zeros.
  static __m512 round_to_bf16(__m512 first, __m512 second) {
    __m512 rounded;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(first), "v"(second));
    return rounded;
  }
  /// For each 4-bit code in a quarter of a run, its entry in a table that holds 16 values twice.
  static __m512 look_up_quarter(__m512 table, __m512 run, int quarter) {
    const __m512i words = _mm512_add_epi32(_mm512_set1_epi32(quarter), _mm512_setr4_epi32(0, 4, 8, 12));
    const __m512i places = _mm512_setr_epi64(0, 0, 0x4000400040004, 0x4000400040004, 0x8000800080008,
                                             0x8000800080008, 0xc000c000c000c, 0xc000c000c000c);
    const __m512i codes =
        _mm512_srlv_epi16(_mm512_permutexvar_epi32(words, _mm512_castps_si512(run)), places);
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(codes, _mm512_castps_si512(table)));
  }
};

Convert find_bf16_conversion(DType from, DType to) {
  return to == DType::bf16 && from == DType::f32 ? Conversions<Avx512Bf16>::round_to_bf16
                                                 : Conversions<Avx512>::find(from, to);
}

constexpr Routines with_bf16(const MicroKernel& int8, const MicroKernel& bf16) {
  Routines routines = routines_for<Avx512>(int8, bf16);
  routines.convert = find_bf16_conversion;
  routines.bf16_decoder = find_decoder<Avx512Bf16, Conversions<Avx512Bf16>::Bf16>;
  return routines;
}

}  // namespace

constinit const Routines kAvx512 = routines_for<Avx512>();
constinit const Routines kAvx512Vnni = routines_for<Avx512>(VnniKernel<Avx512>::describe());
constinit const Routines kAvx512Bf16 = with_bf16(VnniKernel<Avx512>::describe(), bf16_kernel<Avx512Bf16>());
constinit const Routines kAmx =
    with_bf16(TileKernel<Avx512, std::int8_t>::describe(), TileKernel<Avx512, std::uint16_t>::describe());

}  // namespace fusemm::cpu::simd
