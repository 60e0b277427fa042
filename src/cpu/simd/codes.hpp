// Rows of quantized codes, in the form of core/quantized_form.hpp: decoded, or multiplied as they lie.
#pragma once

#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

template <class Isa>
class CodeLoops {
  using V = Vectors<Isa, float>;
  using Vector = typename V::Vector;
  using Integers = typename V::Integers;
  using Words = Vectors<Isa, std::int32_t>;
  template <class T>
  struct Narrow {
    // NOLINTNEXTLINE(modernize-use-using): as in vector.hpp.
    typedef T Vector __attribute__((vector_size(sizeof(T) * V::kLanes)));
  };

  static constexpr int kLanes = V::kLanes;
  static constexpr int kRun = 128;
  // How many rows ahead each is prefetched.
  static constexpr int kCodesAhead = 2;
  static constexpr int kScalesAhead = 32;
  template <CodeType kType>
  static constexpr int kBits = kType == CodeType::int2                              ? 2
                               : kType == CodeType::int4 || kType == CodeType::e2m1 ? 4
                                                                                    : 8;

 public:
  static CodeRoutines find(CodeType type, std::int64_t group, bool has_zero_points) {
    switch (type) {
      case CodeType::int8: return routines<CodeType::int8>(group, has_zero_points);
      case CodeType::int4: return routines<CodeType::int4>(group, has_zero_points);
      case CodeType::e2m1: return routines<CodeType::e2m1>(group, has_zero_points);
      case CodeType::int2: return {decode<CodeType::int2>};
      case CodeType::e4m3: return routines<CodeType::e4m3>(group, has_zero_points);
      case CodeType::e5m2: return routines<CodeType::e5m2>(group, has_zero_points);
      default: return {decode<CodeType::int2>};
    }
  }

 private:
  template <CodeType kType>
  static CodeRoutines routines(std::int64_t group, bool has_zero_points) {
    const bool has_whole_words = group % (kBits<kType> == 4 ? 2 * kShortestGroup : 4 * kCodedWords) == 0;
    if (has_whole_words && !has_zero_points) return with_dots<kType, 1, false>();
    if constexpr (kType == CodeType::int8 || kType == CodeType::int4) {
      if (has_whole_words) return with_dots<kType, 1, true>();
    }
    if constexpr (kBits<kType> == 4) {
      if (group % kShortestGroup == 0 && !has_zero_points) return with_dots<kType, 2, false>();
    }
    return {decode<kType>};
  }

  template <CodeType kType, int kParts, bool kHasZeroPoints>
  static CodeRoutines with_dots() {
    return {decode<kType>, dot<kType, 1, kParts, kHasZeroPoints>,
            dot<kType, kCodedLines, kParts, kHasZeroPoints>};
  }

  static Integers lane_numbers() {
    Integers lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    return lanes;
  }

  /// In each lane, the one of four values that `choices` names.
  template <class Result, class T>
  static Result pick(Integers choices, T a, T b, T c, T d) {
    const Result zeros{};
    return choices < 2 ? (choices == 0 ? a - zeros : b - zeros) : (choices == 2 ? c - zeros : d - zeros);
  }

  static Vector to_floats(Integers numbers) { return __builtin_convertvector(numbers, Vector); }

  /// Of a sign, then `kWidth` bits of exponent and fraction. Codes above `kLargest` are not finite.
  template <int kWidth, int kFraction, int kBias, int kLargest>
  static Vector small_float(Integers fields) {
    constexpr int kShift = 23 - kFraction;
    const Integers code = fields & ((1 << kWidth) - 1);
    const auto subnormal =
        reinterpret_cast<Integers>(to_floats(code) * (1.F / (1 << (kBias + kFraction - 1))));
    Integers size = code < 1 << kFraction ? subnormal : (code << kShift) + ((127 - kBias) << 23);
    if constexpr (kLargest + 1 < 1 << kWidth) size = code > kLargest ? code << kShift | 0x7f800000 : size;
    return reinterpret_cast<Vector>(size | fields >> kWidth << 31);
  }

  /// Of the code in the lowest bits of each lane.
  template <CodeType kType>
  static Vector value_of(Integers fields) {
    if constexpr (kBits<kType> == 4 && requires { Isa::look_up(Vector{}, fields); }) {
      return Isa::look_up(kType == CodeType::int4
                              ? to_floats(lane_numbers() - 8)
                              : Vector{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6},
                          fields);
    }
    switch (kType) {
      case CodeType::int8: return to_floats(fields << 24 >> 24);
      case CodeType::int4: return to_floats((fields & 15) - 8);
      case CodeType::int2: return to_floats((fields & 3) - 2);
      case CodeType::e4m3: return small_float<7, 3, 7, 0x7e>(fields);
      case CodeType::e5m2: return small_float<7, 2, 15, 0x7b>(fields);
      default: return small_float<3, 1, 1, 7>(fields);
    }
  }

