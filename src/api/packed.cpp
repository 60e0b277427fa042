// A packed matrix is an ordinary strided tensor, in which one axis may be split in two. So every back end and
// every use of it is right, and the CPU's planner only has to notice that there is nothing left to pack.
#include "fusemm/packed.hpp"

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "cpu/memory.hpp"
#include "fusemm/error.hpp"
#include "fusemm/function.hpp"

namespace fusemm {
namespace {

void check_packable(const TensorView& matrix, int axis) {
  if (matrix.shape.size() != 2) {
    throw InvalidArgument(
        text("a tensor of shape {} cannot be packed: it must be a matrix", to_string(matrix.shape)));
  }
  if (axis < -2 || axis > 1) {
    throw InvalidArgument(text("axis is {}, but a matrix has only the axes -2 to 1", axis));
  }
  if (matrix.device != Device::cpu()) {
    throw Unsupported(
        text("a matrix on {} cannot be packed: only the CPU gains from it", to_string(matrix.device)));
  }
}

const Function& copy_function() {
  static const Function copy = jit([](const Value& x) { return x; }, {.strategy = Strategy::automatic});
  return copy;
}

}  // namespace

Packed::Packed(const TensorView& matrix, int axis) : shape_(matrix.shape) {
  check_packable(matrix, axis);
  // This refuses sizes and strides that would overflow below.
  static_cast<void>(copy_function().plan({matrix}));
  const int along = (axis + 2) % 2;
  const int across = 1 - along;
  const std::int64_t k = shape_[along];
  const std::int64_t lines = shape_[across];
  memory_ = cpu::allocate(lines * k * bytes_of(matrix.dtype));

  const std::int64_t width = cpu::packing_width(matrix.dtype, lines);
  const Dims order = {lines / width, k, width};
  const Dims steps = {lines > width ? width * matrix.strides[across] : 0, matrix.strides[along],
                      matrix.strides[across]};
  copy_function()({TensorView(matrix.data, matrix.dtype, order, steps)},
                  {TensorView(memory_.get(), matrix.dtype, order)});

  Dims shape;
  Dims strides;
  const auto add_axis = [&](std::int64_t size, std::int64_t stride) {
    shape.push_back(size);
    strides.push_back(stride);
  };
  if (along == 0) add_axis(k, width);
  add_axis(lines / width, k * width);
  if (width > 1) {
    split_axis_ = across;
    add_axis(width, 1);
  }
  if (along == 1) add_axis(k, width);
  stored_ = {memory_.get(), matrix.dtype, shape, strides};
}

Argument::Argument(const Packed& packed) : tensor_(packed.stored_), split_axis_(packed.split_axis_) {}

}  // namespace fusemm
