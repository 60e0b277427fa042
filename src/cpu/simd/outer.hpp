// The main micro-kernel: a block of accumulators stays in vector registers for the whole of a K block.
#pragma once

#include "cpu/simd/arithmetic.hpp"
#include "cpu/simd/loops.hpp"

namespace fusemm::cpu::simd {

template <class Isa, class Arithmetic, int kPanel = kPanelVectors<Isa>>
class OuterKernel {
  using Element = typename Arithmetic::Element;
  using T = typename Arithmetic::Sum;
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;

  static constexpr std::int64_t kGroup = sizeof(T) / sizeof(Element);
  static constexpr std::int64_t kWidth = kPanel * V::kLanes;

 public:
  static constexpr MicroKernel describe(const char* name) {
    return {.name = name,
            .multiply = multiply<>,
            .streamed_type = Arithmetic::kElementType,
            .resident_type = Arithmetic::kElementType,
            .accumulator_type = Arithmetic::kSumType,
            .width = kWidth,
            .k_group = kGroup,
            .lanes = V::kLanes,
            .k_step = kGroup,
            .step_cycles = Arithmetic::kCycles};
  }

  template <int kLines = kPanelLines>
  static void multiply(const Multiplication& job, Prefetches& prefetches) {
    if constexpr (kLines > 1) {
      if (job.streamed.count < kLines) return multiply<kLines - 1>(job, prefetches);
    }
    const auto* resident = static_cast<const Element*>(job.resident.data);
    for (std::int64_t line = 0; line < job.resident.count; line += kWidth, resident += job.resident.pitch) {
      block_for<kLines>(job, job.resident.count - line)(job, resident,
                                                        static_cast<T*>(job.accumulators) + line, prefetches);
    }
  }

 private:
  template <int kLines, int kVectors = kPanel>
  static auto block_for(const Multiplication& job, std::int64_t width) {
    if constexpr (kVectors > 1) {
      if (width <= (kVectors - 1) * V::kLanes) return block_for<kLines, kVectors - 1>(job, width);
    }
    if constexpr (Isa::kUnrolls && kLines == kPanelLines && kVectors == kPanel) {
      if (job.streamed.step == 1 && job.resident.step == kWidth * kGroup) return &unrolled<kLines, kVectors>;
    }
    if constexpr (kVectors == 1) {
      // So few accumulators would each wait for their last multiply-add.
      if (!job.is_one_chain) return &outer<kLines, 1, 2>;
    }
    return &outer<kLines, kVectors, 1>;
  }

  /// Each step broadcasts one group of every streamed line against vectors of resident lines.
  template <int kLines, int kVectors, int kChains>
  [[gnu::flatten, gnu::noinline]] static void outer(const Multiplication& job, const Element* resident,
                                                    T* accumulators, Prefetches& prefetches) {
    constexpr std::int64_t kStepsAhead = 4;
    const auto* streamed = static_cast<const Element*>(job.streamed.data);
    const std::int64_t pitch = job.streamed.pitch;
    const std::int64_t streamed_step = job.streamed.step * kGroup;
    const std::int64_t resident_step = job.resident.step;
    Vector block[kLines][kVectors];
    for_block<kLines, kVectors>([&](int i, int j) { block[i][j] = Vector{}; });
    const auto add_step = [&](Vector(&to)[kLines][kVectors]) {
      fetch<kVectors>(resident + kStepsAhead * resident_step);
      for_block<kLines, kVectors>(
          [&](int i, int j) { to[i][j] = add_products(streamed + i * pitch, resident, j, to[i][j]); });
      streamed += streamed_step;
      resident += resident_step;
    };
    if constexpr (kChains == 2) {
      Vector odd[kLines][1];
      for_block<kLines, 1>([&](int i, int j) { odd[i][j] = Vector{}; });
      for_steps<2 * kGroup>(job.k, prefetches, [&] {
        add_step(block);
        add_step(odd);
      });
      if (job.k % (2 * kGroup) != 0) add_step(block);
      for_block<kLines, 1>([&](int i, int j) { block[i][j] += odd[i][j]; });
    } else {
      for_steps<kGroup>(job.k, prefetches, [&] { add_step(block); });
    }
    write(block, job, accumulators);
  }

  /// The same, for a whole block of packed operands. With 16 registers a step is so short that a processor
  /// which issues four instructions a cycle has no room for the loop's own.
  template <int kLines, int kVectors>
  [[gnu::flatten, gnu::noinline]] static void unrolled(const Multiplication& job, const Element* resident,
                                                       T* accumulators, Prefetches& prefetches) {
    constexpr int kSteps = 4;
    constexpr std::int64_t kStepsAhead = 8;
    const Element* lines[kLines];
    Vector block[kLines][kVectors];
    for_block<kLines, 1>([&](int i, int) {
      lines[i] = opaque(static_cast<const Element*>(job.streamed.data) + i * job.streamed.pitch);
    });
    for_block<kLines, kVectors>([&](int i, int j) { block[i][j] = Vector{}; });
    std::int64_t k = 0;
    const auto add_step = [&] {
      fetch<kVectors>(resident + kStepsAhead * kWidth * kGroup);
      for_block<kLines, kVectors>(
          [&](int i, int j) { block[i][j] = add_products(lines[i] + k, resident, j, block[i][j]); });
      k += kGroup;
      resident += kWidth * kGroup;
    };
    for_steps<kSteps * kGroup>(job.k, prefetches,
                               [&] { for_block<kSteps, 1>([&](int, int) { add_step(); }); });
    while (k < job.k) add_step();
    write(block, job, accumulators);
  }

  static Vector add_products(const Element* group, const Element* resident, int vector, Vector sum) {
    T word;
    std::memcpy(&word, group, sizeof word);
    return Arithmetic::multiply_add(V::splat(word), V::load(resident + vector * V::kLanes * kGroup), sum);
  }

  /// From L2 into L1. GCC deletes a call that does nothing but prefetch, unless it is inlined first.
  template <int kVectors>
  [[gnu::always_inline]] static void fetch(const Element* vectors) {
#pragma GCC unroll 8
    for (std::int64_t at = 0; at < kVectors * V::kLanes * kGroup; at += kCacheLine / sizeof(Element)) {
      __builtin_prefetch(vectors + at);
    }
  }

  template <int kLines, int kVectors>
  static void write(const Vector (&block)[kLines][kVectors], const Multiplication& job, T* row) {
    const std::int64_t pitch = job.accumulator_pitch;
    const auto for_vectors = [&](auto visit) {
      for_block<kLines, 1>([&](int i, int) {
        row = opaque(row);
        for_block<1, kVectors>([&](int, int j) { visit(row + j * V::kLanes, block[i][j]); });
        row += pitch;
      });
    };
    if (job.accumulate) {
      for_vectors([](T* to, Vector sum) { V::store(to, sum + V::load(to)); });
    } else {
      for_vectors([](T* to, Vector sum) { V::store(to, sum); });
    }
  }

  /// Hides where a pointer came from. GCC would otherwise work out every address early, and spill them.
  template <class Pointer>
  static Pointer opaque(Pointer pointer) {
    asm volatile("" : "+r"(pointer));
    return pointer;
  }
};

}  // namespace fusemm::cpu::simd