  /// In the lowest bits of each lane, the codes of a run from `first` on.
  template <CodeType kType>
  static Integers fields_from(const std::int32_t* run, int first) {
    const Integers k = first + lane_numbers();
    if constexpr (kBits<kType> == 2) {
      return run[first / 16] >> 2 * (k & 15);
    } else if constexpr (kBits<kType> == 4) {
      const std::int32_t* const words = run + first / 32;
      return pick<Integers>(k >> 1 & 3, words[0], words[4], words[8], words[12]) >>
             (16 * (k & 1) + 4 * (k >> 3 & 3));
    } else {
      // Compilers widen well only by a factor of two.
      using Shorts = typename Narrow<std::int16_t>::Vector;
      typename Narrow<std::int8_t>::Vector bytes;
      std::memcpy(&bytes, reinterpret_cast<const std::byte*>(run) + first, sizeof bytes);
      return __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Integers);
    }
  }

  template <CodeType kType>
  static void unpack(const std::byte* row, std::int64_t first, std::int64_t count, float* to) {
    for (std::int64_t done = 0; done < count; done += kRun) {
      const auto* run = reinterpret_cast<const std::int32_t*>(row + (first + done) / 8 * kBits<kType>);
#pragma GCC unroll 8
      for (int k = 0; k < kRun; k += kLanes)
        V::store(to + done + k, value_of<kType>(fields_from<kType>(run, k)));
    }
  }

  static void scale(float* values, std::int64_t count, float zero_point, float factor) {
    std::int64_t k = 0;
    for (; k + kLanes <= count; k += kLanes)
      V::store(values + k, (V::load(values + k) - zero_point) * factor);
#pragma GCC unroll 1
    for (; k < count; ++k) values[k] = (values[k] - zero_point) * factor;
  }

  template <CodeType kType>
  [[gnu::flatten]] static void decode(const CodeRows& rows, std::int64_t first, std::int64_t count, float* to,
                                      std::int64_t pitch) {
    const std::int64_t first_group = first / rows.group;
    for (std::int64_t row = 0; row < rows.count; ++row, to += pitch) {
      unpack<kType>(rows.codes + row * rows.pitch, first, count, to);
      if (rows.scales == nullptr) continue;
      for (std::int64_t group = first_group, done = 0; done < count && group < rows.groups; ++group) {
        const std::int64_t end = (group + 1) * rows.group - first;
        const std::int64_t entry = row * rows.table_pitch +
                                   ((group >> rows.line_shift) - rows.first_line) * rows.table_step +
                                   (group & ((1 << rows.line_shift) - 1));
        scale(to + done, (end < count ? end : count) - done, rows.zero_points ? rows.zero_points[entry] : 0,
              rows.scales[entry]);
        done = end;
      }
    }
  }

  /// A table's entries for the lanes of one block. Of 4-bit codes, word i holds only some of quarter i % 4.
  static Vector entries(const float* table, const std::int64_t* offsets, bool is_mixed) {
    if (!is_mixed) return V::splat(table[offsets[0]]);
    return pick<Vector>(lane_numbers() & 3, table[offsets[0]], table[offsets[2]], table[offsets[4]],
                        table[offsets[6]]);
  }

  /// Each shift of a block's words gives one code in every lane, and the lines were reordered to match.
  template <CodeType kType, int kLines, int kParts>
  static void multiply_block(const std::int32_t* words, Vector zero_points, const float* lines,
                             Vector (&accumulators)[kParts][kLines]) {
    constexpr int kPerWord = 32 / kBits<kType>;
#pragma GCC unroll 2
    for (int word = 0; word < kCodedWords; word += kLanes) {
      const Integers fields = Words::load(words + word);
#pragma GCC unroll 8
      for (int place = 0; place < kPerWord; ++place) {
        const Vector codes = value_of<kType>(fields >> kBits<kType> * place) - zero_points;
#pragma GCC unroll 4
        for (int line = 0; line < kLines; ++line) {
          accumulators[place / 2 % kParts][line] +=
              codes * V::load(lines + (line * kPerWord + place) * kCodedWords + word);
        }
      }
    }
  }

  /// A word's codes belong to `kParts` groups: two nibbles of one, then two of the next, in turn.
  template <CodeType kType, int kLines, int kParts, bool kHasZeroPoints>
  [[gnu::flatten]] static void dot(const CodedMultiplication& job) {
    constexpr std::int64_t kPerBlock = kCodedWords * 32 / kBits<kType>;
    const CodeRows rows = job.rows;
    const bool is_mixed = rows.group % kPerBlock != 0;
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const std::byte* block = rows.codes + row * rows.pitch + job.first / 8 * kBits<kType>;
      const float* const scales = rows.scales + row * rows.table_pitch;
      const std::int64_t* offsets = job.table_offsets;
      Vector totals[kLines] = {};
      for (std::int64_t k = 0; k < job.k; k += kPerBlock) {
        __builtin_prefetch(block + kCodesAhead * rows.pitch);
        __builtin_prefetch(scales + offsets[row % (kPerBlock / kShortestGroup)] + kScalesAhead, 0, 2);
        Vector zero_points{};
        if constexpr (kHasZeroPoints)
          zero_points = entries(rows.zero_points + row * rows.table_pitch, offsets, is_mixed);
        Vector accumulators[kParts][kLines] = {};
        multiply_block<kType>(reinterpret_cast<const std::int32_t*>(block), zero_points,
                              job.lines + k * kLines, accumulators);
#pragma GCC unroll 2
        for (int part = 0; part < kParts; ++part) {
          const Vector factors = entries(scales, offsets + part, is_mixed);
#pragma GCC unroll 4
          for (int line = 0; line < kLines; ++line) totals[line] += accumulators[part][line] * factors;
        }
        block += kCodedWords * sizeof(std::int32_t);
        offsets += kPerBlock / kShortestGroup;
      }
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line)
        job.accumulators[line * job.line_step + row * job.row_step] += V::sum(totals[line]);
    }
  }
};

}  // namespace fusemm::cpu::simd
