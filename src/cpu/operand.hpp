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

/// The type that the micro-kernels multiply in. f32 holds sums of up to kExactK int8 products exactly.
inline DType multiply_type(const lower::Product& product) {
  return product.segments.front().left.dtype() == DType::f64 ? DType::f64 : DType::f32;
}
inline constexpr std::int64_t kExactK = 1024;

inline DType accumulator_type(const lower::Product& product) {
  return product.segments.front().left.dtype() == DType::i8 ? DType::i32 : multiply_type(product);
}

/// A block of K that is no longer than this is packed in whole rows.
inline constexpr std::int64_t kShortK = 16;

inline bool is_strided(const lower::Access& access) {
  return !access.lookup && access.map.row.size() <= 1 && access.map.column.size() <= 1;
}

inline bool needs_no_conversion(const lower::Access& access) {
  return access.dtype == DType::f32 || access.dtype == DType::f64;
}

/// Whether the micro-kernels can read the operand where it lies.
inline bool is_plain(const lower::Access& access) {
  return needs_no_conversion(access) && is_strided(access);
}

/// Whether `outer` can read it where it lies, since it has several panels of `width` lines side by side.
inline bool is_in_panels(const lower::Access& access, std::int64_t width) {
  const lower::IndexMap& map = access.map;
  return needs_no_conversion(access) && !access.lookup && map.row.size() == 2 &&
         map.row[1] == lower::Digit{width, 1} && map.column.size() <= 1;
}

/// One panel of an operand. In the blocks given here, the rows are the operand's lines and the columns run
/// along K.
class PanelReader {
 public:
  /// Keeps a reference to the operand.
  PanelReader(const simd::Routines& routines, const lower::Operand& operand, int panel);

  /// The lines where they lie. The operand must be strided, or in panels that the block starts one of.
  [[nodiscard]] simd::Lines view(const Call& call, const Block& block) const;

  /// Converts the block to the multiply type, in any layout.
  void decode(const Call& call, const Block& block, Target to) const;

  /// Copies it to lines that each run along K, `pitch` apart.
  simd::Lines pack_lines(const Call& call, const Block& block, std::byte* to, std::int64_t pitch) const;

  /// Copies it to panels in which `width` lines lie side by side. Lines of zeros fill the last one.
  simd::Lines pack_panels(const Call& call, const Block& block, std::byte* to, std::int64_t width) const;

  /// Copies it to panels in which `width` lines lie side by side a group at a time, with zeros likewise.
  simd::Lines pack_groups(const Call& call, const Block& block, std::byte* to, std::int64_t width) const;

  void prefetch(const Call& call, const Block& block, PrefetchQueue& queue) const;

 private:
  const lower::Access* access_;
  Mover mover_;
  std::optional<CodedOperand> coded_;
};

}  // namespace fusemm::cpu
