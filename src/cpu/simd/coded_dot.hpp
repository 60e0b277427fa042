// A few lines times rows of quantized codes, which go from memory to registers.
#pragma once

#include "cpu/simd/code_values.hpp"

namespace fusemm::cpu::simd {

template <class Isa, CodeType kType>
class CodedDot {
  using V = Vectors<Isa, float>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;
  using Values = CodeValues<Isa, kType>;

  static constexpr int kLanes = V::kLanes;
  static constexpr int kRowsAhead = 2;  ///< Of the codes that are prefetched.

 public:
  static CodedKernels find(std::int64_t granule, bool has_zero_points) {
    if constexpr (kType != CodeType::int2) {
      if (granule >= kQuarter && !has_zero_points) return kernels<1, false>();
    }
    if constexpr (kType == CodeType::int8 || kType == CodeType::int4) {
      if (granule >= kQuarter) return kernels<1, true>();
    }
    if constexpr (Values::kBits == 4) {
      if (granule >= kLeastGranule && !has_zero_points) return kernels<2, false>();
    }
    return {};
  }

 private:
  template <int kParts, bool kHasZeroPoints>
  static CodedKernels kernels() {
    return {dot<1, kParts, kHasZeroPoints>, dot<2, kParts, kHasZeroPoints>,
            dot<kCodedLines, kParts, kHasZeroPoints>};
  }

  static Vector entries(const float* table, Integers places) {
    if constexpr (requires { Isa::look_up(Vector{}, places); }) {
      return Isa::look_up(V::load(table), places);
    } else {
      return Vector{table[places[0]], table[places[1]], table[places[2]], table[places[3]]};
    }
  }

  /// Word i of a run holds codes of quarter i % 4 alone: two nibbles of its first half, then two of its
  /// second, in turn. With two parts, the halves have scales of their own.
  template <int kLines, int kParts, bool kHasZeroPoints>
  static void add_nibbles(const CodeRows& rows, std::int64_t row, std::int64_t k, const float* lines,
                          Vector (&totals)[kLines]) {
    // Enough that a multiply-add need not wait for the one before it.
    constexpr int kChains = kLines == 1 ? 4 : (kLines == 2 ? 2 : kParts);
    const std::int64_t entry = row * rows.table_pitch + ((rows.lead + k) >> rows.shift);
    const auto places = [&](int part) {
      return ((V::lane_numbers() & 3) * kQuarter + part * kLeastGranule) >> rows.shift;
    };
    Vector zero_points{};
    if constexpr (kHasZeroPoints) zero_points = entries(rows.zero_points + entry, places(0));
    Vector sums[kChains][kLines] = {};
    for_block<kCodedWords / kLanes, 8>([&](int vector, int nibble) {
      const Integers words = Vectors<Isa, std::int32_t>::load(run_at<Values>(rows, row, k) + vector * kLanes);
      Vector codes = Values::of_nibble(Values::half_of(words, nibble / 4), nibble % 4);
      if constexpr (kHasZeroPoints) codes -= zero_points;
      for_block<kLines, 1>([&](int line, int) {
        sums[nibble % 4 * kChains / 4][line] +=
            codes * V::load(lines + line * kRun + nibble * kCodedWords + vector * kLanes);
      });
    });
    for_block<kParts, kLines>([&](int part, int line) {
      constexpr int kEach = kChains / kParts;
      Vector sum = sums[part * kEach][line];
      for_block<kEach - 1, 1>([&](int chain, int) { sum += sums[part * kEach + chain + 1][line]; });
      totals[line] += sum * entries(rows.scales + entry, places(part));
    });
  }

  template <int kLines, bool kHasZeroPoints>
  static void add_bytes(const CodeRows& rows, std::int64_t row, std::int64_t k, const float* lines,
                        Vector (&totals)[kLines]) {
    for_block<4, 1>([&](int quarter, int) {
      const std::int64_t entry =
          row * rows.table_pitch + ((rows.lead + k + quarter * kQuarter) >> rows.shift);
      Vector sums[kLines] = {};
      for_block<kQuarter / kLanes, 1>([&](int i, int) {
        const int first = quarter * kQuarter + i * kLanes;
        Vector codes = Values(run_at<Values>(rows, row, k)).from(first);
        if constexpr (kHasZeroPoints) codes -= rows.zero_points[entry];
        for_block<kLines, 1>(
            [&](int line, int) { sums[line] += codes * V::load(lines + line * kRun + first); });
      });
      for_block<kLines, 1>([&](int line, int) { totals[line] += sums[line] * rows.scales[entry]; });
    });
  }

  template <int kLines, int kParts, bool kHasZeroPoints>
  [[gnu::flatten]] static void dot(const CodedMultiplication& job) {
    const CodeRows rows = job.rows;
    for (std::int64_t row = 0; row < rows.count; ++row) {
      Vector totals[kLines] = {};
      for (std::int64_t k = 0; k < rows.k; k += kRun) {
        const std::int32_t* const ahead = run_at<Values>(rows, row + kRowsAhead, k);
        __builtin_prefetch(ahead);
        if constexpr (Values::kBits == 4) {
          add_nibbles<kLines, kParts, kHasZeroPoints>(rows, row, k, job.lines + k * kLines, totals);
        } else {
          __builtin_prefetch(ahead + kCacheLine / kWordBytes);
          add_bytes<kLines, kHasZeroPoints>(rows, row, k, job.lines + k * kLines, totals);
        }
      }
      for_block<kLines, 1>([&](int line, int) {
        job.accumulators[line * job.line_step + row * job.row_step] += V::sum(totals[line]);
      });
    }
  }
};

template <class Isa>
CodedKernels find_coded_kernels(CodeType type, std::int64_t granule, bool has_zero_points) {
  return with_code_type(
      type, [&]<CodeType kType>() { return CodedDot<Isa, kType>::find(granule, has_zero_points); });
}

}  // namespace fusemm::cpu::simd
