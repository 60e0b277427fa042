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

std::string spell_tensor(const tile::TensorRef& ref) {
  std::string fields = text("{}, {}, {}, {}, {}", ref.slot, spell_axis(ref.batch), spell_axis(ref.rows),
                            spell_axis(ref.columns), ref.vector);
  if (ref.tma_rank > 0) fields += text(", {}, {}, {:#x}", ref.used_once, ref.tma_rank, ref.tma_dimensions);
  if (ref.tma_reversed != 0 || ref.tma_stops) fields += text(", {:#x}, {}", ref.tma_reversed, ref.tma_stops);
  return text("{{{}}}", fields);
}

std::string_view name_of(tile::Code code) {
  return code == tile::Code::none ? "none" : to_string(static_cast<CodeType>(static_cast<int>(code) - 1));
}

std::string_view name_of(tile::TableType type) { return to_string(static_cast<ScaleType>(type)); }

std::string spell_loader(const tile::Loader& loader) {
  return text(
      "\n        {{.tensor = {},\n         .element_bytes = {}, .panels = {}, .rows = {}, .k = {}, "
      ".code_bits = {}, .transposed = {}, .start = {}{}}},\n        ",
      spell_tensor(loader.tensor), loader.element_bytes, loader.panels, loader.rows, loader.k,
      loader.code_bits, loader.transposed, loader.start,
      loader.has_transposed_codes ? ", .has_transposed_codes = true" : "");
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
  constexpr std::string_view kSplits[] = {"none", "fix_up", "separate", "cluster"};
  constexpr std::string_view kSides[] = {"none", "left", "right"};
  constexpr std::string_view kGroups[] = {"none", "rows", "columns", "k"};
  return text(
      "{{\n      .map = {{{},\n              {}}},\n"
      "      .left_panels = {}, .right_panels = {}, .tile_k = {}, .stages = {}, .warps_k = {}, .consumers = "
      "{},\n"
      "      .cluster_rows = {}, .cluster_columns = {}, .chunk_steps = {}, .chunk_pieces = {},\n      .split "
      "= tile::Split::{},\n"
      "      .persists = {}, .interleaves = {}, .empty_ranges = {}, .prefetches = {},\n"
      "      .early = tile::OperandSide::{},\n"
      "      .load_stages = {}, .store_stages = {}, .look_ahead = {}, .holds_loads = {}, .unrolled = {},\n"
      "      .ragged_rows = {}, .ragged_columns = {}, .code = tile::Code::{}, .table_bytes = {},\n"
      "      .groups = tile::GroupAxis::{}, .sweeps = {}, .gathers = {}, .paces = {}}}",
      spell_axis(shape.map.rows), spell_axis(shape.map.columns), shape.left_panels, shape.right_panels,
      shape.tile_k, shape.stages, shape.warps_k, shape.consumers, shape.cluster_rows, shape.cluster_columns,
      shape.chunk_steps, shape.chunk_pieces, kSplits[static_cast<int>(shape.split)], shape.persists,
      shape.interleaves, shape.empty_ranges, shape.prefetches, kSides[static_cast<int>(shape.early)],
      shape.load_stages, shape.store_stages, shape.look_ahead, shape.holds_loads, shape.unrolled,
      shape.ragged_rows, shape.ragged_columns, name_of(shape.code), shape.table_bytes,
      kGroups[static_cast<int>(shape.groups)], shape.sweeps, shape.gathers, shape.paces);
}

std::string spell(const tile::VectorLoader& loader) {
  return text("tile::VectorLoader{{{}{}, {}{}}}", spell_loader(loader), loader.threads, loader.swizzle_bytes,
              loader.lookup.exists() ? ", " + spell(loader.lookup) : "");
}

std::string spell(const tile::LookupRef& lookup) {
  constexpr std::string_view kKinds[] = {"none", "checked", "wrapping", "winner", "list"};
  return text("tile::LookupRef{{tile::LookupKind::{}, {}, {}, {}}}", kKinds[static_cast<int>(lookup.kind)],
              spell_tensor(lookup.index), lookup.index_bytes, spell_axis(lookup.places));
}

std::string spell(const tile::BoxLoader& loader) {
  return text("tile::BoxLoader{{{}{}, {}, {}, {}, {}}}", spell_loader(loader), loader.line_bytes,
              loader.box_lines, loader.multicast, loader.rank_stride, loader.has_short_box);
}

std::string spell(const tile::GatherLoader& loader) {
  return text("tile::GatherLoader{{{}{}}}", spell_loader(loader), spell(loader.lookup));
}

std::string spell(const tile::TableLoader& loader) {
  return text("{{{}, {}, {}, {}, {}, {}, tile::TableType::{}, {}, {}}}", spell_tensor(loader.tensor),
              loader.panels, loader.rows, loader.parts, loader.part_k, loader.start, name_of(loader.type),
              loader.group, loader.block_rows);
}

std::string spell(const tile::CodedRef& coded) {
  return text("tile::CodedRef{{tile::Code::{}, tile::TableType::{}, {}, {}}}", name_of(coded.code),
              name_of(coded.table), coded.has_zero_points, coded.digits);
}

std::string tensor_type(std::string_view element, const tile::TensorRef& ref) {
  return text("Tensor<{}, tile::TensorRef{}>", element, spell_tensor(ref));
}

}  // namespace fusemm::gpu
