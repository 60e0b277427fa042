// The inner loops over quantized codes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fusemm/quantization.hpp"

namespace fusemm::cpu::simd {

/// A run of 4-bit codes is this many 32-bit words.
inline constexpr int kCodedWords = 16;
/// Codes that share their scale with fewer than this have an entry each in the tables.
inline constexpr int kLeastGranule = 16;
/// The most lines that multiply codes as they lie.
inline constexpr int kCodedLines = 4;
/// A table may be read this many entries past its end.
inline constexpr int kTableSlack = 16;

/// Whole runs of evenly spaced rows of codes. Code k of a row has entry (lead + k) >> shift of its tables.
struct CodeRows {
  const std::byte* codes = nullptr;
  std::int64_t count = 0;
  std::int64_t pitch = 0;
  std::int64_t k = 0;
  const float* scales = nullptr;
  const float* zero_points = nullptr;  ///< May be null.
  std::int64_t table_pitch = 0;
  std::int64_t lead = 0;
  int shift = 0;
};

/// Adds each row times each line to its sum.
struct CodedMultiplication {
  CodeRows rows;
  /// [run][line][code]. A run of 4-bit codes is [place of a code in its word][word].
  const float* lines = nullptr;
  float* accumulators = nullptr;
  std::int64_t line_step = 0;
  std::int64_t row_step = 0;
};

/// Writes the rows' values.
using Decode = void (*)(const CodeRows& rows, void* to, std::int64_t pitch);

struct CodedKernels {
  /// For 1, 2 and 4 lines. Null for the rarer forms, which must be decoded.
  void (*multiply[3])(const CodedMultiplication&) = {};
};

/// `granule` codes share an entry of the tables.
template <class Routine>
using FindForCodes = Routine (*)(CodeType type, std::int64_t granule, bool has_zero_points);

}  // namespace fusemm::cpu::simd
