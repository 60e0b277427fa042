// The numbers that quantized codes stand for, a vector at a time. Their form is that of
// core/quantized_form.hpp.
#pragma once

#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

template <class Isa, CodeType kType>
class CodeValues {
  using V = Vectors<Isa, float>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;

  static constexpr int kLanes = V::kLanes;
  static constexpr bool kLooksUp = requires { Isa::look_up(Vector{}, Integers{}); };

 public:
  static constexpr int kBits = kType == CodeType::int2                              ? 2
                               : kType == CodeType::int4 || kType == CodeType::e2m1 ? 4
                                                                                    : 8;
  /// Of a run.
  static constexpr int kQuarter = 32;

  /// Of the codes of a run from `first` on.
  static Vector from(const std::int32_t* run, int first) {
    if constexpr (kBits == 2) {
      return to_floats((run[first / 16] >> 2 * ((first + V::lane_numbers()) & 15) & 3) - 2);
    } else if constexpr (kBits == 4) {
      return of_nibble(quarter_of(run, first), first / 8 % 4);
    } else {
      const Integers bytes = sign_extended(reinterpret_cast<const std::int8_t*>(run) + first);
      if constexpr (kType == CodeType::int8) return to_floats(bytes);
      return kType == CodeType::e4m3 ? small_float<7, 3, 7, 0x7e>(bytes) : small_float<7, 2, 15, 0x7b>(bytes);
    }
  }

  /// The lower or the upper half of each word, as of_nibble() takes it.
  static Integers half_of(Integers words, int half) {
    const Integers halves = words >> 16 * half;
    return kType == CodeType::int4 && !(kLooksUp && kLanes == 16) ? halves | ~0xffff : halves;
  }

  /// Of one of the four lowest nibbles of each lane.
  static Vector of_nibble(Integers halves, int place) {
    const Integers fields = halves >> 4 * place;
    if constexpr (kLooksUp && kLanes == 16) {
      return Isa::look_up(kType == CodeType::int4
                              ? to_floats(V::lane_numbers() - 8)
                              : Vector{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6},
                          fields);
    } else if constexpr (kType == CodeType::int4) {
      // The upper half is all ones, so one mask keeps the nibble and an exponent under which it counts units.
      const int exponent = 23 - 4 * place;
      const Integers offset = halves & ((127 + exponent) << 23 | 15 << 4 * place);
      return reinterpret_cast<Vector>(offset) - static_cast<float>((1 << exponent) + 8);
    } else if constexpr (kLooksUp) {
      // The table undoes the three bits that come along with the sign.
      const Integers table = reinterpret_cast<Integers>(Vector{0, .5, 1, 1.5, 2, 3, 4, 6}) ^ V::lane_numbers()
                                                                                                 << 28;
      const Vector sizes = Isa::look_up(reinterpret_cast<Vector>(table), fields);
      return reinterpret_cast<Vector>(reinterpret_cast<Integers>(sizes) ^ fields << 28);
    } else {
      return small_float<3, 1, 1, 7>(fields);
    }
  }

 private:
  static Vector to_floats(Integers numbers) { return __builtin_convertvector(numbers, Vector); }

  /// Of a sign, then `kWidth` bits of exponent and fraction. Codes above `kLargest` are not finite.
  template <int kWidth, int kFraction, int kBias, int kLargest>
  static Vector small_float(Integers fields) {
    constexpr int kShift = 23 - kFraction;
    const Integers code = fields & ((1 << kWidth) - 1);
    const auto subnormal =
        reinterpret_cast<Integers>(to_floats(code) * (1.F / (1 << (kBias + kFraction - 1))));
    Integers size = code < 1 << kFraction ? subnormal : (code << kShift) + ((127 - kBias) << 23);
    if constexpr (kLargest + 1 < 1 << kWidth) size = code > kLargest ? code << kShift | 0x7f800000 : size;
    return reinterpret_cast<Vector>(size | fields >> kWidth << 31);
  }

  /// In lane i, the half word that holds code `first` + i. From lane 8 on, it is shifted by one place.
  static Integers quarter_of(const std::int32_t* run, int first) {
    if constexpr (requires { Isa::quarter_of(run, 0); }) {
      return reinterpret_cast<Integers>(Isa::quarter_of(run, first / kQuarter));
    } else {
      const std::int32_t* const words = run + first / kQuarter + first % 8 * 2;
      return half_of(Integers{words[0], words[0] >> 16, words[4], words[4] >> 16}, 0);
    }
  }

  static Integers sign_extended(const std::int8_t* bytes) {
    if constexpr (requires { Isa::sign_extend_bytes(bytes); }) {
      return reinterpret_cast<Integers>(Isa::sign_extend_bytes(bytes));
    } else {
      // Compilers widen well only by a factor of two.
      using Shorts = typename Vectors<Isa, std::int16_t, 2 * kLanes>::Vector;
      const auto narrow = Vectors<Isa, std::int8_t, kLanes>::load(bytes);
      return __builtin_convertvector(__builtin_convertvector(narrow, Shorts), Integers);
    }
  }
};

}  // namespace fusemm::cpu::simd
