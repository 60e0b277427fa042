// Quantized tensors. Tensors arrive here exported, and fusemm/_quantized.py keeps their libraries.
#include "quantization/quantized.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "api/cache.hpp"
#include "api/memory.hpp"
#include "bindings.hpp"
#include "core/text.hpp"
#include "dlpack.hpp"
#include "fusemm/error.hpp"
#include "ir/expression.hpp"
#include "ir/quantizing.hpp"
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
    if (device.kind == Device::Kind::cpu) return api::allocate(static_cast<std::int64_t>(bytes), device, {});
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

/// Equal for two tensors if the memory of one can stand for that of the other.
std::string form_of(const Quantized& quantized) {
  api::Key key;
  key.add(quantized.state()->form);
  key.add(static_cast<std::int64_t>(quantized.dtype()));
  return nb::cast<std::string>(nb::bytes(key.bytes().data(), key.bytes().size()).attr("hex")());
}

/// All its memory, for DLPack. `owner` must keep that alive.
nb::ndarray<nb::array_api, std::uint8_t> export_memory(const Quantized& quantized, nb::handle owner) {
  const Device device = quantized.device();
  const int kind = device.kind == Device::Kind::cpu ? kDLCPU : kDLCUDA;
  return {quantized.state()->memory.get(),
          {quantized.bytes()},
          owner,
          {},
          nb::dtype<std::uint8_t>(),
          kind,
          device.index};
}

/// The form alone. It is of use only to view_as().
Quantized blank_of(const Quantized& quantized) {
  Quantized::State state = *quantized.state();
  state.memory = nullptr;
  state.lease = nullptr;
  return Quantized(std::make_shared<const Quantized::State>(std::move(state)));
}

/// Over a copy of what export_memory() gave for a tensor of this form.
Quantized view_as(const Quantized& like, nb::handle exported, nb::handle memory) {
  const TensorView bytes = view_of(exported, "the memory of a Quantized");
  const Dims shape{static_cast<std::int64_t>(like.bytes())};
  if (bytes.dtype != DType::u8 || bytes.shape != shape || bytes.strides[0] != 1) {
    throw InvalidArgument(text("the memory of a Quantized is {} {}, but it must be contiguous uint8 {}",
                               to_string(bytes.dtype), to_string(bytes.shape), to_string(shape)));
  }
  Quantized::State state = *like.state();
  state.device = bytes.device;
  state.memory = owned_by(exported, bytes.data);
  return with_memory(memory, [&](const MemoryOptions& options) {
    return Quantized(quantization::publish(state, options.stream));
  });
}

/// If quantize() has made the value, transposed or not: its memory as a result, and a blank of its form.
nb::object quantized_result(const Value& value, GpuIndex gpu) {
  const bool is_transposed = ir::inside(value).node.op == ir::Op::permute;
  const Value made = is_transposed ? transpose(value) : value;
  const ir::Node& node = ir::inside(made).node;
  if (!ir::is_quantized_as(node, ir::QuantizedAs::tensor)) return nb::none();
  Quantized::State blank{ir::form_of(node, node.shape), node.dtype, device_at(gpu)};
  blank.form.transposed = is_transposed;
  return nb::make_tuple(ir::as_result(made),
                        Quantized(std::make_shared<const Quantized::State>(std::move(blank))));
}

Quantized acting_as(const Quantized& quantized, std::string_view dtype) {
  Quantized::State state = *quantized.state();
  state.dtype = parse_dtype(dtype);
  quantization::check_form(state.form, state.dtype);
  return Quantized(std::make_shared<const Quantized::State>(std::move(state)));
}

/// `allocate(name, dtype, shape)` gives a row-major tensor on the host for each part, exported.
void write_parts(const Quantized& quantized, nb::handle allocate, nb::handle memory) {
  const auto parts = with_memory(memory, [&](const MemoryOptions& options) {
    return quantization::parts_of(quantized, options.stream);
  });
  for (const auto& [name, part] : parts) {
    const nb::object exported = allocate(name, to_string(part.dtype), to_tuple(part.shape));
    std::ranges::copy(part.bytes, static_cast<char*>(view_of(exported, "a part").data));
  }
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
      .def_prop_ro("is_transposed", [](const Quantized& self) { return self.state()->form.transposed; })
      .def_prop_ro("form", &form_of)
      .def_prop_ro(
          "address",
          [](const Quantized& self) { return reinterpret_cast<std::uintptr_t>(self.state()->at(0)); })
      .def("export", &export_memory)
      .def("write_parts", &write_parts)
      .def("blank", &blank_of)
      .def("over", &view_as)
      .def("acting_as", &acting_as)
      .def("transposed", &Quantized::transposed)
      .def("to", &copy_to)
      .def("dequantize", &dequantize_into);
  module.def("quantize", &quantize_tensor);
  module.def("quantized_result", &quantized_result, nb::arg(), nb::arg().none());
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
