// VNNI multiplies signed bytes by unsigned ones. So resident codes are packed as code + 128, and 128 times
// each streamed line's sum is taken off again. Both wrap, so the result is exact.
#pragma once

#include "cpu/simd/outer.hpp"

namespace fusemm::cpu::simd {

template <class Isa>
class VnniKernel {
  using Outer = OuterKernel<Isa, ByteQuads<Isa>>;
  using V = Vectors<Isa, std::int32_t>;
  using Vector = typename V::Vector;

  static constexpr auto kSignBits = static_cast<std::int32_t>(0x80808080);

 public:
  static constexpr MicroKernel describe() {
    MicroKernel kernel = Outer::describe("VNNI");
    kernel.multiply = multiply;
    kernel.recode_panels = add_offset;
    return kernel;
  }

 private:
  [[gnu::flatten]] static void add_offset(std::byte* panels, std::int64_t bytes) {
    auto* const words = reinterpret_cast<std::int32_t*>(panels);
    for (std::int64_t at = 0; at < bytes / kWordBytes; at += V::kLanes)
      V::store(words + at, V::load(words + at) ^ kSignBits);
  }

  static std::int32_t offset_product(const std::int8_t* line, std::int64_t k) {
    Vector sums{};
    std::int64_t done = 0;
    for (; done + Isa::kVectorBytes <= k; done += Isa::kVectorBytes)
      sums += Isa::add_byte_quads(V::load(line + done), V::splat(kSignBits), Vector{});
    std::int32_t total = V::sum(sums);
#pragma GCC unroll 1
    for (; done < k; ++done) total += 128 * line[done];
    return total;
  }

  [[gnu::flatten]] static void multiply(const Multiplication& job, Prefetches& prefetches) {
    Outer::multiply(job, prefetches);
    for (std::int64_t line = 0; line < job.streamed.count; ++line) {
      const std::int32_t excess = offset_product(
          static_cast<const std::int8_t*>(job.streamed.data) + line * job.streamed.pitch, job.k);
      std::int32_t* const row = static_cast<std::int32_t*>(job.accumulators) + line * job.accumulator_pitch;
      for (std::int64_t at = 0; at < job.resident.count; at += V::kLanes)
        V::store(row + at, V::load(row + at) - excess);
    }
  }
};

}  // namespace fusemm::cpu::simd
