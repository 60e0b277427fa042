// Conversions between element types, free of branches so that they become vector code.
#pragma once

#include <bit>
#include <limits>

#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

/// A floating-point type narrower than f32. `kLargest` is the code of its largest finite number.
template <class Isa, class Bits, int kFraction, int kBias, std::int32_t kLargest>
struct SmallFloat {
  static constexpr int kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr int kShift = 23 - kFraction;
  static constexpr std::int32_t kMagnitude = (1 << (8 * sizeof(Bits) - 1)) - 1;
  static constexpr std::int32_t kRebias = (127 - kBias) << 23;
  static constexpr std::int32_t kInfinity = 0x7f800000;
  /// Adding this float to a subnormal number leaves the number's code in the low bits.
  static constexpr std::int32_t kSubnormalBase = kRebias + ((kShift + 1) << 23);

  [[nodiscard]] float decode() const {
    if constexpr (kRebias == 0) return std::bit_cast<float>(std::int32_t{bits} << kShift);
    const std::int32_t code = bits & kMagnitude;
    const float subnormal =
        std::bit_cast<float>(kSubnormalBase + code) - std::bit_cast<float>(kSubnormalBase);
    const std::int32_t finite =
        code < (1 << kFraction) ? std::bit_cast<std::int32_t>(subnormal) : (code << kShift) + kRebias;
    const std::int32_t magnitude = code > kLargest ? kInfinity | (code << kShift) : finite;
    return std::bit_cast<float>(magnitude | ((bits - code) << kSignShift));
  }

  /// Rounds to nearest even. The fp8 types saturate.
  static SmallFloat encode(float value) {
    constexpr std::int32_t kOverflow = sizeof(Bits) == 1 ? kLargest : kLargest + 1;
    const std::int32_t magnitude = std::bit_cast<std::int32_t>(value) & 0x7fffffff;
    const std::int32_t odd = (magnitude >> kShift) & 1;
    std::int32_t code = (magnitude - kRebias + (1 << (kShift - 1)) - 1 + odd) >> kShift;
    if constexpr (kRebias != 0) {
      const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kSubnormalBase);
      code = magnitude < kRebias + (1 << 23) ? std::bit_cast<std::int32_t>(sum) - kSubnormalBase : code;
      code = code < kOverflow ? code : kOverflow;
    }
    code = magnitude > kInfinity ? kMagnitude : code;
    return {static_cast<Bits>(code | ((std::bit_cast<std::int32_t>(value) - magnitude) >> kSignShift))};
  }

  Bits bits;
};

template <class Isa>
class Conversions {
  using E4m3 = SmallFloat<Isa, std::uint8_t, 3, 7, 0x7e>;
  using E5m2 = SmallFloat<Isa, std::uint8_t, 2, 15, 0x7b>;
  enum class Bool : std::uint8_t {};

 public:
  using F16 = SmallFloat<Isa, std::uint16_t, 10, 15, 0x7bff>;
  using Bf16 = SmallFloat<Isa, std::uint16_t, 7, 127, 0x7f7f>;

  static Convert find(DType from, DType to) {
    struct Entry {
      DType from;
      DType to;
      Convert convert;
    };
    static constexpr Entry kEntries[] = {
        {DType::f32, DType::f32, rows<float, float>},
        {DType::f64, DType::f64, rows<double, double>},
        {DType::i32, DType::i32, rows<float, float>},
        {DType::i64, DType::i64, rows<double, double>},
        {DType::bf16, DType::bf16, rows<std::int16_t, std::int16_t>},
        {DType::f16, DType::f16, rows<std::int16_t, std::int16_t>},
        {DType::i8, DType::i8, rows<std::int8_t, std::int8_t>},
        {DType::i8, DType::i16, rows<std::int8_t, std::int16_t>},
        {DType::e4m3, DType::f32, rows<E4m3, float>},
        {DType::e5m2, DType::f32, rows<E5m2, float>},
        {DType::e4m3, DType::bf16, rows<E4m3, Bf16>},
        {DType::e5m2, DType::bf16, rows<E5m2, Bf16>},
        {DType::f16, DType::f32, rows<F16, float>},
        {DType::bf16, DType::f32, rows<Bf16, float>},
        {DType::f64, DType::f32, rows<double, float>},
        {DType::i8, DType::f32, rows<std::int8_t, float>},
        {DType::i32, DType::f32, rows<std::int32_t, float>},
        {DType::i64, DType::f32, rows<std::int64_t, float>},
        {DType::f32, DType::e4m3, rows<float, E4m3>},
        {DType::f32, DType::e5m2, rows<float, E5m2>},
        {DType::f32, DType::f16, rows<float, F16>},
        {DType::f32, DType::bf16, rows<float, Bf16>},
        {DType::f32, DType::f64, rows<float, double>},
        {DType::f32, DType::i8, rows<float, std::int8_t>},
        {DType::boolean, DType::i32, rows<Bool, std::int32_t>},
        {DType::u8, DType::i32, rows<std::uint8_t, std::int32_t>},
        {DType::i8, DType::i32, rows<std::int8_t, std::int32_t>},
        {DType::i16, DType::i32, rows<std::int16_t, std::int32_t>},
        {DType::i64, DType::i32, rows<std::int64_t, std::int32_t>},
        {DType::i32, DType::u8, rows<std::int32_t, std::uint8_t>},
        {DType::i32, DType::i8, rows<std::int32_t, std::uint8_t>},
        {DType::i32, DType::i16, rows<std::int32_t, std::int16_t>},
        {DType::i32, DType::boolean, rows<std::int32_t, Bool>},
        {DType::i32, DType::i64, rows<std::int32_t, std::int64_t>},
    };
    for (const Entry& entry : kEntries) {
      if (entry.from == from && entry.to == to) return entry.convert;
    }
    return nullptr;
  }

