// Products of pairs of bf16. x86's instructions for them flush subnormal numbers whatever the thread's mode,
// so operands that could meet one are multiplied as f32.
#pragma once

#include "cpu/simd/outer.hpp"

namespace fusemm::cpu::simd {

template <class Isa, bool kIsNative>
struct Bf16Pairs {
  using Element = std::uint16_t;
  using Sum = float;
  using Vector = typename Vectors<Isa, Sum>::Vector;
  static constexpr DType kElementType = DType::bf16;
  static constexpr DType kSumType = DType::f32;
  static constexpr double kCycles = kIsNative ? 1 : 2;

  static Vector multiply_add(Vector a, Vector b, Vector sum) {
    if constexpr (kIsNative) {
      return Isa::add_bf16_pairs(a, b, sum);
    } else {
      return sum + first_of(a) * first_of(b) + second_of(a) * second_of(b);
    }
  }

 private:
  using Bits = typename Vectors<Isa, Sum>::Integers;
  static Vector first_of(Vector pairs) {
    return reinterpret_cast<Vector>(reinterpret_cast<Bits>(pairs) << 16);
  }
  static Vector second_of(Vector pairs) {
    return reinterpret_cast<Vector>(reinterpret_cast<Bits>(pairs) & ~0xffff);
  }
};

/// For panels that are `kPanel` vectors wide.
template <class Isa, int kPanel>
class Bf16Guard {
  using V = Vectors<Isa, std::uint16_t>;

 public:
  /// A product is a multiple of its factors' last places, and so is any sum of products. The last place of a
  /// number with exponent e is 2^(e - 134), and the least normal number 2^-126.
  static constexpr FlushGuard describe() { return {least_exponent, 2 * 134 - 126, multiply}; }

 private:
  /// Doubling drops the sign, and then zero wraps round to be the largest.
  [[gnu::flatten]] static int least_exponent(const void* elements, std::int64_t pitch, Extent extent) {
    const auto smaller = [](auto a, auto b) { return a < b ? a : b; };
    typename V::Vector least = V::splat(UINT16_MAX);
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      const std::uint16_t* const line = static_cast<const std::uint16_t*>(elements) + row * pitch;
      std::int64_t at = 0;
#pragma GCC unroll 4
      for (; at + V::kLanes <= extent.columns; at += V::kLanes)
        least = smaller(least, 2 * V::load(line + at) - 1);
#pragma GCC unroll 1
      for (; at < extent.columns; ++at) least = smaller(least, V::splat(2 * line[at] - 1));
    }
    return (V::fold(least, smaller) + 1) >> 8;
  }

  [[gnu::flatten]] static void multiply(const Multiplication& job, Prefetches& prefetches) {
    Multiplication part = job;
    for (std::int64_t line = 0; line < job.streamed.count; line += kPanelLines) {
      part.streamed.data = static_cast<const std::uint16_t*>(job.streamed.data) + line * job.streamed.pitch;
      part.streamed.count = job.streamed.count - line;
      part.accumulators = static_cast<float*>(job.accumulators) + line * job.accumulator_pitch;
      OuterKernel<Isa, Bf16Pairs<Isa, false>, kPanel>::multiply(part, prefetches);
    }
  }
};

template <class Isa>
constexpr MicroKernel bf16_kernel() {
  MicroKernel kernel = OuterKernel<Isa, Bf16Pairs<Isa, true>>::describe("bf16");
  kernel.flush_guard = Bf16Guard<Isa, kPanelVectors<Isa>>::describe();
  return kernel;
}

}  // namespace fusemm::cpu::simd
