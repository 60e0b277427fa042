// The numbers that quantized codes stand for, a vector at a time. Their form is that of
// core/quantized_form.hpp.
#pragma once

#include "cpu/simd/loops.hpp"
#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

inline constexpr int kRun = 128;
inline constexpr int kQuarter = kRun / 4;

/// Row `row`'s run that starts at code `k`.
template <class Values>
const std::int32_t* run_at(const CodeRows& rows, std::int64_t row, std::int64_t k) {
  return reinterpret_cast<const std::int32_t*>(rows.codes + row * rows.pitch + (k >> 3) * Values::kBits);
}

/// Calls `visit` with the type as a constant.
template <class Visit>
auto with_code_type(CodeType type, Visit visit) {
  switch (type) {
    case CodeType::int8: return visit.template operator()<CodeType::int8>();
    case CodeType::int4: return visit.template operator()<CodeType::int4>();
    case CodeType::e2m1: return visit.template operator()<CodeType::e2m1>();
    case CodeType::e4m3: return visit.template operator()<CodeType::e4m3>();
    case CodeType::e5m2: return visit.template operator()<CodeType::e5m2>();
    default: return visit.template operator()<CodeType::int2>();
  }
}

/// The numbers of one run of codes.
template <class Isa, CodeType kType>
class CodeValues {
  using V = Vectors<Isa, float>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;

  static constexpr int kLanes = V::kLanes;
  static constexpr int kSpread = kLanes == 4 ? 2 : 1;  ///< The vectors for eight half words.
  static constexpr bool kLooksUp = requires { Isa::look_up(Vector{}, Integers{}); };
  static constexpr bool kLooksUpAny = kLooksUp && kLanes == 16;  ///< Of a nibble's values.

 public:
  static constexpr int kBits = kType == CodeType::int2                              ? 2
                               : kType == CodeType::int4 || kType == CodeType::e2m1 ? 4
                                                                                    : 8;

  /// Nibbles are read now, since the compiler would read them again after each store.
  explicit CodeValues(const std::int32_t* run) : run_(run) {
    if constexpr (kBits == 4)
      for_block<4, kSpread>([&](int quarter, int i) { halves_[quarter][i] = quarter_of(run, quarter, i); });
  }

  /// Of the run's codes from `first` on.
  [[nodiscard]] Vector from(int first) const {
    if constexpr (kBits == 2) {
      return to_floats((run_[first / 16] >> 2 * ((first + V::lane_numbers()) & 15) & 3) - 2);
    } else if constexpr (kBits == 4) {
      return of_nibble(halves_[first / kQuarter][first / kLanes % kSpread], first / 8 % 4);
    } else {
      const Integers bytes = sign_extended(reinterpret_cast<const std::int8_t*>(run_) + first);
      if constexpr (kType == CodeType::int8) return to_floats(bytes);
      return kType == CodeType::e4m3 ? small_float<7, 3, 7, 0x7e>(bytes) : small_float<7, 2, 15, 0x7b>(bytes);
    }
  }

  /// The lower or the upper half of each word, as of_nibble() takes it.
  static Integers half_of(Integers words, int half) {
    const Integers halves = words >> 16 * half;
    if constexpr (kType != CodeType::int4 || kLooksUpAny) {
      return halves;
    } else if constexpr (requires { Isa::fill_upper_halves(halves); }) {
      return Isa::fill_upper_halves(halves);
    } else {
      return halves | ~0xffff;
    }
  }

  /// Of one of the four lowest nibbles of each lane.
  static Vector of_nibble(Integers halves, int place) {
    const Integers fields = halves >> 4 * place;
    if constexpr (kLooksUpAny) {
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

  /// Eight half words hold a quarter's codes, with code i in number i % 8. Lanes from 8 on have them again,
  /// shifted by one place.
  static Integers quarter_of(const std::int32_t* run, int quarter, int vector) {
    if constexpr (kSpread == 1) {
      return reinterpret_cast<Integers>(Isa::quarter_of(run, quarter));
    } else {
      const std::int32_t* const words = run + quarter + 8 * vector;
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

  const std::int32_t* run_;
  Integers halves_[4][kSpread];
};

}  // namespace fusemm::cpu::simd
