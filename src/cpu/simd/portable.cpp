// For any processor: the compiler turns 16-byte vectors into whatever its baseline has.
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/simd/table.hpp"

namespace fusemm::cpu::simd {
namespace {

struct Portable {
  static constexpr int kVectorBytes = 16;
  static constexpr int kRegisters = 16;
  static constexpr bool kConvertsF16 = false;
  static constexpr bool kUnrolls = false;
  template <class T>
  using Batch = void;

#ifdef __SSE2__
  template <class Words>
  static Words add_short_pairs(Words a, Words b, Words sum) {
    return sum + reinterpret_cast<Words>(
                     _mm_madd_epi16(reinterpret_cast<__m128i>(a), reinterpret_cast<__m128i>(b)));
  }
#endif
};

}  // namespace

constinit const Routines kPortable = routines_for<Portable>();

}  // namespace fusemm::cpu::simd
