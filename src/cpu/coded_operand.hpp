// An operand that is held as codes.
#pragma once

#include <cstdint>

#include "cpu/call.hpp"
#include "cpu/mover.hpp"

namespace fusemm::cpu {

simd::CodedKernels coded_kernels(const simd::Routines& routines, const lower::Decoding& decoding);

/// Keeps a reference to the operand.
class CodedOperand {
 public:
  /// `type` is f32, or bf16 on a level that multiplies it.
  CodedOperand(const simd::Routines& routines, const lower::Operand& operand, int panel, DType type);

  [[nodiscard]] const lower::Decoding& decoding() const { return *decoding_; }

  /// Room for some rows' scales and zero points as the routines take them: in f32, a row at a time.
  struct RowTables {
    static constexpr std::int64_t kEntries = 2048;
    alignas(kCacheLine) float scales[kEntries + simd::kTableSlack];
    alignas(kCacheLine) float zero_points[kEntries + simd::kTableSlack];
  };

  /// The first rows of a block of whole runs, as far as they are evenly spaced and `tables` has room.
  [[nodiscard]] simd::CodeRows rows(const Call& call, const Block& block, RowTables& tables) const;

  /// Writes the block's values, in any layout.
  void decode(const Call& call, const Block& block, Target to) const;

  /// The bytes that hold the block.
  [[nodiscard]] Block bytes_of(Block block) const;

 private:
  void decode_rows(const Call& call, const Block& block, Target to) const;
  void read_table(const Call& call, const lower::Access& table, const Block& words, float* to) const;
  void repeat_entries(const simd::CodeRows& rows, std::int64_t first, std::int64_t pitch, const float* groups,
                      float* to) const;

  int panel_;
  const lower::Access* codes_;
  const lower::Decoding* decoding_;
  std::int64_t granule_;
  simd::Decode decode_;
  Mover copy_values_;
  Mover copy_words_;
  Mover widen_;
  // Of the stored tables.
  DType table_dtype_;
  std::int64_t groups_per_word_;
  std::int64_t table_lines_ = 0;
  std::int64_t line_step_ = 0;  ///< In words.
};

}  // namespace fusemm::cpu
