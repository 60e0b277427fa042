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

  /// The first of the rows, as far as they are evenly spaced.
  [[nodiscard]] simd::CodeRows rows(const Call& call, std::int64_t batch, Range range) const;

  /// Writes the block's values as f32, in any layout.
  void decode(const Call& call, const Block& block, Target to) const;

  /// The bytes that hold the block.
  [[nodiscard]] Block bytes_of(const Block& block) const;

 private:
  int panel_;
  const lower::Access* codes_;
  const lower::Decoding* decoding_;
  simd::CodeRoutines routines_;
  Mover copy_;
};

}  // namespace fusemm::cpu
