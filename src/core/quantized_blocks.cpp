#include "core/quantized_blocks.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::quantization {
namespace {

/// Few enough that no size of the buffer overflows.
constexpr std::int64_t kMaxCodes = std::int64_t{1} << 52;

}  // namespace

BlockGrid::BlockGrid(const QuantizedForm& form) {
  const int last = form.shape.size() - 1;
  if (last > 0) rows = form.shape[last - 1];
  for (int axis = 0; axis < last - 1; ++axis) matrices *= form.shape[axis];
  if (form.block.kind == BlockShape::Kind::tensor) return;
  if (form.block.kind == BlockShape::Kind::tile)
    block_rows = std::clamp<std::int64_t>(rows, 1, form.block.rows);
  shape = form.shape;
  shape[last] = form.block.kind == BlockShape::Kind::row ? 1 : form.groups();
  if (last > 0) shape[last - 1] = ceil_div(rows, block_rows);
}

void check_form(const QuantizedForm& form, DType dtype) {
  if (dtype < DType::f16) {
    throw InvalidArgument(
        text("a quantized tensor acts as f16, bf16, f32 or f64, not as {}", to_string(dtype)));
  }
  if (form.shape.empty()) throw InvalidArgument("a quantized tensor needs an axis, but the shape is []");
  if (std::min(form.block.rows, form.block.columns) < 1) {
    throw InvalidArgument(
        text("block has sizes {} and {}: each must be at least 1", form.block.rows, form.block.columns));
  }
  element_count(form.shape);
  Dims filled = form.shape;
  for (std::int64_t& size : filled) size = std::max<std::int64_t>(size, 1);
  const std::int64_t k = std::max(form.k(), kCodeRun);
  filled[filled.size() - 1] = 1;
  if (element_count(filled) > kMaxCodes / k) {
    throw InvalidArgument(text("shape {} is past the limit of 2**52 codes", to_string(form.shape)));
  }
}

}  // namespace fusemm::quantization
