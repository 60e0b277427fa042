#pragma once

#include <array>

#include "core/dtype.hpp"
#include "core/quantized_form.hpp"
#include "gpu/model/parameters.hpp"

namespace fusemm::model {

enum class Side : std::uint8_t { left, right };
inline constexpr std::array<Side, 2> kSides = {Side::left, Side::right};

/// What a launch says about one side of its product.
struct OperandView {
  OperandView(const gpu::Launch& launch, Side which)
      : side(which),
        operand(is_left() ? launch.left : launch.right),
        is_coded(is_left() && launch.shape.decoding.code != tile::Code::none),
        element_bytes(static_cast<int>(bytes_of(operand.dtype))),
        panels(is_left() ? launch.shape.left_panels : launch.shape.right_panels),
        extent(is_left() ? launch.grid.rows : launch.grid.columns),
        tile{(is_left() ? launch.shape.map.rows : launch.shape.map.columns).extent(),
             is_coded ? launch.shape.code_bytes() : launch.shape.tile_k, operand.ref.transposed()},
        code_bits_(launch.shape.decoding.code_bits()) {}

  [[nodiscard]] bool is_left() const { return side == Side::left; }
  [[nodiscard]] std::int64_t first_row(const Place& place) const {
    return is_left() ? place.first_row : place.first_column;
  }
  [[nodiscard]] std::int64_t rows_inside(const Place& place) const {
    return is_left() ? place.rows : place.columns;
  }
  /// The elements of a row that hold a step's part of K. Codes come in whole runs.
  [[nodiscard]] Range elements_of(Range ks) const {
    return is_coded ? Range{ks.begin * code_bits_ / 8, round_up(ks.end, kCodeRun) * code_bits_ / 8} : ks;
  }

  Side side;
  const gpu::Operand& operand;
  bool is_coded;  ///< Its elements are then bytes of codes.
  int element_bytes;
  int panels;
  std::int64_t extent;     ///< The rows that it has.
  tile::OperandTile tile;  ///< Of one panel.

 private:
  int code_bits_;
};

}  // namespace fusemm::model
