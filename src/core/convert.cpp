#include "core/convert.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/dtype.hpp"

namespace fusemm {
namespace {

/// Codes are given without the sign bit.
struct FloatFormat {
  int sign_bit;
  int fraction_bits;
  int least_exponent;  ///< Of a normal number.
  int largest;         ///< The code of the largest finite number. The next one is infinity, if there is one.
  int nan;
  bool saturates;
};

FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::e4m3: return {0x80, 3, -6, 0x7e, 0x7f, true};
    case DType::e5m2: return {0x80, 2, -14, 0x7b, 0x7f, true};
    case DType::f16: return {0x8000, 10, -14, 0x7bff, 0x7e00, false};
    default: return {0x8000, 7, -126, 0x7f7f, 0x7fc0, false};
  }
}

/// Rounds to odd, which keeps enough for a later rounding to a narrower type to be the only one.
double widen_for_rounding(std::int64_t value) {
  constexpr std::int64_t kExact = std::int64_t{1} << 53;
  constexpr std::int64_t kLostBits = 0x7ff;
  if (value > -kExact && value < kExact) return static_cast<double>(value);
  const std::int64_t sticky = (value & kLostBits) != 0 ? kLostBits + 1 : 0;
  return static_cast<double>((value & ~kLostBits) | sticky);
}

double round_to(double value, DType dtype) {
  if (dtype == DType::f64) return value;
  return dtype == DType::f32 ? static_cast<float>(value) : decode_float(encode_float(value, dtype), dtype);
}

std::int64_t truncate_to_integer(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<std::int64_t>::max();
  return static_cast<std::int64_t>(std::max(value, -0x1p63));
}

std::int64_t saturate_to(std::int64_t value, DType dtype) {
  if (dtype == DType::u8) return std::clamp<std::int64_t>(value, 0, 255);
  const std::int64_t largest = std::numeric_limits<std::int64_t>::max() >> (64 - bits_of(dtype));
  return std::clamp(value, -largest - 1, largest);
}

std::int64_t wrap_to(std::int64_t value, DType dtype) {
  if (dtype == DType::u8) return value & 0xff;
  const int spare_bits = 64 - bits_of(dtype);
  return value << spare_bits >> spare_bits;
}

template <class T>
T read_as(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T, class From>
void write_as(void* address, From value) {
  const auto narrowed = static_cast<T>(value);
  std::memcpy(address, &narrowed, sizeof narrowed);
}

}  // namespace

float decode_float(std::uint16_t bits, DType dtype) {
  const FloatFormat format = format_of(dtype);
  const int code = bits & (format.sign_bit - 1);
  float magnitude = std::numeric_limits<float>::quiet_NaN();
  if (code <= format.largest) {
    const int binade = std::max((code >> format.fraction_bits) - 1, 0);
    const int significand = code - (binade << format.fraction_bits);
    magnitude =
        std::ldexp(static_cast<float>(significand), format.least_exponent + binade - format.fraction_bits);
  } else if (code == format.largest + 1 && code != format.nan) {
    magnitude = std::numeric_limits<float>::infinity();
  }
  return (bits & format.sign_bit) != 0 ? -magnitude : magnitude;
}

std::uint16_t encode_float(double value, DType dtype) {
  const FloatFormat format = format_of(dtype);
  const int sign = std::signbit(value) ? format.sign_bit : 0;
  if (std::isnan(value)) return sign | format.nan;
  // Anything this large overflows every format.
  const double magnitude = std::min(std::abs(value), 0x1p200);
  const int exponent = std::ilogb(std::max(magnitude, std::ldexp(1.0, format.least_exponent)));
  const double significand = std::nearbyint(std::ldexp(magnitude, format.fraction_bits - exponent));
  // The leading 1 of the significand, and a carry out of it, add to the exponent field.
  const int code =
      ((exponent - format.least_exponent) << format.fraction_bits) + static_cast<int>(significand);
  return sign | std::min(code, format.saturates ? format.largest : format.largest + 1);
}

Element convert(Element value, DType from, DType to) {
  const bool from_real = is_floating(from);
  if (to == DType::boolean) return {.integer = (from_real ? value.real != 0 : value.integer != 0) ? 1 : 0};
  if (is_integer(to)) {
    return {.integer =
                from_real ? saturate_to(truncate_to_integer(value.real), to) : wrap_to(value.integer, to)};
  }
  if (from_real) return {.real = round_to(value.real, to)};
  if (to == DType::f64) return {.real = static_cast<double>(value.integer)};
  return {.real = round_to(widen_for_rounding(value.integer), to)};
}

Element load_element(const void* address, DType dtype) {
  switch (dtype) {
    case DType::boolean: return {.integer = read_as<std::uint8_t>(address) != 0 ? 1 : 0};
    case DType::u8: return {.integer = read_as<std::uint8_t>(address)};
    case DType::i8: return {.integer = read_as<std::int8_t>(address)};
    case DType::i16: return {.integer = read_as<std::int16_t>(address)};
    case DType::i32: return {.integer = read_as<std::int32_t>(address)};
    case DType::i64: return {.integer = read_as<std::int64_t>(address)};
    case DType::e4m3:
    case DType::e5m2: return {.real = decode_float(read_as<std::uint8_t>(address), dtype)};
    case DType::f16:
    case DType::bf16: return {.real = decode_float(read_as<std::uint16_t>(address), dtype)};
    case DType::f32: return {.real = read_as<float>(address)};
    case DType::f64: break;
  }
  return {.real = read_as<double>(address)};
}

void store_element(void* address, Element value, DType from, DType to) {
  const Element element = convert(value, from, to);
  switch (to) {
    case DType::boolean:
    case DType::u8:
    case DType::i8: return write_as<std::uint8_t>(address, element.integer);
    case DType::i16: return write_as<std::int16_t>(address, element.integer);
    case DType::i32: return write_as<std::int32_t>(address, element.integer);
    case DType::i64: return write_as<std::int64_t>(address, element.integer);
    case DType::e4m3:
    case DType::e5m2: return write_as<std::uint8_t>(address, encode_float(element.real, to));
    case DType::f16:
    case DType::bf16: return write_as<std::uint16_t>(address, encode_float(element.real, to));
    case DType::f32: return write_as<float>(address, element.real);
    case DType::f64: return write_as<double>(address, element.real);
  }
}

}  // namespace fusemm
