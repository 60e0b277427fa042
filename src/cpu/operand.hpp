// One side of a product. Whatever way it is stored, the micro-kernels see it through here.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "cpu/call.hpp"
#include "cpu/coded_operand.hpp"
#include "cpu/mover.hpp"

namespace fusemm::cpu {

/// The segment for which a step is planned. Only segmented_product.cpp sees the others.
inline const lower::Segment& longest_segment(const lower::Product& product) {
  return *std::ranges::max_element(product.segments, {}, &lower::Segment::k);
}

inline DType accumulator_type(const lower::Product& product) {
  const DType type = product.segments.front().left.dtype();
  return type == DType::i8 ? DType::i32 : (type == DType::f64 ? DType::f64 : DType::f32);
}

/// A block of K that is no longer than this is packed in whole rows.
inline constexpr std::int64_t kShortK = 16;

/// If the access is laid out in panels of lines that lie side by side, the lines in one. Otherwise 0.
inline std::int64_t panel_width(const lower::Access& access) {
  const lower::IndexMap& map = access.map;
  const bool has_panels =
      !access.lookup && map.row.size() == 2 && map.row[1].stride == 1 && map.column.size() <= 1;
  return has_panels ? map.row[1].extent : 0;
}

/// One panel of an operand. In the blocks given here,
/// the rows are the operand's lines and the columns run along K.
class PanelReader {
 public:
  /// Keeps a reference to the operand. All that it writes is of `type`.
  PanelReader(const simd::Routines& routines, const lower::Operand& operand, int panel, DType type);

  /// The lines, in place. The operand must be strided, or else in panels with the block at the start of one.
  [[nodiscard]] simd::Lines view(const Call& call, const Block& block) const;

  /// Converts the block, in any layout.
  void decode(const Call& call, const Block& block, Target to) const;

  /// Copies it to lines that each run along K, `pitch` apart. Zeros make their length up to `k`.
  simd::Lines pack_lines(const Call& call, const Block& block, std::int64_t k, std::byte* to,
                         std::int64_t pitch) const;

  /// Copies it to panels in which `width` lines lie side by side, narrow elements a word at a time. Zeros
  /// make their length up to `k`, and fill the last panel.
  simd::Lines pack_panels(const Call& call, const Block& block, std::int64_t k, std::byte* to,
                          std::int64_t width) const;

  /// Copies it to panels in which `width` lines lie side by side a group at a time, with zeros likewise.
  simd::Lines pack_groups(const Call& call, const Block& block, std::byte* to, std::int64_t width) const;

  void prefetch(const Call& call, const Block& block, PrefetchQueue& queue) const;

 private:
  /// As decode(), but `to` counts words where elements are narrower. Zeros fill each line's last word.
  void write_words(const Call& call, const Block& block, Target to) const;
  void write_words_along_k(const Call& call, const Block& block, Target to) const;
  void write_words_across(const Call& call, const Block& block, Target to) const;

  const lower::Access* access_;
  bool is_side_by_side_;
  Mover mover_;
  std::int64_t in_word_;  ///< Elements in a 32-bit word, or 1 if they are wider.
  Mover copy_words_;
  simd::Interleave interleave_;
  std::optional<CodedOperand> coded_;
};

}  // namespace fusemm::cpu
