// Rearranges codes on the host, from the ways that tools pack them to the way that Quantized takes them.
#pragma once

#include <cstdint>
#include <span>

#include "io/array.hpp"

namespace fusemm::quantization {

/// Fields in 32-bit words, the first in the lowest bits. A field may straddle two words.
struct WordPacking {
  int bits = 4;
  bool runs_down = false;       ///< A word holds fields of one column, and not of one row.
  bool is_interleaved = false;  ///< It holds those of rows 0, 2, 4, 6, 1, 3, 5 and 7, as in AWQ.

  /// Of the words that hold fields of this shape.
  [[nodiscard]] Dims packed(Dims shape) const;
};

/// What repack() makes of the fields.
struct Repacking {
  int bits = 8;
  int addend = 0;                              ///< Added to each.
  std::span<const std::int32_t> columns = {};  ///< Where each column comes from. Empty: they stay in order.
};

/// Gives bytes, packed along rows. `shape` counts fields. Fields that run along rows may be in bytes too.
io::Array repack(io::Array packed, const WordPacking& from, const Dims& shape, const Repacking& to);

/// A row-major copy with the last two axes swapped.
io::Array transposed_copy(const io::Array& array);

Dims transposed_shape(Dims shape);

}  // namespace fusemm::quantization
