// The multiply-adds that micro-kernels are made of. A lane of each factor holds as many Elements as fit in a
// Sum, and their products are added to that lane of the sum.
#pragma once

#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

template <class Isa, class T>
struct Floats {
  using Element = T;
  using Sum = T;
  using Vector = typename Vectors<Isa, Sum>::Vector;
  static constexpr DType kElementType = sizeof(T) == 4 ? DType::f32 : DType::f64;
  static constexpr DType kSumType = kElementType;
  static constexpr double kCycles = 1;

  static Vector multiply_add(Vector a, Vector b, Vector sum) {
    if constexpr (requires { Isa::multiply_add(a, b, sum); }) {
      return Isa::multiply_add(a, b, sum);
    } else {
      return sum + a * b;
    }
  }
};

/// int8, widened first. Without VNNI, x86's own product of bytes saturates.
template <class Isa>
struct ShortPairs {
  using Element = std::int16_t;
  using Sum = std::int32_t;
  using Vector = typename Vectors<Isa, Sum>::Vector;
  static constexpr DType kElementType = DType::i16;
  static constexpr DType kSumType = DType::i32;
  static constexpr double kCycles = 1.3;

  static Vector multiply_add(Vector a, Vector b, Vector sum) {
    if constexpr (requires { Isa::add_short_pairs(a, b, sum); }) {
      return Isa::add_short_pairs(a, b, sum);
    } else {
      using Shorts = typename Vectors<Isa, Element>::Vector;
      const auto products =
          reinterpret_cast<Vector>(reinterpret_cast<Shorts>(a) * reinterpret_cast<Shorts>(b));
      return sum + (products << 16 >> 16) + (products >> 16);
    }
  }
};

template <class Isa>
struct ByteQuads {
  using Element = std::int8_t;
  using Sum = std::int32_t;
  using Vector = typename Vectors<Isa, Sum>::Vector;
  static constexpr DType kElementType = DType::i8;
  static constexpr DType kSumType = DType::i32;
  static constexpr double kCycles = 1;

  static Vector multiply_add(Vector a, Vector b, Vector sum) { return Isa::add_byte_quads(a, b, sum); }
};

}  // namespace fusemm::cpu::simd
