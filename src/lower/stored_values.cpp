// Bits are taken apart in f32, which is exact for bytes, so that no back end needs an instruction for it.
#include "lower/stored_values.hpp"

#include <cmath>
#include <numbers>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/shapes.hpp"

namespace fusemm::lower {
namespace {

/// The first `size` elements of two neighbouring axes, as one. Whole pieces and the last part are kept apart,
/// because only then do both have strides.
Value merged_axes(const Value& x, int axis, std::int64_t size) {
  const std::int64_t piece = x.size(axis + 1);
  const Value whole = flatten(slice(x, axis, 0, size / piece), axis, axis + 1);
  if (size % piece == 0) return whole;
  return cat({whole, slice(select(x, axis, size / piece), axis, 0, size % piece)}, axis);
}

/// From [..., table_lines, groups_per_word] to [..., k].
Value spread_over_codes(const QuantizedForm& form, const Value& table) {
  const int axis = table.rank() - 2;
  return repeated(merged_axes(table, axis, form.groups()), axis, form.group(), form.k());
}

/// [rows, runs, kCodeRun], in the order of K.
Value fields_in_order(const Value& bytes, int bits) {
  const Value fields = bit_fields(bytes, bits);
  const Dims runs = {bytes.size(0), -1, kCodeRun};
  if (bits != 4) return reshape(fields, runs);
  // From the digits q, w, e, p of nibble_of() to w, p, q, e.
  return reshape(permute(reshape(fields, {bytes.size(0), -1, 4, 4, 2, 4}), {0, 1, 3, 5, 2, 4}), runs);
}

/// No function of the language gives powers of two exactly, so each bit of the exponent chooses a factor.
/// None of the factors is subnormal.
Value ue8m0_value(const Value& byte) {
  const Value exponent = cast(byte, DType::i32);
  const auto factor = [&](int bit, double set, double clear) {
    return where((exponent & bit) != 0, full({}, set, DType::f32), clear);
  };
  const Value lowest = cast(full({}, 1, DType::i32) << (exponent & 15), DType::f32);
  const Value power = lowest * factor(16, 0x1p16, 1) * factor(32, 0x1p32, 1) * factor(64, 2, 0x1p-63) *
                      factor(128, 0x1p64, 0x1p-64);
  return where(exponent == 255, NAN, power);
}

}  // namespace

Value e2m1_value(const Value& field) {
  const Value index = where(field < 8, field, field - 8);
  const Value magnitude = maximum(maximum(index * 0.5, index - 2), 2 * index - 8);
  return where(field < 8, magnitude, -magnitude);
}

Value table_values(const Value& entries, const std::optional<Value>& tensor_scale) {
  const Value values = entries.dtype() == DType::u8 ? ue8m0_value(entries) : ir::promote(entries, DType::f32);
  return tensor_scale ? values * *tensor_scale : values;
}

Value table_entries(const QuantizedForm& form, const Value& scales,
                    const std::optional<Value>& tensor_scale) {
  if (form.table_dtype() == DType::u8)
    return cast(where(scales < HUGE_VAL, round(log(scales) * std::numbers::log2e) + 127, 255), DType::u8);
  return cast(form.has_relative_scales() ? where(scales == 0, 0, scales / tensor_scale.value()) : scales,
              form.table_dtype());
}

DType dtype_of_codes(CodeType type) {
  if (type == CodeType::int8) return DType::i8;
  return type == CodeType::e4m3 ? DType::e4m3 : DType::e5m2;
}

Value bit_fields(const Value& bytes, int bits) {
  const double radix = 1 << bits;
  const Value place = arange(8 / bits);
  Value shift = full({}, 1, DType::f32);
  for (int field = 1; field < 8 / bits; ++field)
    shift = where(place == field, 1.0 / (1 << field * bits), shift);
  const Value shifted = floor(unsqueeze(bytes, -1) * shift);
  return shifted - radix * floor(shifted / radix);
}

Value repeated(const Value& x, int axis, std::int64_t times, std::int64_t size) {
  const Dims shape = ir::spliced(x.shape(), axis + 1, 0, {std::min(times, size)});
  return merged_axes(expand(unsqueeze(x, axis + 1), shape), axis, size);
}

Value StoredValues::matrix_at(std::int64_t byte, DType dtype, std::int64_t rows, std::int64_t columns) const {
  const std::int64_t first = byte / bytes_of(dtype);
  const Value buffer = ir::make({.op = ir::Op::input,
                                 .dtype = dtype,
                                 .shape = {form_.bytes() / bytes_of(dtype)},
                                 .attributes = {position_, ir::mark::kWholeBuffer}});
  return reshape(slice(buffer, 0, first, first + rows * columns), {rows, columns});
}

Value StoredValues::code_matrix() const {
  const int bits = bits_of(form_.type);
  const Value stored =
      matrix_at(0, bits == 8 ? dtype_of_codes(form_.type) : DType::u8, form_.rows(), form_.row_bytes());
  if (bits == 8) return slice(stored, 1, 0, form_.k());
  const Value fields = merged_axes(fields_in_order(stored, bits), 1, form_.k());
  return form_.type == CodeType::e2m1 ? e2m1_value(fields) : fields - (1 << (bits - 1));
}

Value StoredValues::table_at(std::int64_t byte, const std::optional<Value>& factor) const {
  const std::int64_t word = form_.groups_per_word();
  const Value lines = matrix_at(byte, form_.table_dtype(), form_.table_lines(), form_.padded_rows() * word);
  const Value entries = permute(slice(unflatten(lines, 1, {-1, word}), 1, 0, form_.rows()), {1, 0, 2});
  return spread_over_codes(form_, table_values(entries, factor));
}

std::optional<Value> StoredValues::tensor_scale() const {
  if (!form_.has_relative_scales()) return std::nullopt;
  return reshape(matrix_at(form_.tensor_scale_at(), DType::f32, 1, 1), {});
}

Value StoredValues::column_order(bool is_inverse) const {
  const Value both = matrix_at(form_.column_order_at(), DType::i32, 2, form_.padded_k());
  return slice(select(both, 0, is_inverse ? 1 : 0), 0, 0, form_.k());
}

Value StoredValues::shaped(const Value& matrix) const {
  const Value tensor = reshape(matrix, form_.shape);
  return form_.transposed ? transpose(tensor) : tensor;
}

Value StoredValues::row_scales() const {
  if (form_.block.kind != BlockShape::Kind::tensor) return shaped(table_at(form_.scales_at()));
  return reshape(matrix_at(form_.scales_at(), DType::f32, 1, 1), {});
}

Value StoredValues::decoded() const {
  Value codes = cast(code_matrix(), DType::f32);
  if (form_.has_zero_points) codes = codes - table_at(form_.zero_points_at());
  const Value values = codes * table_at(form_.scales_at(), tensor_scale());
  return shaped(form_.has_column_order ? index_select(values, 1, column_order(true)) : values);
}

}  // namespace fusemm::lower
