// Rows of quantized codes: decoded, or multiplied as they lie.
#pragma once

#include "cpu/simd/code_values.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/loops.hpp"

namespace fusemm::cpu::simd {

template <class Isa>
class CodeLoops {
  using V = Vectors<Isa, float>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;
  using Bf16 = typename Conversions<Isa>::Bf16;

  static constexpr int kLanes = V::kLanes;
  static constexpr int kRun = 128;
  static constexpr int kQuarter = kRun / 4;
  static constexpr int kRowsAhead = 2;  ///< Of the codes that are prefetched.

 public:
  /// `granule` codes share an entry of the tables.
  static CodeRoutines find(CodeType type, std::int64_t granule, bool has_zero_points) {
    return with_type(type, [&]<CodeType kType>() { return routines<kType>(granule, has_zero_points); });
  }

  static Decode find_bf16_decoder(CodeType type) {
    return with_type(type, []<CodeType kType>() -> Decode { return decode<kType, Bf16>; });
  }

 private:
  template <class Visit>
  static auto with_type(CodeType type, Visit visit) {
    switch (type) {
      case CodeType::int8: return visit.template operator()<CodeType::int8>();
      case CodeType::int4: return visit.template operator()<CodeType::int4>();
      case CodeType::e2m1: return visit.template operator()<CodeType::e2m1>();
      case CodeType::e4m3: return visit.template operator()<CodeType::e4m3>();
      case CodeType::e5m2: return visit.template operator()<CodeType::e5m2>();
      default: return visit.template operator()<CodeType::int2>();
    }
  }

  template <CodeType kType>
  static CodeRoutines routines(std::int64_t granule, bool has_zero_points) {
    if constexpr (kType != CodeType::int2) {
      if (granule >= kQuarter && !has_zero_points) return with_dots<kType, 1, false>();
    }
    if constexpr (kType == CodeType::int8 || kType == CodeType::int4) {
      if (granule >= kQuarter) return with_dots<kType, 1, true>();
    }
    if constexpr (CodeValues<Isa, kType>::kBits == 4) {
      if (granule >= kLeastGranule && !has_zero_points) return with_dots<kType, 2, false>();
    }
    return {decode<kType, float>};
  }

  template <CodeType kType, int kParts, bool kHasZeroPoints>
  static CodeRoutines with_dots() {
    return {decode<kType, float>,
            {dot<kType, 1, kParts, kHasZeroPoints>, dot<kType, 2, kParts, kHasZeroPoints>,
             dot<kType, kCodedLines, kParts, kHasZeroPoints>}};
  }

  template <CodeType kType>
  static const std::int32_t* run_at(const CodeRows& rows, std::int64_t row, std::int64_t k) {
    return reinterpret_cast<const std::int32_t*>(rows.codes + row * rows.pitch +
                                                 (k >> 3) * CodeValues<Isa, kType>::kBits);
  }

  template <CodeType kType, class To>
  [[gnu::flatten]] static void decode(const CodeRows& given, void* to, std::int64_t pitch) {
    const CodeRows rows = given;
    if (rows.zero_points == nullptr && rows.shift >= 5) {
      return decode_rows<kType>(rows, static_cast<To*>(to), pitch,
                                [&](Vector codes, std::int64_t table, std::int64_t quarter, int) {
                                  return codes * rows.scales[table + ((rows.lead + quarter) >> rows.shift)];
                                });
    }
    decode_rows<kType>(rows, static_cast<To*>(to), pitch,
                       [&](Vector codes, std::int64_t table, std::int64_t quarter, int k) {
                         const std::int64_t entry = table + ((rows.lead + quarter + k) >> rows.shift);
                         const auto entries = [&](const float* all) {
                           return rows.shift == 0 ? V::load(all + entry) : V::splat(all[entry]);
                         };
                         return (rows.zero_points == nullptr ? codes : codes - entries(rows.zero_points)) *
                                entries(rows.scales);
                       });
  }

