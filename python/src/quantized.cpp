// Quantized tensors. Tensors arrive here exported, and fusemm/_quantized.py keeps their libraries.
#include "quantization/quantized.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "dlpack.hpp"
#include "native_work.hpp"

namespace fusemm::python {
namespace {

using GpuIndex = std::optional<int>;

TensorView view_of(nb::handle exported, const char* label) {
  return import_tensor(exported, nb::str(label)).view;
}

/// `memory` has a `stream`, and an `allocate(bytes)` that gives GPU memory, exported.
MemoryOptions options_of(nb::handle memory) {
  const auto allocate = [memory](std::size_t bytes, Device device) {
    if (device.kind == Device::Kind::cpu)
      return quantization::allocate(static_cast<std::int64_t>(bytes), device, {});
    const nb::gil_scoped_acquire held;
    const nb::object exported = memory.attr("allocate")(bytes);
    return owned_by(exported, view_of(exported, "new memory").data);
  };
  return {to_stream(memory.attr("stream")), allocate};
}

template <class Work>
auto with_memory(nb::handle memory, Work work) {
  const MemoryOptions options = options_of(memory);
  return on_host_threads([&] { return work(options); });
}

Quantized quantize_tensor(nb::handle tensor, std::string_view type, std::string_view block,
                          std::string_view scale_type, nb::handle memory) {
  const TensorView view = view_of(tensor, "tensor");
  return with_memory(memory, [&](const MemoryOptions& options) {
    return quantize(view, parse_code_type(type), parse_block_shape(block), parse_scale_type(scale_type),
                    options);
  });
}

Quantized wrap_parts(nb::handle data, nb::handle scales, std::string_view type, std::string_view block,
                     const std::vector<std::int64_t>& shape, std::string_view dtype,
                     const nb::tuple& zero_points, std::optional<double> tensor_scale,
                     const nb::tuple& column_order, nb::handle memory) {
  QuantizedParts parts{view_of(data, "data"), view_of(scales, "scales"),
                       parse_code_type(type), parse_block_shape(block),
                       Dims(shape),           parse_dtype(dtype)};
  for (const nb::handle points : zero_points) parts.zero_points = view_of(points, "zero_points");
  parts.tensor_scale = tensor_scale;
  for (const nb::handle order : column_order) parts.column_order = view_of(order, "column_order");
  return with_memory(memory, [&](const MemoryOptions& options) { return Quantized(parts, options); });
}

void dequantize_into(const Quantized& quantized, nb::handle out, nb::handle memory) {
  const TensorView view = view_of(out, "the result");
  with_memory(memory, [&](const MemoryOptions& options) { dequantize(quantized, view, {options.stream}); });
}

Quantized copy_to(const Quantized& quantized, GpuIndex gpu, nb::handle memory) {
  return with_memory(memory,
                     [&](const MemoryOptions& options) { return quantized.to(device_at(gpu), options); });
}

void save_all(const nb::bytes& path, const nb::dict& given, bool force) {
  NamedQuantized tensors;
  for (const auto [name, held] : given)
    tensors.emplace(nb::cast<std::string>(name), nb::cast<const Quantized&>(held));
  const std::string name(path.c_str(), path.size());
  on_host_threads([&] { save_quantized(name, tensors, nullptr, force); });
}

template <auto kLoad>
nb::dict load_all(const nb::bytes& path, GpuIndex gpu, nb::handle memory) {
  const std::string name(path.c_str(), path.size());
  const NamedQuantized loaded =
      with_memory(memory, [&](const MemoryOptions& options) { return kLoad(name, device_at(gpu), options); });
  nb::dict tensors;
  for (const auto& [key, quantized] : loaded) tensors[nb::cast(key)] = quantized;
  return tensors;
}

}  // namespace

void bind_quantized(nb::module_& module) {
  nb::class_<Quantized>(module, "QuantizedData")
      .def_prop_ro("type", [](const Quantized& self) { return to_string(self.type()); })
      .def_prop_ro("block", [](const Quantized& self) { return to_string(self.block()); })
      .def_prop_ro("scale_type", [](const Quantized& self) { return to_string(self.scale_type()); })
      .def_prop_ro("dtype", [](const Quantized& self) { return to_string(self.dtype()); })
      .def_prop_ro("shape", [](const Quantized& self) { return to_tuple(self.shape()); })
      .def_prop_ro("gpu",
                   [](const Quantized& self) {
                     return self.device() == Device::cpu() ? GpuIndex() : self.device().index;
                   })
      .def_prop_ro("bytes", &Quantized::bytes)
      .def("transposed", &Quantized::transposed)
      .def("to", &copy_to)
      .def("dequantize", &dequantize_into);
  module.def("quantize", &quantize_tensor);
  module.def("wrap_quantized", &wrap_parts);
  module.def("save_quantized", &save_all);
  module.def("load_quantized", &load_all<load_quantized>);
  module.def("load_compressed_tensors", &load_all<load_compressed_tensors>);
  module.def("gpu_of", [](nb::handle exported, nb::handle label) {
    const Device device = import_tensor(exported, label).view.device;
    return device.kind == Device::Kind::cpu ? GpuIndex() : device.index;
  });
}

}  // namespace fusemm::python
