#include "gpu/model/operand_tiles.hpp"

#include <bit>
#include <cmath>

#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

double to_tf32(double value, Tf32 rounding) {
  constexpr std::uint32_t kLostBits = 0x1fff;
  constexpr std::uint32_t kHalf = 0x1000;
  if (!std::isfinite(value)) return value;
  auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (rounding == Tf32::ties_away) bits += kHalf;
  if (rounding == Tf32::ties_to_even) bits += (bits & (kLostBits + 1)) != 0 ? kHalf : kHalf - 1;
  return std::bit_cast<float>(bits & ~kLostBits);
}

CodeType code_type_of(tile::Code code) {
  switch (code) {
    case tile::Code::int4: return CodeType::int4;
    case tile::Code::e2m1: return CodeType::e2m1;
    case tile::Code::e4m3: return CodeType::e4m3;
    case tile::Code::e5m2: return CodeType::e5m2;
    default: return CodeType::int8;
  }
}

}  // namespace

OperandTiles::OperandTiles(const Parameters& parameters)
    : launch_(parameters.launch), scales_(parameters), codes_(launch_.shape.tile_k) {
  for (const Side side : kSides) {
    const OperandView view(launch_, side);
    values_[static_cast<int>(side)].resize(view.panels);
    for (int panel = 0; panel < view.panels; ++panel)
      of(side, panel).reset(launch_.shape.tile_k, view.tile.rows);
  }
}

void OperandTiles::unpack_codes(Matrix& values, int row) const {
  const CodeType type = code_type_of(launch_.shape.decoding.code);
  for (int k = 0; k < launch_.shape.tile_k; ++k) values.row(k)[row] = code_at(codes_.data(), type, k);
}

void OperandTiles::narrow(const OperandView& view, int panel, const Place& place, Tf32 rounding) {
  if (view.operand.dtype != DType::f32 || rounding == Tf32::unused) return;
  for (int k = 0; k < view.tile.depth; ++k) {
    for (double& value : std::span(of(view.side, panel).row(k), view.rows_inside(place)))
      value = to_tf32(value, rounding);
  }
}

void OperandTiles::multiply(Range ks, ThreadBlock& block) {
  const tile::Shape& shape = launch_.shape;
  const Place& place = block.place;
  const std::int64_t depth = ks.end - ks.begin;
  for (const Side side : kSides) {
    const OperandView view(launch_, side);
    for (int panel = 0; panel < view.panels; ++panel) {
      Matrix& values = of(side, panel);
      scales_.apply(view, panel, place, ks, values);
      // Codes past the end are finite, and meet the other operand's zeros.
      for (std::int64_t k = depth; k < shape.tile_k && !view.is_coded; ++k) {
        require(std::all_of(values.row(k), values.row(k) + view.rows_inside(place),
                            [](double value) { return value == 0; }),
                "K is not covered exactly once: elements past its end enter the product");
      }
    }
  }
  for (int panel = 0; panel < panels_of(shape); ++panel) {
    multiply_add(of(Side::left, panel % shape.left_panels), of(Side::right, panel % shape.right_panels),
                 {place.rows, place.columns, depth}, launch_.work->accumulator, block.sums[panel]);
  }
}

void check_tensor_core_map(const tile::FragmentMap& map) {
  const auto& [rows, columns] = map;
  require(
      rows.vector == 1 && rows.lanes == 8 && rows.repeats == 2 && columns.vector == 2 && columns.lanes == 4,
      "the fragment map is not the one in which tensor cores leave their sums");
}

}  // namespace fusemm::model
