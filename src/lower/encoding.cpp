#include "lower/encoding.hpp"

#include <algorithm>
#include <cmath>

#include "core/dtype.hpp"
#include "core/quantized_blocks.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/quantizing.hpp"
#include "lower/computed_codes.hpp"
#include "lower/scaling.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::lower {
namespace {

using quantization::BlockGrid;

Value largest_of_each(const Value& x, int axis, std::int64_t length) {
  if (length == 1) return x;
  const std::int64_t whole = x.size(axis) / length * length;
  std::vector<Value> parts;
  if (whole > 0) parts.push_back(amax(unflatten(slice(x, axis, 0, whole), axis, {-1, length}), {axis + 1}));
  if (whole < x.size(axis)) parts.push_back(amax(slice(x, axis, whole, {}), {axis}, true));
  return cat(parts, axis);
}

Value largest_of_blocks(const QuantizedForm& form, const Value& matrix) {
  if (form.block.kind == BlockShape::Kind::tensor) return amax(abs(matrix));
  const BlockGrid grid(form);
  const Value magnitudes = abs(reshape(matrix, {grid.matrices, grid.rows, form.k()}));
  return largest_of_each(largest_of_each(magnitudes, 2, form.group()), 1, grid.block_rows);
}

/// From a value for each block to [matrices, rows of one, groups].
Value for_each_row(const QuantizedForm& form, const Value& blocks) {
  const BlockGrid grid(form);
  if (form.block.kind == BlockShape::Kind::tensor)
    return expand(reshape(blocks, {}), {grid.matrices, grid.rows, 1});
  return repeated(reshape(blocks, {grid.matrices, -1, form.groups()}), 1, grid.block_rows, grid.rows);
}

Value e2m1_field(const Value& x) {
  const Value size = minimum(abs(x), 6);
  const Value index = where(size < 2, round(2 * size), where(size < 4, round(size) + 2, round(size / 2) + 4));
  return where(x < 0, index + 8, index);
}

}  // namespace

Value padded(const Value& x, std::int64_t columns, int filler) {
  Dims rest = x.shape();
  rest[x.rank() - 1] = columns - x.size(-1);
  return cat({x, full(rest, filler, x.dtype())}, -1);
}

Value table_of(const QuantizedForm& form, const Value& entries) {
  const Value rows = for_each_row(form, cast(entries, form.table_dtype()));
  const Dims words{form.table_lines(), form.groups_per_word()};
  return unflatten(padded(rows, element_count(words), 0), 2, words);
}

int zero_field(CodeType type) { return is_integer(type) && bits_of(type) < 8 ? 1 << (bits_of(type) - 1) : 0; }

Value packed_fields(const QuantizedForm& form, const Value& fields) {
  const int bits = bits_of(form.type);
  Value ordered = cast(fields, DType::f32);
  // From the digits w, p, q, e of nibble_of() to q, w, e, p.
  if (bits == 4) ordered = permute(reshape(ordered, {form.rows(), -1, 4, 4, 4, 2}), {0, 1, 4, 2, 5, 3});
  const std::vector<Value> places = unbind(reshape(ordered, {form.rows(), form.row_bytes(), -1}), 2);
  Value bytes = places[0];
  for (int place = 1; place < std::ssize(places); ++place)
    bytes = bytes + places[place] * (1 << place * bits);
  return cast(where(bytes < 128, bytes, bytes - 256), DType::i8);
}

Encoding::Encoding(const ir::Node& quantize, const Value& x, const Lineage& lineage,
                   const Capabilities& capabilities)
    : form_(ir::form_of(quantize, x.shape())) {
  const std::int64_t run = std::min(form_.group(), form_.k());
  const bool has_lone_runs = form_.block.kind != BlockShape::Kind::tensor && form_.block.rows == 1 &&
                             form_.k() % run == 0 && form_.scale_type != ScaleType::ue4m3;
  const bool in_one_pass = has_lone_runs && capabilities.stores_row_values && spans(capabilities, run);
  // It is rounded first, as it would be if it were quantized afterwards.
  Value rounded = cast(x, x.dtype());
  if (lineage.in_epilogue && !(in_one_pass && epilogue_spans(lineage, run, form_.k(), capabilities)))
    rounded = ir::kept(rounded);
  const Value matrix = reshape(cast(rounded, DType::f32), {form_.rows(), form_.k()});
  in_one_pass ? scale_in_one_pass(matrix, run) : scale_in_two_passes(matrix);
  ratios_ = codes_for(matrix, spread_, form_.type, form_.scale_type);
}

void Encoding::scale_in_one_pass(const Value& matrix, std::int64_t run) {
  const Value runs = unflatten(matrix, 1, {-1, run});
  const Value scales = scales_for(amax(abs(runs), {-1}, true), form_.type, form_.scale_type).of_blocks;
  spread_ = reshape(expand(scales, runs.shape()), matrix.shape());
  blocks_ = as_row_reduction(runs, scales);
  entries_ = as_row_reduction(runs, ir::promote(table_entries(form_, scales, {}), DType::f32));
}

void Encoding::scale_in_two_passes(const Value& matrix) {
  const ChosenScales chosen = scales_for(largest_of_blocks(form_, matrix), form_.type, form_.scale_type);
  blocks_ = ir::kept(chosen.of_blocks);
  tensor_scale_ = chosen.of_tensor;
  spread_ = flatten(repeated(for_each_row(form_, blocks_), 2, form_.group(), form_.k()), 0, 1);
  entries_ = table_entries(form_, blocks_, tensor_scale_);
}

Value Encoding::fields() const {
  if (form_.type == CodeType::e2m1) return e2m1_field(ratios_);
  // NaN becomes a zero code, which times its scale is NaN again.
  return is_integer(form_.type) ? where(abs(ratios_) <= HUGE_VAL, ratios_, 0) + zero_field(form_.type)
                                : ratios_;
}

Value Encoding::codes() const { return cast(fields(), dtype_of_codes(form_.type)); }

Value Encoding::scales() const { return flatten(for_each_row(form_, blocks_), 0, 1); }

Value Encoding::decoded() const {
  const Value numbers = form_.type == CodeType::e2m1 ? e2m1_value(fields())
                        : is_integer(form_.type)     ? fields() - zero_field(form_.type)
                                                     : ir::promote(codes(), DType::f32);
  return reshape(numbers * spread_, form_.shape);
}

std::vector<BufferPart> Encoding::parts() const {
  const Value rows = padded(fields(), form_.padded_k(), zero_field(form_.type));
  const Value bytes = bits_of(form_.type) == 8 ? cast(rows, dtype_of_codes(form_.type))
                                               : packed_fields(form_, ir::kept(cast(rows, DType::i8)));
  const Value table = flatten(table_of(form_, entries_), 0, 1);
  const Dims strides{form_.table_entry(1, 0), form_.table_entry(0, form_.groups_per_word()), 1};
  // Kernels may load the scales of four rows at once.
  const Value padding =
      full({round_up(form_.rows(), 4) - form_.rows(), table.size(1), table.size(2)}, 0, table.dtype());
  std::vector<BufferPart> parts{
      {bytes, 0, contiguous_strides(bytes.shape())},
      {table, form_.scales_at(), strides},
      {padding, form_.scales_at() + form_.table_entry(form_.rows(), 0) * bytes_of(table.dtype()), strides}};
  if (tensor_scale_) parts.push_back({reshape(*tensor_scale_, {}), form_.tensor_scale_at(), {}});
  return parts;
}

}  // namespace fusemm::lower