  static void round_to_bf16(const void* from, std::int64_t from_pitch, void* to, std::int64_t to_pitch,
                            Extent extent) {
    rows<float, Bf16>(from, from_pitch, to, to_pitch, extent);
  }

  /// One vector's worth of F16 or Bf16.
  template <class From>
  static void widen(const From* from, float* to) {
    if constexpr (!Isa::kConvertsF16) {
#pragma omp simd
      for (int i = 0; i < Vectors<Isa, float>::kLanes; ++i) to[i] = from[i].decode();
    } else if constexpr (std::is_same_v<From, F16>) {
      Isa::widen_f16(&from->bits, to);
    } else {
      Isa::widen_bf16(&from->bits, to);
    }
  }

  static void widen(const std::int8_t* from, std::int16_t* to) {
    using Shorts = Vectors<Isa, std::int16_t>;
    if constexpr (requires { Isa::widen_i8(from); }) {
      Shorts::store(to, reinterpret_cast<typename Shorts::Vector>(Isa::widen_i8(from)));
    } else {
      const auto bytes = Vectors<Isa, std::int8_t, Isa::kVectorBytes / 2>::load(from);
      Shorts::store(to, __builtin_convertvector(bytes, typename Shorts::Vector));
    }
  }

 private:
  template <class From, class To>
  [[gnu::flatten]] static void rows(const void* from, std::int64_t from_pitch, void* to,
                                    std::int64_t to_pitch, Extent extent) {
    const std::int64_t whole = extent.columns / kChunk * kChunk;
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      const From* source = static_cast<const From*>(from) + row * from_pitch;
      To* target = static_cast<To*>(to) + row * to_pitch;
      for (std::int64_t column = 0; column < whole; column += kChunk) chunk(source + column, target + column);
#pragma GCC unroll 1
      for (std::int64_t column = whole; column < extent.columns; ++column)
        one(source[column], target[column]);
    }
  }

  template <class From, class To>
  static void chunk(const From* from, To* to) {
    if constexpr (std::is_same_v<From, To>) {
      constexpr int kBytes = kChunk * sizeof(From);
      using V = Vectors<Isa, From, (kBytes < Isa::kVectorBytes ? kBytes : Isa::kVectorBytes)>;
      for (int i = 0; i < kChunk; i += V::kLanes) V::store(to + i, V::load(from + i));
    } else if constexpr ((std::is_same_v<From, F16> || std::is_same_v<From, Bf16>)&&Isa::kConvertsF16) {
      for (int i = 0; i < kChunk; i += Vectors<Isa, To>::kLanes) widen(from + i, to + i);
    } else if constexpr (std::is_same_v<To, F16> && Isa::kConvertsF16) {
      for (int i = 0; i < kChunk; i += Vectors<Isa, From>::kLanes) Isa::narrow_f16(from + i, &to[i].bits);
    } else if constexpr (std::is_same_v<To, Bf16> && requires { Isa::kRoundsToBf16; }) {
      const auto values = Vectors<Isa, float>::load(from);
      const auto twice = Isa::round_to_bf16(values, values);
      std::memcpy(to, &twice, kChunk * sizeof(To));
      if (__builtin_expect(!Isa::has_subnormals(values, values), 1)) return;
#pragma GCC unroll 1
      for (int i = 0; i < kChunk; ++i) one(from[i], to[i]);
    } else {
#pragma omp simd
      for (int i = 0; i < kChunk; ++i) one(from[i], to[i]);
    }
  }

  template <class From, class To>
  static void one(const From& from, To& to) {
    if constexpr (std::is_same_v<From, To>) {
      std::memcpy(&to, &from, sizeof to);
    } else if constexpr (std::is_class_v<From>) {
      one(from.decode(), to);
    } else if constexpr (std::is_class_v<To>) {
      to.bits = To::encode(from).bits;
    } else if constexpr (std::is_same_v<From, Bool> || std::is_same_v<To, Bool>) {
      to = static_cast<To>(from != From{});
    } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
      constexpr From kLowest = std::numeric_limits<To>::min();
      constexpr From kHighest = std::numeric_limits<To>::max();
      const From number = from == from ? from : 0;  // NOLINT(misc-redundant-expression)
      const From raised = number > kLowest ? number : kLowest;
      to = static_cast<To>(raised < kHighest ? raised : kHighest);
    } else {
      to = static_cast<To>(from);  // NOLINT(bugprone-signed-char-misuse)
    }
  }
};

}  // namespace fusemm::cpu::simd
