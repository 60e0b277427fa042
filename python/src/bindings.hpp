// The parts of the extension module. fusemm/_native.pyi describes what they define. They keep to Python's
// limited API, so that one wheel serves every version from 3.12 on.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "fusemm/tensor.hpp"

namespace fusemm::python {

namespace nb = nanobind;

void bind_options(nb::module_& module);
void bind_language(nb::module_& module);
void bind_tiling(nb::module_& module);
void bind_native_work(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_plain_tensors(nb::module_& module);
void bind_packed(nb::module_& module);
void bind_quantized(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_graphs(nb::module_& module);
void bind_guards(nb::module_& module);

template <class Range>
nb::tuple to_tuple(const Range& items) {
  nb::list list;
  for (const auto& item : items) list.append(item);
  return nb::tuple(list);
}

inline Dims to_dims(nb::handle integers) {
  Dims dims;
  for (const nb::handle integer : integers) dims.push_back(nb::cast<std::int64_t>(integer));
  return dims;
}

/// Python names a device by a GPU's index, or by None for the host.
inline Device device_at(std::optional<int> gpu) { return gpu ? Device::cuda(*gpu) : Device::cpu(); }

/// A name that is never freed, for quick look-ups.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// Owns what a function of Python's has returned, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// For calls that are made on every run, where nanobind's operator() would take longer than the callee.
inline nb::object call(nb::handle function) { return checked(PyObject_CallNoArgs(function.ptr())); }
inline nb::object call(nb::handle function, nb::handle argument) {
  PyObject* const only = argument.ptr();
  return checked(PyObject_Vectorcall(function.ptr(), &only, 1, nullptr));
}

/// A descriptor of a native class, which takes less time to call than to find.
class NativeField {
 public:
  NativeField(nb::handle type, nb::handle name)
      : descriptor_(type.attr("__dict__")[name]),
        get_(reinterpret_cast<descrgetfunc>(nb::type_get_slot(descriptor_.type(), Py_tp_descr_get))) {}

  /// A new reference, or null on an error.
  [[nodiscard]] PyObject* of(nb::handle owner) const { return get_(descriptor_.ptr(), owner.ptr(), nullptr); }

 private:
  nb::object descriptor_;
  descrgetfunc get_;
};

/// For messages.
inline std::string repr_of(nb::handle object) { return nb::repr(object).c_str(); }

}  // namespace fusemm::python
