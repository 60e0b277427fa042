// Packed weights. The matrix arrives here exported, and fusemm/_packed.py keeps its library.
#include "fusemm/packed.hpp"

#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "dlpack.hpp"
#include "native_work.hpp"

namespace fusemm::python {

void bind_packed(nb::module_& module) {
  const auto pack = [](Packed* self, nb::handle exported, int axis) {
    const TensorView matrix = import_tensor(exported, nb::str("matrix")).view;
    on_host_threads([&] { new (self) Packed(matrix, axis); });
  };
  nb::class_<Packed>(module, "PackedData")
      .def("__init__", pack)
      .def_prop_ro("dtype", [](const Packed& self) { return to_string(self.dtype()); })
      .def_prop_ro("shape", [](const Packed& self) { return to_tuple(self.shape()); });
}

}  // namespace fusemm::python
