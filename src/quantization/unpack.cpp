// From the buffer of a Quantized back to the parts that its constructor takes.
#include <bit>
#include <cstring>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "lower/stored_values.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::quantization {
namespace {

io::Array packed_codes(const Quantized::State& state) {
  const QuantizedForm& form = state.form;
  const int bits = bits_of(form.type);
  const std::int64_t row_bytes = ceil_div(form.k() * bits, 8);
  Dims shape = form.shape;
  shape[shape.size() - 1] = row_bytes;
  io::Array data(bits == 8 ? lower::dtype_of_codes(form.type) : DType::u8, shape);
  const int sign = is_integer(form.type) && bits < 8 ? 1 << (bits - 1) : 0;
  for (std::int64_t row = 0; row < form.rows() && row_bytes > 0; ++row) {
    const std::byte* const from = state.at(row * form.row_bytes());
    auto* const to = reinterpret_cast<std::uint8_t*>(data.bytes.data()) + row * row_bytes;
    for (std::int64_t k = 0; k < form.k(); ++k) {
      to[k * bits / 8] |= (field_at(from, bits, k) ^ sign) << k * bits % 8;
    }
  }
  return data;
}

/// Zeros for a tensor without elements, whose buffer is never filled.
io::Array stored_array(const Quantized::State& state, std::int64_t byte, DType dtype, const Dims& shape) {
  io::Array values(dtype, shape);
  if (element_count(state.form.shape) > 0)
    std::memcpy(values.bytes.data(), state.at(byte), values.bytes.size());
  return values;
}

io::Array tensor_scale(const Quantized::State& state) {
  return stored_array(state, state.form.tensor_scale_at(), DType::f32, {});
}

/// One element for each block. Where the table is wider than `dtype`, `change` converts each entry back.
template <class Change>
io::Array block_values(const Quantized::State& state, std::int64_t byte, DType dtype, Change change) {
  const QuantizedForm& form = state.form;
  const BlockGrid grid(form);
  io::Array values(dtype, grid.shape);
  if (element_count(form.shape) == 0) return values;
  const DType held = form.table_dtype();
  const std::int64_t groups = form.groups();
  const std::int64_t blocks_down = ceil_div(grid.rows, grid.block_rows);
  for (std::int64_t index = 0, count = element_count(grid.shape); index < count; ++index) {
    const std::int64_t down = index / groups;
    const std::int64_t row = down / blocks_down * grid.rows + down % blocks_down * grid.block_rows;
    const std::byte* const from = state.at(byte + form.table_entry(row, index % groups) * bytes_of(held));
    char* const to = &values.bytes[index * bytes_of(dtype)];
    if (held == dtype) {
      std::memcpy(to, from, bytes_of(dtype));
    } else {
      store_element(to, {.real = change(table_value(from, held))}, DType::f32, dtype);
    }
  }
  return values;
}

io::Array scales_as_given(const Quantized::State& state) {
  const ScaleType type = state.form.scale_type;
  const float of_tensor =
      type == ScaleType::ue4m3 ? table_value(tensor_scale(state).bytes.data(), DType::f32) : 1;
  return block_values(state, state.form.scales_at(), dtype_of_scales(type), [&](float scale) {
    if (type == ScaleType::ue8m0) return static_cast<float>(std::bit_cast<std::uint32_t>(scale) >> 23 & 0xff);
    return scale == 0 ? scale : scale / of_tensor;
  });
}

}  // namespace

std::map<std::string, io::Array> parts_of(const Quantized& quantized, void* stream) {
  const Quantized on_host = quantized.to(Device::cpu(), {.stream = stream});
  const Quantized::State& state = *on_host.state();
  const QuantizedForm& form = state.form;
  std::map<std::string, io::Array> parts;
  parts.emplace("data", packed_codes(state));
  parts.emplace("scales", scales_as_given(state));
  if (form.has_zero_points)
    parts.emplace("zero_points",
                  block_values(state, form.zero_points_at(), form.table_dtype(), std::identity()));
  if (form.scale_type == ScaleType::ue4m3) parts.emplace("tensor_scale", tensor_scale(state));
  if (form.has_column_order)
    parts.emplace("column_order", stored_array(state, form.column_order_at(), DType::i32, {form.k()}));
  return parts;
}

}  // namespace fusemm::quantization