  /// `scaled` takes codes, where their row's tables start, their quarter's k, and their own within it.
  template <CodeType kType, class To, class Scaled>
  static void decode_rows(const CodeRows& rows, To* to, std::int64_t pitch, Scaled scaled) {
    for (std::int64_t row = 0; row < rows.count; ++row, to += pitch) {
      for (std::int64_t k = 0; k < rows.k; k += kRun) {
        // A copy, which the stores cannot change.
        std::int32_t run[4 * CodeValues<Isa, kType>::kBits];
        std::memcpy(run, run_at<kType>(rows, row, k), sizeof run);
        for_block<4, 1>([&](int quarter, int) {
          const int first = quarter * kQuarter;
          Vector values[kQuarter / kLanes];
          for_block<kQuarter / kLanes, 1>([&](int i, int) {
            values[i] = scaled(CodeValues<Isa, kType>::from(run, first + i * kLanes), row * rows.table_pitch,
                               k + first, i * kLanes);
          });
          store(values, to + k + first);
        });
      }
    }
  }

  static void store(const Vector (&values)[kQuarter / kLanes], float* to) {
    for_block<kQuarter / kLanes, 1>([&](int i, int) { V::store(to + i * kLanes, values[i]); });
  }

  static void store(const Vector (&values)[kQuarter / kLanes], Bf16* to) {
    if (__builtin_expect(Isa::round_to_bf16(values[0], values[1], to), 1)) return;
    float numbers[kQuarter];
    store(values, numbers);
#pragma GCC unroll 1
    for (int i = 0; i < kQuarter; ++i) to[i] = Bf16::encode(numbers[i]);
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
  template <CodeType kType, int kLines, int kParts, bool kHasZeroPoints>
  static void add_nibbles(const CodeRows& rows, std::int64_t row, std::int64_t k, const float* lines,
                          Vector (&totals)[kLines]) {
    using Values = CodeValues<Isa, kType>;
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
      const Integers words = Vectors<Isa, std::int32_t>::load(run_at<kType>(rows, row, k) + vector * kLanes);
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

  template <CodeType kType, int kLines, bool kHasZeroPoints>
  static void add_bytes(const CodeRows& rows, std::int64_t row, std::int64_t k, const float* lines,
                        Vector (&totals)[kLines]) {
    for_block<4, 1>([&](int quarter, int) {
      const std::int64_t entry =
          row * rows.table_pitch + ((rows.lead + k + quarter * kQuarter) >> rows.shift);
      Vector sums[kLines] = {};
      for_block<kQuarter / kLanes, 1>([&](int i, int) {
        const int first = quarter * kQuarter + i * kLanes;
        Vector codes = CodeValues<Isa, kType>::from(run_at<kType>(rows, row, k), first);
        if constexpr (kHasZeroPoints) codes -= rows.zero_points[entry];
        for_block<kLines, 1>(
            [&](int line, int) { sums[line] += codes * V::load(lines + line * kRun + first); });
      });
      for_block<kLines, 1>([&](int line, int) { totals[line] += sums[line] * rows.scales[entry]; });
    });
  }

  template <CodeType kType, int kLines, int kParts, bool kHasZeroPoints>
  [[gnu::flatten]] static void dot(const CodedMultiplication& job) {
    constexpr int kBits = CodeValues<Isa, kType>::kBits;
    const CodeRows rows = job.rows;
    for (std::int64_t row = 0; row < rows.count; ++row) {
      Vector totals[kLines] = {};
      for (std::int64_t k = 0; k < rows.k; k += kRun) {
        const std::int32_t* const ahead = run_at<kType>(rows, row + kRowsAhead, k);
        __builtin_prefetch(ahead);
        if constexpr (kBits == 4) {
          add_nibbles<kType, kLines, kParts, kHasZeroPoints>(rows, row, k, job.lines + k * kLines, totals);
        } else {
          __builtin_prefetch(ahead + kCacheLine / kWordBytes);
          add_bytes<kType, kLines, kHasZeroPoints>(rows, row, k, job.lines + k * kLines, totals);
        }
      }
      for_block<kLines, 1>([&](int line, int) {
        job.accumulators[line * job.line_step + row * job.row_step] += V::sum(totals[line]);
      });
    }
  }
};

}  // namespace fusemm::cpu::simd
