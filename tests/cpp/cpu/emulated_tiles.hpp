// Micro-kernels in plain C++ with the shape and the habits of AMX's, so that any processor tests the loops
// around those.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "core/integers.hpp"
#include "cpu/machine.hpp"

namespace fusemm::cpu {

/// Element is an int8, or the bits of a bf16.
template <class Element>
class EmulatedTiles {
  static constexpr bool kIsInteger = sizeof(Element) == 1;
  using Sum = std::conditional_t<kIsInteger, std::uint32_t, float>;
  static constexpr std::int64_t kSide = 16;
  static constexpr std::int64_t kGroup = simd::kWordBytes / sizeof(Element);

 public:
  static simd::MicroKernel describe() {
    constexpr DType kType = kIsInteger ? DType::i8 : DType::bf16;
    simd::MicroKernel kernel = {.name = "tile",
                                .multiply = multiply<true>,
                                .streamed_type = kType,
                                .resident_type = kType,
                                .accumulator_type = kIsInteger ? DType::i32 : DType::f32,
                                .lines = 2 * kSide,
                                .width = 2 * kSide,
                                .k_group = kGroup,
                                .lines_in_step = kSide,
                                .lanes = kSide,
                                .k_step = kSide * kGroup,
                                .begin = [] { is_configured = true; },
                                .end = [] { is_configured = false; }};
    if constexpr (!kIsInteger) kernel.flush_guard = {least_exponent, 142, multiply<false>};
    return kernel;
  }

 private:
  static inline thread_local bool is_configured = false;

  static int least_exponent(const void* elements, std::int64_t pitch, simd::Extent extent) {
    int least = 256;
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      const Element* const line = static_cast<const Element*>(elements) + row * pitch;
      for (std::int64_t at = 0; at < extent.columns; ++at)
        if ((line[at] & 0x7fff) != 0) least = std::min(least, line[at] >> 7 & 255);
    }
    return least;
  }

  template <bool kFlushes>
  static Sum add_product(Element a, Element b, Sum sum) {
    if constexpr (kIsInteger) {
      return sum + a * b;
    } else {
      const auto kept = [](float value) {
        return kFlushes && std::fpclassify(value) == FP_SUBNORMAL ? 0 : value;
      };
      const auto widened = [&](std::uint32_t bits) { return kept(std::bit_cast<float>(bits << 16)); };
      return kept(std::fma(widened(a), widened(b), sum));
    }
  }

  template <bool kFlushes>
  static void multiply(const simd::Multiplication& job, simd::Prefetches& /*prefetches*/) {
    ASSERT_TRUE(is_configured && job.k % (kSide * kGroup) == 0);
    // It reads whole tiles.
    const auto* const streamed = static_cast<const Element*>(job.streamed.data);
    const volatile Element* const last =
        streamed + (round_up(job.streamed.count, kSide) - 1) * job.streamed.pitch;
    static_cast<void>(Element{last[job.k - 1]});
    for (std::int64_t j = 0; j < round_up(job.resident.count, kSide); ++j) {
      const Element* const resident = static_cast<const Element*>(job.resident.data) +
                                      j / (2 * kSide) * job.resident.pitch + j % (2 * kSide) * kGroup;
      for (std::int64_t i = 0; i < job.streamed.count; ++i) {
        Sum sum = 0;
        for (std::int64_t k = 0; k < job.k; ++k) {
          sum = add_product<kFlushes>(streamed[i * job.streamed.pitch + k],
                                      resident[k / kGroup * job.resident.step + k % kGroup], sum);
        }
        Sum& accumulator = static_cast<Sum*>(job.accumulators)[i * job.accumulator_pitch + j];
        accumulator = job.accumulate ? accumulator + sum : sum;
      }
    }
  }
};

inline SimdLevel emulated_tiles() {
  static const simd::Routines routines = [] {
    simd::Routines changed = simd::kPortable;
    changed.micro_kernels[0] = EmulatedTiles<std::uint16_t>::describe();
    *std::ranges::find(changed.micro_kernels, DType::i32, &simd::MicroKernel::accumulator_type) =
        EmulatedTiles<std::int8_t>::describe();
    return changed;
  }();
  return {"tiles", &routines};
}

}  // namespace fusemm::cpu
