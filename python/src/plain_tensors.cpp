#include "plain_tensors.hpp"

#include "core/dtype.hpp"

namespace fusemm::python {
namespace {

bool is_true(const nb::object& answer) { return answer.ptr() == Py_True; }

}  // namespace

PlainTensors::PlainTensors(const nb::module_& torch, nb::tuple settings, nb::tuple modes)
    : tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      forward_ad_(torch.attr("autograd").attr("forward_ad").attr("__dict__")),
      requires_grad_(torch.attr("_C").attr("TensorBase").attr("requires_grad")),
      is_neg_(tensor_type_.attr("is_neg")),
      storage_offset_(tensor_type_.attr("storage_offset")),
      settings_(std::move(settings)),
      modes_(std::move(modes)),
      exchange_(tensor_type_) {}

bool PlainTensors::add_settings(api::Key& key) const {
  for (const nb::handle setting : settings_) key.add(reinterpret_cast<std::intptr_t>(call(setting).ptr()));
  for (const nb::handle mode : modes_) {
    if (is_true(call(mode))) return false;
  }
  return true;
}

bool PlainTensors::has_tangents() const {
  static const nb::handle level = interned("_current_level");
  return nb::cast<int>(forward_ad_[level]) >= 0;
}

/// A view of freed storage has its offset for an address. No offset is as large as most real addresses.
bool PlainTensors::is_view_of_null(nb::handle tensor, const TensorView& view) const {
  constexpr std::intptr_t kLargestOffset = std::intptr_t{1} << 42;
  const auto address = reinterpret_cast<std::intptr_t>(view.data);
  return address < kLargestOffset &&
         address == nb::cast<std::int64_t>(call(storage_offset_, tensor)) * bytes_of(view.dtype);
}

std::optional<PlainTensors::PlainTensor> PlainTensors::read(nb::handle tensor) const {
  if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return std::nullopt;
  PyObject* const getter = requires_grad_.ptr();
  const bool is_wanted = is_true(checked(Py_TYPE(getter)->tp_descr_get(getter, tensor.ptr(), nullptr)));
  if ((is_wanted && is_true(call(is_grad_enabled_))) || is_true(call(is_neg_, tensor))) return std::nullopt;
  const std::optional<TensorView> view = exchange_.try_view(tensor);
  if (!view || is_view_of_null(tensor, *view)) return std::nullopt;
  return PlainTensor{*view, is_wanted};
}

std::optional<TensorView> PlainTensors::read_new(nb::handle tensor) const {
  return tensor.type().is(tensor_type_) ? exchange_.try_view(tensor) : std::nullopt;
}

void bind_plain_tensors(nb::module_& module) {
  nb::class_<PlainTensors>(module, "PlainTensors").def(nb::init<const nb::module_&, nb::tuple, nb::tuple>());
}

}  // namespace fusemm::python
