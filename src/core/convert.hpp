// Exact conversions of single elements: the meaning that every back end must match.
#pragma once

#include <cstdint>

#include "fusemm/tensor.hpp"

namespace fusemm {

/// The value of the bits of an e4m3, e5m2, f16 or bf16.
float decode_float(std::uint16_t bits, DType dtype);

/// The nearest e4m3, e5m2, f16 or bf16, ties to even. The fp8 types saturate, from infinity too.
std::uint16_t encode_float(double value, DType dtype);

/// One element, whose type is known from elsewhere: `real` if that is floating-point, or else `integer`.
struct Element {
  double real = 0;
  std::int64_t integer = 0;
};

/// What a cast gives. To floating point: the nearest value, in one rounding. From there to an integer:
/// truncated and saturated, with 0 for NaN. Between integers: the low bits. To bool: whether it is not 0.
Element convert(Element value, DType from, DType to);

/// The address need not be aligned. Any byte but 0 is a true bool.
Element load_element(const void* address, DType dtype);

/// Converts, then writes one element of type `to`.
void store_element(void* address, Element value, DType from, DType to);

inline double rounded_to(DType dtype, double value) {
  return convert({.real = value}, DType::f64, dtype).real;
}

}  // namespace fusemm
