// The micro-kernels for a few resident lines. Their vectors run along K, so no lane is wasted.
#pragma once

#include <bit>

#include "cpu/simd/arithmetic.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/loops.hpp"
#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

/// A whole panel of streamed lines, in which the first stands in for any that are missing.
template <class Isa, class Stored>
struct Panel {
  explicit Panel(const Lines& given) {
    for_block<kPanelLines, 1>([&](int i, int) {
      lines[i] = static_cast<const Stored*>(given.data) + (i < given.count ? i : 0) * given.pitch;
    });
  }

  const Stored* lines[kPanelLines];
};

/// Streamed elements are of type Stored, and are widened in registers.
template <class Isa, class Arithmetic, class Stored = typename Arithmetic::Element>
class DotKernel {
  using Element = typename Arithmetic::Element;
  using T = typename Arithmetic::Sum;
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;

  static constexpr int kWidth = 2;
  static constexpr std::int64_t kStep = Vectors<Isa, Element>::kLanes;

 public:
  static constexpr MicroKernel describe(DType stored = Arithmetic::kElementType) {
    return {.name = "dot",
            .vectorization = Vectorization::dot,
            .multiply = multiply,
            .streamed_type = stored,
            .resident_type = Arithmetic::kElementType,
            .accumulator_type = Arithmetic::kSumType,
            .width = kWidth,
            .k_step = kStep,
            .step_cycles = Arithmetic::kCycles};
  }

 private:
  static void multiply(const Multiplication& job, Prefetches& prefetches) {
    for (std::int64_t line = 0; line < job.resident.count; line += kWidth) {
      const auto block = job.resident.count - line == 1 ? dot<1> : dot<kWidth>;
      block(job, static_cast<const Element*>(job.resident.data) + line * job.resident.pitch,
            static_cast<T*>(job.accumulators) + line, prefetches);
    }
  }

  static Vector load(const Stored* from) {
    if constexpr (std::is_same_v<Stored, Element>) {
      return V::load(from);
    } else {
      Element wide[kStep];
      Conversions<Isa>::widen(from, wide);
      return V::load(wide);
    }
  }

  static T value_of(const Stored& element) {
    if constexpr (std::is_class_v<Stored>) {
      return element.decode();
    } else {
      return element;
    }
  }

  template <int kResident>
  [[gnu::flatten, gnu::noinline]] static void dot(const Multiplication& job, const Element* resident,
                                                  T* accumulators, Prefetches& prefetches) {
    const Panel<Isa, Stored> panel(job.streamed);
    const std::int64_t pitch = job.resident.pitch;
    Vector block[kPanelLines][kResident];
    for_block<kPanelLines, kResident>([&](int i, int j) { block[i][j] = Vector{}; });
    const auto add_step = [&](std::int64_t at) {
      for_block<kPanelLines, kResident>([&](int i, int j) {
        block[i][j] = Arithmetic::multiply_add(load(panel.lines[i] + at), V::load(resident + j * pitch + at),
                                               block[i][j]);
      });
    };
    std::int64_t k = 0;
    for_steps<kStep>(job.k, prefetches, [&] {
      add_step(k);
      k += kStep;
    });
    T totals[kPanelLines][kResident];
    for_block<kPanelLines, kResident>([&](int i, int j) { totals[i][j] = V::sum(block[i][j]); });
#pragma GCC unroll 1
    for (std::int64_t i = 0; i < job.streamed.count; ++i, accumulators += job.accumulator_pitch) {
      const Stored* const line = static_cast<const Stored*>(job.streamed.data) + i * job.streamed.pitch;
      for (std::int64_t left = k; left < job.k; ++left) {
        for (int j = 0; j < kResident; ++j) totals[i][j] += value_of(line[left]) * resident[j * pitch + left];
      }
      for (int j = 0; j < kResident; ++j)
        accumulators[j] = job.accumulate ? accumulators[j] + totals[i][j] : totals[i][j];
    }
  }
};

