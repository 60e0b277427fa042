// Arithmetic in place, on rows of adjacent elements of a register type.
#pragma once

#include <cstdint>

#include "cpu/mover.hpp"

namespace fusemm::cpu {

/// Makes each of `totals` formula(itself, its term). Integers are unsigned, so as to wrap.
template <class Formula>
void combine(DType type, Target totals, Source terms, Extent extent, Formula formula) {
  const auto in = [&]<class T>(T) {
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      T* const own = reinterpret_cast<T*>(totals.data) + row * totals.pitch;
      const T* const term = reinterpret_cast<const T*>(terms.data) + row * terms.pitch;
#pragma omp simd
      for (std::int64_t column = 0; column < extent.columns; ++column)
        own[column] = formula(own[column], term[column]);
    }
  };
  switch (type) {
    case DType::f32: return in(float{});
    case DType::f64: return in(double{});
    case DType::i32: return in(std::uint32_t{});
    default: return in(std::uint64_t{});
  }
}

}  // namespace fusemm::cpu
