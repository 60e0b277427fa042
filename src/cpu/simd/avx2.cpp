// For x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include <xsimd/xsimd.hpp>

#include "cpu/simd/table.hpp"

namespace fusemm::cpu::simd {
namespace {

struct Avx2 {
  static constexpr int kVectorBytes = 32;
  static constexpr int kRegisters = 16;
  static constexpr bool kConvertsF16 = true;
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

}  // namespace fusemm::cpu::simd
