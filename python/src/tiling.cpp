// The tiling record of an NPU.
#include "fusemm/tiling.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "conversions.hpp"
#include "core/text.hpp"

namespace fusemm::python {
namespace {

Tiling make_tiling(const nb::kwargs& given) {
  const auto count = [&](const char* name) { return converted<std::int64_t>(name, given[name]); };
  const auto limit = [&](const char* name) {
    return given[name].is_none() ? std::nullopt : std::optional(count(name));
  };
  const auto flag = [&](const char* name) { return converted<bool>(name, given[name]); };
  const auto word = [&](const char* name) { return converted<std::string>(name, given[name]); };
  TilingOptions options{.cores = limit("cores"),
                        .dtype = parse_dtype(word("dtype")),
                        .trans_a = flag("trans_a"),
                        .trans_b = flag("trans_b"),
                        .bias = flag("bias"),
                        .l1_bytes = limit("l1_bytes"),
                        .l0a_bytes = limit("l0a_bytes"),
                        .l0b_bytes = limit("l0b_bytes"),
                        .l0c_bytes = limit("l0c_bytes")};
  if (!given["base_shape"].is_none())
    convert("base_shape", given["base_shape"], options.base_shape.emplace());
  return tiling(count("m"), count("n"), count("k"), word("platform"), options);
}

}  // namespace

void bind_tiling(nb::module_& module) {
  nb::class_<Tiling> type(module, "Tiling",
                          "How an NPU's cube cores share out a product. It serves as a config.");
  const auto as_tuple = [](auto member) {
    return [member](const Tiling& self) { return to_tuple(self.*member); };
  };
  type.def_prop_ro("shape", as_tuple(&Tiling::shape))
      .def_ro("used_cores", &Tiling::used_cores)
      .def_prop_ro("core_shape", as_tuple(&Tiling::core_shape))
      .def_prop_ro("base_shape", as_tuple(&Tiling::base_shape))
      .def_prop_ro("steps", as_tuple(&Tiling::steps))
      .def_prop_ro("depths", as_tuple(&Tiling::depths))
      .def_prop_ro("l0_buffers", as_tuple(&Tiling::l0_buffers))
      .def_prop_ro(
          "order",
          [](const Tiling& self) { return self.order == TilingOrder::m_first ? "m_first" : "n_first"; })
      .def_ro("bias", &Tiling::bias)
      .def("to_json", &to_json, "The record under the field names of the vendor's TCubeTiling.")
      .def_static("from_json", &parse_tiling, "The reverse of to_json.")
      .def(
          "__eq__", [](const Tiling& a, const Tiling& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Tiling& self) { return nb::hash(nb::cast(to_string(self))); })
      .def("__repr__", [](const Tiling& self) { return text("Tiling({})", to_string(self)); })
      .def("__getstate__", &to_json)
      .def("__setstate__",
           [](Tiling* self, std::string_view json) { new (self) Tiling(parse_tiling(json)); });
  type.attr("__module__") = "fusemm";
  module.def("tiling", &make_tiling);
}

}  // namespace fusemm::python
