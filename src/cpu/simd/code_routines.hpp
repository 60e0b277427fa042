// The inner loops over quantized codes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fusemm/quantization.hpp"

namespace fusemm::cpu::simd {

/// Codes are multiplied in blocks of this many 32-bit words.
inline constexpr int kCodedWords = 16;
/// Of the groups that can be multiplied as they lie.
inline constexpr int kShortestGroup = 16;
/// The most lines that one pass over the codes multiplies.
inline constexpr int kCodedLines = 4;

/// Evenly spaced rows of codes, with their tables.
struct CodeRows {
  const std::byte* codes = nullptr;
  std::int64_t count = 0;
  std::int64_t pitch = 0;
  std::int64_t group = 1;
  std::int64_t groups = 1;
  const float* scales = nullptr;       ///< Null: the codes are the values.
  const float* zero_points = nullptr;  ///< May be null.
  std::int64_t table_pitch = 0;        ///< From row to row.
  std::int64_t table_step = 0;         ///< From line to line.
  int line_shift = 0;                  ///< A line has 2 to this power of each row's groups, side by side.
  std::int64_t first_line = 0;         ///< The one at which the tables start.
};

/// Adds each row times each line to its sum.
struct CodedMultiplication {
  CodeRows rows;           ///< With scales.
  std::int64_t first = 0;  ///< Along K. This and `k` are whole runs.
  std::int64_t k = 0;
  const std::int64_t* table_offsets =
      nullptr;  ///< Of the group of every kShortestGroup codes from `first` on.
  /// [block][line][place of a code in its word][word].
  const float* lines = nullptr;
  float* accumulators = nullptr;
  std::int64_t line_step = 0;
  std::int64_t row_step = 0;
};

struct CodeRoutines {
  /// Writes the values of whole runs of each row.
  void (*decode)(const CodeRows& rows, std::int64_t first, std::int64_t count, float* to,
                 std::int64_t pitch) = nullptr;
  /// For one line, and for kCodedLines. Null for the rarer forms, which must be decoded.
  void (*multiply_one)(const CodedMultiplication&) = nullptr;
  void (*multiply_most)(const CodedMultiplication&) = nullptr;
};

}  // namespace fusemm::cpu::simd
