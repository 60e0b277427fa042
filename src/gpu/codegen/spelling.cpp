#include "gpu/codegen/spelling.hpp"

#include "core/dtype.hpp"
#include "core/text.hpp"

namespace fusemm::gpu {
namespace {

std::string spell_axis(const tile::AxisMap& axis) {
  return text("{{.vector = {}, .lanes = {}, .repeats = {}, .warps = {}, .blocks = {}}}", axis.vector,
              axis.lanes, axis.repeats, axis.warps, axis.blocks);
}

std::string spell_axis(const tile::AxisRef& axis) {
  return text("{{{}, {}, {}}}", axis.first, axis.count, axis.contiguous);
}

std::string spell_decoding(const tile::Decoding& decoding) {
  constexpr std::string_view kCodes[] = {"none", "int4", "e2m1", "int8", "e4m3", "e5m2"};
  if (decoding.code == tile::Code::none && decoding.part_depth == 0) return "";
  return text(",\n      .decoding = {{tile::Code::{}, {}, {}, {}, {}}}",
              kCodes[static_cast<int>(decoding.code)], decoding.part_depth, decoding.left_scales,
              decoding.zero_points, decoding.right_scales);
}

}  // namespace

std::string_view element_type(DType dtype) {
  constexpr std::string_view kNames[] = {"boolean", "u8",   "i8",  "i16",  "i32", "i64",
                                         "e4m3",    "e5m2", "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<int>(dtype)];
}

std::string_view register_name(DType dtype) {
  return dtype == DType::boolean ? "bool" : element_type(register_type(dtype));
}

std::string spell(const tile::Shape& shape) {
  constexpr std::string_view kSplits[] = {"none", "fix_up", "separate"};
  return text(
      "{{\n      .map = {{{},\n              {}}},\n"
      "      .left_panels = {}, .right_panels = {}, .tile_k = {}, .stages = {}, .warps_k = {}, .teams = {},\n"
      "      .cluster_rows = {}, .cluster_columns = {}, .chunk_steps = {}, .split = tile::Split::{},\n"
      "      .persists = {}, .interleaves = {}, .prefetches = {}, .load_depth = {}, .store_depth = {},\n"
      "      .look_ahead = {}, .unrolled = {}, .ragged_rows = {}, .ragged_columns = {}{}}}",
      spell_axis(shape.map.rows), spell_axis(shape.map.columns), shape.left_panels, shape.right_panels,
      shape.tile_k, shape.stages, shape.warps_k, shape.teams, shape.cluster_rows, shape.cluster_columns,
      shape.chunk_steps, kSplits[static_cast<int>(shape.split)], shape.persists, shape.interleaves,
      shape.prefetches, shape.load_depth, shape.store_depth, shape.look_ahead, shape.unrolled,
      shape.ragged_rows, shape.ragged_columns, spell_decoding(shape.decoding));
}

std::string spell(const tile::BoxCut& cut) {
  return text("{{{{{}, {}, {}}}, {}, {}, {}}}", cut.tile.rows, cut.tile.depth, cut.tile.transposed,
              cut.box_lines, cut.sharers, cut.line_bytes);
}

std::string tensor_type(std::string_view element, const tile::TensorRef& ref) {
  std::string fields = text("{}, {}, {}, {}, {}", ref.slot, spell_axis(ref.batch), spell_axis(ref.rows),
                            spell_axis(ref.columns), ref.vector);
  if (ref.tma_rank > 0) fields += text(", {}, {}, {:#x}", ref.used_once, ref.tma_rank, ref.tma_dimensions);
  if (ref.tma_reversed != 0) fields += text(", {:#x}", ref.tma_reversed);
  return text("Tensor<{}, tile::TensorRef{{{}}}>", element, fields);
}

}  // namespace fusemm::gpu
