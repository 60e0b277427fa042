#include "api/layouts.hpp"

#include <algorithm>
#include <cstdint>

namespace fusemm::api {

bool is_empty(const TensorView& view) { return std::ranges::find(view.shape, 0) != view.shape.end(); }

int alignment_of(const TensorView& view) {
  const auto bits = (is_empty(view) ? 0 : reinterpret_cast<std::uintptr_t>(view.data)) | lower::kMaxAlignment;
  return static_cast<int>(bits & -bits);
}

Dims strides_of(const TensorView& view) {
  if (is_empty(view)) return contiguous_strides(view.shape);
  Dims strides = view.strides;
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

lower::Layout layout_of(const Operands& operands, std::size_t index) {
  const TensorView* view = operands.tensor(index);
  lower::Layout layout =
      view == nullptr ? lower::Layout{} : lower::Layout{strides_of(*view), alignment_of(*view)};
  if (const QuantizedForm* form = operands.form(index)) layout.quantized = *form;
  return layout;
}

lower::Problem problem_of(const ir::Graph& graph, const Operands& operands) {
  lower::Problem problem{graph, {}, {}};
  for (std::size_t index = 0; index < operands.size(); ++index) {
    (index < operands.arguments.size() ? problem.arguments : problem.results)
        .push_back(layout_of(operands, index));
  }
  for (std::size_t result = 0; result < problem.results.size(); ++result)
    problem.results[result].updates = updated_argument(graph, result);
  return problem;
}

std::size_t first_tensor(const Operands& operands) {
  std::size_t index = 0;
  while (index < operands.size() && operands.tensor(index) == nullptr) ++index;
  return index;
}

Device device_of(const Operands& operands) {
  const std::size_t first = first_tensor(operands);
  return first < operands.size() ? operands.tensor(first)->device : Device::cpu();
}

}  // namespace fusemm::api
