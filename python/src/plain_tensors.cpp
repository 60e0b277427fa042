#include "plain_tensors.hpp"

#include <algorithm>

#include "core/dtype.hpp"

namespace fusemm::python {
namespace {

bool is_true(const nb::object& answer) { return answer.ptr() == Py_True; }

}  // namespace

PlainTensors::PlainTensors(const nb::module_& torch, const nb::tuple& settings, const nb::tuple& modes)
    : tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      forward_ad_(torch.attr("autograd").attr("forward_ad").attr("__dict__")),
      requires_grad_(torch.attr("_C").attr("TensorBase"), interned("requires_grad")),
      is_neg_(tensor_type_.attr("is_neg")),
      storage_offset_(tensor_type_.attr("storage_offset")),
      exchange_(tensor_type_) {
  for (const nb::handle setting : settings) settings_.push_back(nb::borrow(setting));
  for (const nb::handle mode : modes) modes_.push_back({mode[0], mode[1]});
}

nb::tuple PlainTensors::settings(nb::handle gpu) const {
  nb::tuple_builder values(settings_.size() + modes_.size());
  for (const nb::handle setting : settings_) values.put(call(setting));
  for (const Mode& mode : modes_)
    values.put(is_true(call(mode.is_on)) ? call(mode.describe, gpu) : nb::none());
  return values.commit();
}

bool PlainTensors::add_settings(api::Key& key) const {
  for (const nb::handle setting : settings_) key.add(reinterpret_cast<std::intptr_t>(call(setting).ptr()));
  return std::ranges::none_of(modes_, [](const Mode& mode) { return is_true(call(mode.is_on)); });
}

bool PlainTensors::has_tangents() const {
  static const nb::handle level = interned("_current_level");
  return nb::cast<int>(forward_ad_[level]) >= 0;
}

/// Freed storage is at null, so the address of a view of it equals the view's offset. Most real addresses are
/// too high to be an offset, which saves asking for it.
bool PlainTensors::is_view_of_null(nb::handle tensor, const TensorView& view) const {
  constexpr std::intptr_t kLargestOffset = std::intptr_t{1} << 42;
  const auto address = reinterpret_cast<std::intptr_t>(view.data);
  return address < kLargestOffset &&
         address == nb::cast<std::int64_t>(call(storage_offset_, tensor)) * bytes_of(view.dtype);
}

std::optional<PlainTensors::PlainTensor> PlainTensors::read(nb::handle tensor) const {
  if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return std::nullopt;
  const bool is_wanted = is_true(checked(requires_grad_.of(tensor)));
  if ((is_wanted && is_true(call(is_grad_enabled_))) || is_true(call(is_neg_, tensor))) return std::nullopt;
  const std::optional<TensorView> view = exchange_.try_view(tensor);
  if (!view || is_view_of_null(tensor, *view)) return std::nullopt;
  return PlainTensor{*view, is_wanted};
}

std::optional<TensorView> PlainTensors::read_new(nb::handle tensor) const {
  return tensor.type().is(tensor_type_) ? exchange_.try_view(tensor) : std::nullopt;
}

void bind_plain_tensors(nb::module_& module) {
  nb::class_<PlainTensors>(module, "PlainTensors")
      .def(nb::init<const nb::module_&, const nb::tuple&, const nb::tuple&>())
      .def("settings", &PlainTensors::settings, nb::arg().none());
}

}  // namespace fusemm::python
