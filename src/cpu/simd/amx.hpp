// The micro-kernel for AMX: two tile registers of each operand, and four of accumulators.
#pragma once

#include "cpu/simd/bf16.hpp"

namespace fusemm::cpu::simd {

/// Element is an int8, or the bits of a bf16.
template <class Isa, class Element>
class TileKernel {
  static constexpr bool kIsInteger = sizeof(Element) == 1;
  using Sum = std::conditional_t<kIsInteger, std::int32_t, float>;
  using V = Vectors<Isa, Sum>;

  static constexpr int kSide = 16;  ///< A tile has this many rows, of this many words.
  static constexpr std::int64_t kGroup = kWordBytes / sizeof(Element);
  static constexpr std::int64_t kStep = kSide * kGroup;
  // The first registers of each operand. The accumulators come before them.
  static constexpr int kStreamed = 4;
  static constexpr int kResident = 6;

 public:
  static constexpr MicroKernel describe() {
    constexpr DType kType = kIsInteger ? DType::i8 : DType::bf16;
    MicroKernel kernel = {.name = "AMX",
                          .multiply = multiply,
                          .streamed_type = kType,
                          .resident_type = kType,
                          .accumulator_type = kIsInteger ? DType::i32 : DType::f32,
                          .lines = 2 * kSide,
                          .width = 2 * kSide,
                          .k_group = kGroup,
                          .lines_in_step = kSide,
                          .lanes = kSide,
                          .k_step = kStep,
                          .step_cycles = 56,  // 32 to multiply, and the rest waiting for L2.
                          .begin = configure,
                          .end = release};
    if constexpr (!kIsInteger) kernel.flush_guard = Bf16Guard<Isa, 2>::describe();
    return kernel;
  }

 private:
  static void configure() {
    struct Shapes {
      std::uint8_t palette;
      std::uint8_t reserved[15];
      std::uint16_t row_bytes[16];
      std::uint8_t rows[16];
    };
    static constexpr Shapes kShapes = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }

  /// Otherwise the operating system saves the tiles at every context switch.
  static void release() { asm volatile("tilerelease"); }

  static void multiply(const Multiplication& job, Prefetches& prefetches) {
    const auto* resident = static_cast<const Element*>(job.resident.data);
    const bool is_tall = job.streamed.count > kSide;
    for (std::int64_t line = 0; line < job.resident.count;
         line += 2 * kSide, resident += job.resident.pitch) {
      const bool is_wide = job.resident.count - line > kSide;
      const auto block =
          is_tall ? (is_wide ? tiles<2, 2> : tiles<2, 1>) : (is_wide ? tiles<1, 2> : tiles<1, 1>);
      block(job, resident, static_cast<Sum*>(job.accumulators) + line, prefetches);
    }
  }

  /// An instruction names its registers, so `visit` gets each one's place as a constant.
  template <int kDown, int kAcross, class Visit>
  static void for_tiles(Visit visit) {
    visit.template operator()<0, 0>();
    if constexpr (kAcross == 2) visit.template operator()<0, 1>();
    if constexpr (kDown == 2) visit.template operator()<1, 0>();
    if constexpr (kDown == 2 && kAcross == 2) visit.template operator()<1, 1>();
  }

  template <int kDown, int kAcross>
  [[gnu::flatten, gnu::noinline]] static void tiles(const Multiplication& job, const Element* resident,
                                                    Sum* accumulators, Prefetches& prefetches) {
    const auto* streamed = static_cast<const Element*>(job.streamed.data);
    const std::int64_t pitch = job.streamed.pitch;
    const std::int64_t step = job.resident.step;
    for_tiles<kDown, kAcross>([]<int kI, int kJ>() {
      asm volatile("tilezero %%tmm%c0" : : "i"(2 * kI + kJ));
    });
    for_steps<kStep>(job.k, prefetches, [&] {
      for_tiles<kDown, kAcross>([&]<int kI, int kJ>() {
        if constexpr (kJ == 0) load<kStreamed + kI>(streamed + kI * kSide * pitch, pitch);
        if constexpr (kI == 0) load<kResident + kJ>(resident + kJ * kStep, step);
        multiply_add<2 * kI + kJ, kStreamed + kI, kResident + kJ>();
      });
      streamed += kStep;
      resident += kSide * step;
    });
    write<kDown, kAcross>(job, accumulators);
  }

  template <int kTile>
  static void load(const Element* rows, std::int64_t pitch) {
    const std::int64_t bytes = pitch * sizeof(Element);
    // A resident panel passes through L1 once, and should not push out the streamed lines.
    if constexpr (kTile >= kResident) {
      asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(bytes), "i"(kTile) : "memory");
    } else {
      asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(bytes), "i"(kTile) : "memory");
    }
  }

  template <int kTile>
  static void store(Sum* rows, std::int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(rows), "r"(pitch * sizeof(Sum)), "i"(kTile)
                 : "memory");
  }

  template <int kSum, int kLeft, int kRight>
  static void multiply_add() {
    if constexpr (kIsInteger) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
    }
  }

  /// Earlier sums are added in vector registers, since a tile would flush those that are subnormal.
  template <int kDown, int kAcross>
  static void write(const Multiplication& job, Sum* accumulators) {
    constexpr std::int64_t kPitch = kAcross * kSide;
    alignas(kCacheLine) Sum staged[kDown * kSide * kPitch];
    const bool is_direct = !job.accumulate && job.streamed.count == kDown * kSide;
    Sum* const to = is_direct ? accumulators : staged;
    const std::int64_t pitch = is_direct ? job.accumulator_pitch : kPitch;
    for_tiles<kDown, kAcross>(
        [&]<int kI, int kJ>() { store<2 * kI + kJ>(to + (kI * pitch + kJ) * kSide, pitch); });
    if (is_direct) return;
    const Multiplication sizes = job;
    for (std::int64_t line = 0; line < sizes.streamed.count;
         ++line, accumulators += sizes.accumulator_pitch) {
      for_block<1, kAcross>([&](int, int j) {
        const auto sums = V::load(staged + line * kPitch + j * kSide);
        V::store(accumulators + j * kSide,
                 sizes.accumulate ? sums + V::load(accumulators + j * kSide) : sums);
      });
    }
  }
};

}  // namespace fusemm::cpu::simd
