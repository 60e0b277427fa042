// One K step of both operands, on its way from a block's memory to the multiplier.
#pragma once

#include <array>
#include <vector>

#include "gpu/model/loop.hpp"
#include "gpu/model/scales.hpp"

namespace fusemm::model {

/// How an f32 loses its low 13 bits on the way to a tensor core.
enum class Tf32 : std::uint8_t { unused, cut, ties_to_even, ties_away };

class OperandTiles {
 public:
  explicit OperandTiles(const Parameters& parameters);

  /// Reads the rows of one panel that are inside the problem. address(row, k) is where `memory` holds that
  /// element, and the rest of its chunk after it.
  template <class Locate>
  void gather(const OperandView& view, int panel, const Place& place, Region& memory, Locate address) {
    const tile::OperandTile& tile = view.tile;
    const int rows = static_cast<int>(view.rows_inside(place));
    const int run = std::min(kChunkBytes / view.element_bytes, tile.line_length());
    Matrix& values = of(view.side, panel);
    for (int line = 0; line < (tile.transposed ? tile.depth : rows); ++line) {
      for (int along = 0; along < (tile.transposed ? rows : tile.depth); along += run) {
        const int row = tile.transposed ? along : line;
        const int k = tile.transposed ? line : along;
        const std::int64_t bytes = std::int64_t{run} * view.element_bytes;
        const std::byte* const chunk = memory.read(address(row, k), bytes, bytes);
        if (view.is_coded) {
          std::memcpy(&codes_[k], chunk, bytes);
        } else {
          widen(chunk, view.operand.dtype, run, values.row(k) + row, tile.transposed ? 1 : values.pitch());
        }
      }
      if (view.is_coded) unpack_codes(values, line);
    }
  }

  void narrow(const OperandView& view, int panel, const Place& place, Tf32 rounding);

  /// Scales what was gathered of this part of K, and adds its product to the block's sums. Fails unless the
  /// rest of the step is zeros.
  void multiply(Range ks, ThreadBlock& block);

 private:
  Matrix& of(Side side, int panel) { return values_[static_cast<int>(side)][panel]; }
  void unpack_codes(Matrix& values, int row) const;

  const gpu::Launch& launch_;
  Scales scales_;
  std::array<std::vector<Matrix>, 2> values_;  ///< By side and panel, as [k][row].
  std::vector<std::byte> codes_;               ///< Of one row.
};

/// Fails unless the map is the one in which tensor cores leave their sums.
void check_tensor_core_map(const tile::FragmentMap& map);

}  // namespace fusemm::model