/// Each step repeats a group of every streamed line against vectors of the resident lines' groups. So up to a
/// vector's worth of resident lines fill the registers, and the streamed ones are read only once.
template <class Isa, class T>
class GroupedKernel {
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;

  static constexpr std::int64_t kGroup = kGroupBytes / sizeof(T);
  static constexpr std::int64_t kGroups = V::kLanes / kGroup;  // In a vector.
  static constexpr std::int64_t kWidth = kPanelVectors<Isa> * kGroups;
  using Parts = T[kPanelLines][kWidth * kGroup];

 public:
  static constexpr MicroKernel describe() {
    constexpr DType kType = Floats<Isa, T>::kSumType;
    return {.name = "grouped",
            .vectorization = Vectorization::grouped,
            .multiply = multiply,
            .streamed_type = kType,
            .resident_type = kType,
            .accumulator_type = kType,
            .width = kWidth,
            .k_group = kGroup,
            .lanes = kGroups,
            .k_step = kGroup};
  }

 private:
  static void multiply(const Multiplication& job, Prefetches& prefetches) {
    const auto* resident = static_cast<const T*>(job.resident.data);
    for (std::int64_t line = 0; line < job.resident.count; line += kWidth, resident += job.resident.pitch) {
      const std::int64_t width = job.resident.count - line < kWidth ? job.resident.count - line : kWidth;
      Parts parts;
      block_for(width)(job, resident, parts, prefetches);
      finish(job, parts, resident + job.k / kGroup * job.resident.step, width,
             static_cast<T*>(job.accumulators) + line);
    }
  }

  template <int kVectors = kPanelVectors<Isa>>
  static auto block_for(std::int64_t width) {
    if constexpr (kVectors > 1) {
      if (width <= (kVectors - 1) * kGroups) return block_for<kVectors - 1>(width);
    }
    return &whole_groups<kVectors>;
  }

  static Vector repeat(const T* group) {
    if constexpr (kGroups == 1) {
      return V::load(group);
    } else {
      return std::bit_cast<Vector>(Isa::repeat_group(group));
    }
  }

  template <int kVectors>
  [[gnu::flatten, gnu::noinline]] static void whole_groups(const Multiplication& job, const T* resident,
                                                           Parts& parts, Prefetches& prefetches) {
    const Panel<Isa, T> panel(job.streamed);
    const std::int64_t step = job.resident.step;
    Vector block[kPanelLines][kVectors];
    for_block<kPanelLines, kVectors>([&](int i, int j) { block[i][j] = Vector{}; });
    std::int64_t k = 0;
    for_steps<kGroup>(job.k, prefetches, [&] {
      for_block<kPanelLines, kVectors>([&](int i, int j) {
        block[i][j] += repeat(panel.lines[i] + k) * V::load(resident + j * V::kLanes);
      });
      k += kGroup;
      resident += step;
    });
    for_block<kPanelLines, kVectors>([&](int i, int j) { V::store(parts[i] + j * V::kLanes, block[i][j]); });
  }

  /// Adds up each group of partial sums, and what is left of K after the last whole group.
  [[gnu::flatten]] static void finish(const Multiplication& job, const Parts& parts, const T* resident,
                                      std::int64_t width, T* accumulators) {
    using Group = Vectors<Isa, T, kGroupBytes>;
    const std::int64_t left = job.k % kGroup;
    const T* line = static_cast<const T*>(job.streamed.data) + job.k - left;
    for (std::int64_t i = 0; i < job.streamed.count;
         ++i, line += job.streamed.pitch, accumulators += job.accumulator_pitch) {
      for (std::int64_t j = 0; j < width; ++j) {
        T total = Group::sum(Group::load(parts[i] + j * kGroup));
        for (std::int64_t k = 0; k < left; ++k) total += line[k] * resident[j * kGroup + k];
        accumulators[j] = job.accumulate ? accumulators[j] + total : total;
      }
    }
  }
};

}  // namespace fusemm::cpu::simd
