// Checks that the parts of weights that were quantized elsewhere agree with each other.
#include <utility>

#include "api/layouts.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/stored_values.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::quantization {
namespace {

Dims without_ones(const Dims& shape) {
  Dims sizes;
  for (const std::int64_t size : shape) {
    if (size != 1) sizes.push_back(size);
  }
  return sizes;
}

void check_view(std::string_view name, const TensorView& view, Device device) {
  api::check_stride_count(view, [&] { return name; });
  if (view.device != device) {
    throw InvalidArgument(text("{} is on {}, but data is on {}: all parts must be on one device", name,
                               to_string(view.device), to_string(device)));
  }
}

void check_data(const TensorView& data, const QuantizedForm& form) {
  check_view("data", data, data.device);
  const int bits = bits_of(form.type);
  const bool is_own_type = bits == 8 && data.dtype == lower::dtype_of_codes(form.type);
  const bool is_word =
      data.dtype == DType::u8 || data.dtype == DType::i32 || (bits < 8 && data.dtype == DType::i8);
  if (!is_own_type && !is_word) {
    throw InvalidArgument(text("data is {}, but {} codes are held in {}, uint8 or int32",
                               to_string(data.dtype), to_string(form.type),
                               to_string(bits == 8 ? lower::dtype_of_codes(form.type) : DType::i8)));
  }
  Dims wanted = form.shape;
  wanted[wanted.size() - 1] = ceil_div(form.k(), bits_of(data.dtype) / bits);
  if (data.shape != wanted) {
    throw InvalidArgument(text("data has shape {}, but {} codes of shape {}, packed into {}, have shape {}",
                               to_string(data.shape), to_string(form.type), to_string(form.shape),
                               to_string(data.dtype), to_string(wanted)));
  }
}

void check_grid(std::string_view name, const TensorView& view, const QuantizedForm& form, Device device) {
  check_view(name, view, device);
  const Dims wanted = BlockGrid(form).shape;
  if (without_ones(view.shape) == without_ones(wanted)) return;
  throw InvalidArgument(text("{} has shape {}, but shape {} with block {} needs {}: one for each block", name,
                             to_string(view.shape), to_string(form.shape), to_string(form.block),
                             to_string(wanted)));
}

bool holds_zero_points(DType scales, DType zero_points) {
  return bits_of(scales) == 16 && (zero_points == scales || bits_of(zero_points) == 8);
}

void check_column_order(const TensorView& order, const QuantizedForm& form, Device device) {
  check_view("column_order", order, device);
  if ((order.dtype == DType::i32 || order.dtype == DType::i64) && order.shape == Dims{form.k()} &&
      std::in_range<std::int32_t>(form.k()))
    return;
  throw InvalidArgument(
      text("column_order is {} {}, but it must be int32 or int64 [{}], and under 2**31 long",
           to_string(order.dtype), to_string(order.shape), form.k()));
}

}  // namespace

QuantizedForm form_of(const QuantizedParts& parts) {
  QuantizedForm form{.type = parts.type,
                     .shape = parts.shape,
                     .block = parts.block,
                     .has_zero_points = parts.zero_points.has_value()};
  check_form(form, parts.dtype);
  check_data(parts.data, form);
  check_grid("scales", parts.scales, form, parts.data.device);
  form.scale_type = type_of_scales(parts.scales.dtype);
  if (parts.tensor_scale && form.scale_type != ScaleType::ue4m3) {
    throw InvalidArgument(
        text("tensor_scale goes only with ue4m3 scales, but scales is {}", to_string(form.scale_type)));
  }
  if (parts.column_order) check_column_order(*parts.column_order, form, parts.data.device);
  form.has_column_order = parts.column_order && element_count(form.shape) > 0;
  if (parts.zero_points) {
    check_grid("zero_points", *parts.zero_points, form, parts.data.device);
    if (const DType dtype = parts.zero_points->dtype; dtype == DType::boolean || dtype == DType::f64) {
      throw InvalidArgument(
          text("zero_points is {}, but it must be of integers, or no wider than f32", to_string(dtype)));
    }
    form.has_wide_zero_points = !holds_zero_points(parts.scales.dtype, parts.zero_points->dtype);
  }
  return form;
}

}  // namespace fusemm::quantization
