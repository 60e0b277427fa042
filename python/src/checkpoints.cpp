// Checkpoints. fusemm/_checkpoints.py makes the tensors, in the user's library.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "dlpack.hpp"
#include "fusemm/checkpoint.hpp"
#include "native_work.hpp"

namespace fusemm::python {
namespace {

void open_checkpoint(Checkpoint* self, const nb::bytes& path) {
  const std::string folder(path.c_str(), path.size());
  new (self) Checkpoint(without_gil([&] { return Checkpoint(folder); }));
}

Quantized read_quantized(const Checkpoint& checkpoint, const std::string& name) {
  return std::get<Quantized>(on_host_threads([&] { return checkpoint.read(name); }));
}

/// `out` is new, and has the tensor's type and shape.
void read_plain(const Checkpoint& checkpoint, const std::string& name, nb::handle out, nb::handle stream) {
  const TensorView view = import_tensor(out, nb::str("new memory")).view;
  const MemoryOptions memory{
      to_stream(stream), [&](std::size_t, Device) { return std::shared_ptr<void>(view.data, [](void*) {}); }};
  without_gil([&] { return checkpoint.read(name, view.device, memory); });
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  nb::class_<Checkpoint>(module, "CheckpointData")
      .def("__init__", &open_checkpoint)
      .def_prop_ro("names", &Checkpoint::names)
      .def("is_quantized", &Checkpoint::is_quantized)
      .def("shape",
           [](const Checkpoint& self, const std::string& name) { return to_tuple(self.shape(name)); })
      .def("dtype",
           [](const Checkpoint& self, const std::string& name) { return to_string(self.dtype(name)); })
      .def("read_quantized", &read_quantized)
      .def("read_plain", &read_plain);
}

}  // namespace fusemm::python
