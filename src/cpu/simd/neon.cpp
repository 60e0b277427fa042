// For 64-bit Arm. Its dot product is written in assembly, so that the compiler uses it nowhere else.
#include <arm_neon.h>

#include <xsimd/xsimd.hpp>

#include "cpu/simd/table.hpp"

namespace fusemm::cpu::simd {
namespace {

struct Neon {
  static constexpr int kVectorBytes = 16;
  static constexpr int kRegisters = 32;
  static constexpr bool kConvertsF16 = true;
  static constexpr bool kUnrolls = false;
  template <class T>
  using Batch = xsimd::batch<T, xsimd::neon64>;

  static void widen_f16(const std::uint16_t* from, float* to) {
    vst1q_f32(to, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))));
  }
  static void widen_bf16(const std::uint16_t* from, float* to) {
    vst1q_f32(to, vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16)));
  }
  static void narrow_f16(const float* from, std::uint16_t* to) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(from))));
  }
  // The pairs hold int8 values, so an int16 holds each product.
  static int32x4_t add_short_pairs(int32x4_t a, int32x4_t b, int32x4_t sum) {
    return vpadalq_s16(sum, vmulq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)));
  }
  static int32x4_t add_byte_quads(int32x4_t a, int32x4_t b, int32x4_t sum) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

}  // namespace

constinit const Routines kNeon = routines_for<Neon>();
constinit const Routines kNeonDot = routines_for<Neon>(OuterKernel<Neon, ByteQuads<Neon>>::describe("sdot"));

}  // namespace fusemm::cpu::simd
