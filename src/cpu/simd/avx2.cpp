// For x86-64 with AVX2, FMA and F16C. AVX-VNNI is written in assembly, so that the compiler uses it nowhere
// else.
#include <immintrin.h>

#include <xsimd/xsimd.hpp>

#include "cpu/simd/table.hpp"
#include "cpu/simd/vnni.hpp"

namespace fusemm::cpu::simd {
namespace {

struct Avx2 {
  static constexpr int kVectorBytes = 32;
  static constexpr int kRegisters = 16;
  static constexpr bool kConvertsF16 = true;
  static constexpr bool kUnrolls = true;
  template <class T>
  using Batch = xsimd::batch<T, xsimd::fma3<xsimd::avx2>>;

  static __m256 repeat_group(const void* from) {
    return _mm256_broadcast_ps(static_cast<const __m128*>(from));
  }
  // Given the choice, GCC overwrites a factor instead of the sum, and then runs out of registers.
  static __m256 multiply_add(__m256 a, __m256 b, __m256 sum) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
  static __m256d multiply_add(__m256d a, __m256d b, __m256d sum) {
    asm volatile("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
  template <class Words>
  static Words add_short_pairs(Words a, Words b, Words sum) {
    Words products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
  }
  template <class Words>
  static Words add_byte_quads(Words with_signs, Words without_signs, Words sum) {
    asm volatile("%{vex%} vpdpbusd %1, %2, %0" : "+x"(sum) : "x"(with_signs), "x"(without_signs));
    return sum;
  }
  static __m256i widen_i8(const std::int8_t* from) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static __m256i sign_extend_bytes(const void* from) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
  }
  template <class Indices>
  static __m256 look_up(__m256 table, Indices indices) {
    return _mm256_permutevar8x32_ps(table, reinterpret_cast<__m256i>(indices));
  }
  // GCC would spread an OR over all the masks that follow it.
  template <class Words>
  static Words fill_upper_halves(Words words) {
    return reinterpret_cast<Words>(
        _mm256_blend_epi16(reinterpret_cast<__m256i>(words), _mm256_set1_epi32(-1), 0xaa));
  }
  static __m256i quarter_of(const std::int32_t* run, int quarter) {
    const auto* const parts = reinterpret_cast<const __m128i*>(run);
    const __m256i even = _mm256_loadu2_m128i(parts + 2, parts);
    const __m256i odd = _mm256_loadu2_m128i(parts + 3, parts + 1);
    const __m256i two = quarter < 2 ? _mm256_unpacklo_epi32(even, odd) : _mm256_unpackhi_epi32(even, odd);
    const __m256i ones = _mm256_set1_epi32(-1);
    return quarter % 2 == 0 ? _mm256_unpacklo_epi16(two, ones) : _mm256_unpackhi_epi16(two, ones);
  }
  static void widen_f16(const std::uint16_t* from, float* to) {
    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  static void widen_bf16(const std::uint16_t* from, float* to) {
    const __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    _mm256_storeu_ps(to, _mm256_castsi256_ps(_mm256_slli_epi32(words, 16)));
  }
  static void narrow_f16(const float* from, std::uint16_t* to) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const Routines kAvx2 = routines_for<Avx2>();
constinit const Routines kAvx2Vnni = routines_for<Avx2>(VnniKernel<Avx2>::describe());

}  // namespace fusemm::cpu::simd
