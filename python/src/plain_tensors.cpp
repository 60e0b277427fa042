#include "plain_tensors.hpp"

#include "core/dtype.hpp"

namespace fusemm::python {
namespace {

bool is_true(const nb::object& answer) { return PyObject_IsTrue(answer.ptr()) != 0; }

/// A view of freed storage has its offset for an address. No offset is as large as most real addresses.
bool is_view_of_null(nb::handle tensor, const TensorView& view) {
  static const nb::handle storage_offset = interned("storage_offset");
  constexpr std::intptr_t kLargestOffset = std::intptr_t{1} << 42;
  const auto address = reinterpret_cast<std::intptr_t>(view.data);
  return address < kLargestOffset &&
         address == nb::cast<std::int64_t>(tensor.attr(storage_offset)()) * bytes_of(view.dtype);
}

}  // namespace

PlainTensors::PlainTensors(const nb::module_& torch)
    : tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      forward_ad_(torch.attr("autograd").attr("forward_ad")),
      exchange_(tensor_type_) {}

std::optional<PlainTensors::PlainTensor> PlainTensors::read(nb::handle tensor) const {
  static const nb::handle requires_grad = interned("requires_grad");
  static const nb::handle is_neg = interned("is_neg");
  static const nb::handle level = interned("_current_level");
  if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return std::nullopt;
  const bool is_wanted = is_true(tensor.attr(requires_grad));
  if (is_wanted && is_true(is_grad_enabled_())) return std::nullopt;
  if (nb::cast<int>(forward_ad_.attr(level)) >= 0 || is_true(tensor.attr(is_neg)())) return std::nullopt;
  const std::optional<TensorView> view = exchange_.try_view(tensor);
  if (!view || is_view_of_null(tensor, *view)) return std::nullopt;
  return PlainTensor{*view, is_wanted};
}

std::optional<TensorView> PlainTensors::read_new(nb::handle tensor) const {
  return tensor.type().is(tensor_type_) ? exchange_.try_view(tensor) : std::nullopt;
}

void bind_plain_tensors(nb::module_& module) {
  nb::class_<PlainTensors>(module, "PlainTensors").def(nb::init<const nb::module_&>());
}

}  // namespace fusemm::python
