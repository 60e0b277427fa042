// An operand that is held as codes.
#pragma once

#include <cstdint>

#include "cpu/call.hpp"
#include "cpu/mover.hpp"

namespace fusemm::cpu {

/// Keeps a reference to the operand.
class CodedOperand {
 public:
  CodedOperand(const simd::Routines& routines, const lower::Operand& operand, int panel);

  [[nodiscard]] const lower::Decoding& decoding() const { return *decoding_; }
  [[nodiscard]] const simd::CodeRoutines& routines() const { return routines_; }

  /// Room for narrow tables as f32.
  struct WideTables {
    static constexpr std::int64_t kEntries = 2048;
    alignas(kCacheLine) float scales[kEntries];
    alignas(kCacheLine) float zero_points[kEntries];
  };

  /// The first of the block's rows of codes, as far as they are evenly spaced and `wide` holds their tables.
  [[nodiscard]] simd::CodeRows rows(const Call& call, const Block& block, WideTables& wide) const;

  /// Writes the block's values as f32, in any layout.
  void decode(const Call& call, const Block& block, Target to) const;

  /// The bytes that hold the block.
  [[nodiscard]] Block bytes_of(Block block) const;

 private:
  /// The most codes of a row whose tables WideTables can hold.
  [[nodiscard]] std::int64_t longest_k() const;
  void decode_rows(const Call& call, const Block& block, Target to) const;
  void widen(const std::byte* from, std::int64_t line_step, Extent extent, float* to) const;

  int panel_;
  const lower::Access* codes_;
  const lower::Decoding* decoding_;
  simd::CodeRoutines routines_;
  Mover copy_;
  DType table_dtype_;
  Mover widen_;
};

}  // namespace fusemm::cpu
