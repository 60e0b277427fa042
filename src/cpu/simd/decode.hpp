// Writes the values of rows of quantized codes.
#pragma once

#include "cpu/simd/code_values.hpp"
#include "cpu/simd/convert.hpp"

namespace fusemm::cpu::simd {

/// To is float, or Bf16 where the level rounds to that.
template <class Isa, CodeType kType, class To>
class Decoder {
  using V = Vectors<Isa, float>;
  using Vector = typename V::Vector;
  using Values = CodeValues<Isa, kType>;

  static constexpr int kLanes = V::kLanes;
  static constexpr int kVectors = kQuarter / kLanes;

 public:
  static Decode find(std::int64_t granule, bool has_zero_points) {
    if constexpr (Values::kBits == 4 && !std::is_same_v<To, float>) {
      if (granule >= kRun) return look_up_rows<kRun>;
      if (granule >= kQuarter) return look_up_rows<kQuarter>;
    }
    if (granule == 1) return decode<1, true>;
    if (has_zero_points) return decode<kLeastGranule, true>;
    return granule >= kQuarter ? decode<kQuarter, false> : decode<kLeastGranule, false>;
  }

 private:
  /// Calls visit(the run, where its entries start in the tables, where its values go).
  template <class Visit>
  static void for_runs(const CodeRows& rows, void* to, std::int64_t pitch, Visit visit) {
    for (std::int64_t row = 0; row < rows.count; ++row) {
      for (std::int64_t k = 0; k < rows.k; k += kRun) {
        visit(run_at<Values>(rows, row, k), row * rows.table_pitch + ((rows.lead + k) >> rows.shift),
              static_cast<To*>(to) + row * pitch + k);
      }
    }
  }

  /// At least kShared codes share an entry.
  template <int kShared, bool kMayHaveZeroPoints>
  [[gnu::flatten]] static void decode(const CodeRows& given, void* to, std::int64_t pitch) {
    const CodeRows rows = given;
    for_runs(rows, to, pitch, [&](const std::int32_t* run, std::int64_t entry, To* values) {
      const Values codes(run);
      for_block<4, 1>([&](int quarter, int) {
        Vector scaled[kVectors];
        for_block<kVectors, 1>([&](int i, int) {
          const int first = quarter * kQuarter + i * kLanes;
          const auto entries = [&](const float* table) {
            if constexpr (kShared == 1) return V::load(table + entry + first);
            return V::splat(table[entry + (first / kShared * kShared >> rows.shift)]);
          };
          scaled[i] = codes.from(first);
          if (kMayHaveZeroPoints && (kShared > 1 || rows.zero_points != nullptr))
            scaled[i] -= entries(rows.zero_points);
          scaled[i] *= entries(rows.scales);
        });
        store(scaled, values + quarter * kQuarter);
      });
    });
  }

  /// A group has only 16 values, so those are scaled and rounded, and not each code's.
  template <int kShared>
  [[gnu::flatten]] static void look_up_rows(const CodeRows& given, void* to, std::int64_t pitch) {
    const CodeRows rows = given;
    const Vector numbers = Values::of_nibble(V::lane_numbers(), 0);
    for_runs(rows, to, pitch, [&](const std::int32_t* run, std::int64_t entry, To* values) {
      const Vector words = V::load(run);
      for_block<kRun / kShared, 1>([&](int group, int) {
        const std::int64_t own = entry + (group * kShared >> rows.shift);
        const Vector scaled =
            (rows.zero_points == nullptr ? numbers : numbers - rows.zero_points[own]) * rows.scales[own];
        const auto table = rounded(scaled, scaled);
        for_block<kShared / kQuarter, 1>([&](int i, int) {
          const int quarter = group * kShared / kQuarter + i;
          V::store(values + quarter * kQuarter, Isa::look_up_quarter(table, words, quarter));
        });
      });
    });
  }

  static void store(const Vector (&values)[kVectors], To* to) {
    if constexpr (std::is_same_v<To, float>) {
      for_block<kVectors, 1>([&](int i, int) { V::store(to + i * kLanes, values[i]); });
    } else {
      V::store(to, rounded(values[0], values[1]));
    }
  }

  static Vector rounded(Vector first, Vector second) {
    if (__builtin_expect(Isa::has_subnormals(first, second), 0)) return rounded_one_by_one(first, second);
    return Isa::round_to_bf16(first, second);
  }

  [[gnu::flatten, gnu::noinline, gnu::cold]] static Vector rounded_one_by_one(Vector first, Vector second) {
    To values[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i) values[i] = To::encode((i < kLanes ? first : second)[i % kLanes]);
    return V::load(values);
  }
};

template <class Isa, class To>
Decode find_decoder(CodeType type, std::int64_t granule, bool has_zero_points) {
  return with_code_type(
      type, [&]<CodeType kType>() { return Decoder<Isa, kType, To>::find(granule, has_zero_points); });
}

}  // namespace fusemm::cpu::simd
