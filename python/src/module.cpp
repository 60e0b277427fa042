// The module itself: errors, plans and counters.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/plan.hpp"
#include "gpu/cuda/nvrtc.hpp"

namespace fusemm::python {
namespace {

void bind_errors(nb::module_& module) {
  const nb::object error = nb::exception<Error>(module, "Error");
  const nb::exception<InvalidArgument> invalid(module, "InvalidArgument",
                                               nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  const nb::exception<Unsupported> unsupported(module, "Unsupported", error);
  const nb::exception<LaunchError> failed(module, "LaunchError", error);
}

nb::object config_of(const Plan& plan) {
  return plan.config.tiling ? nb::cast(Tiling(*plan.config.tiling)) : nb::cast(Config(plan.config));
}

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan", "What a call would do. str() says what was chosen and rejected, and why.")
      .def(nb::init<const Plan&>())
      .def_ro("launches", &Plan::launches)
      .def_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_prop_ro("config", &config_of)
      .def_ro("source", &Plan::source)
      // The package overrides these two for a call that records gradients.
      .def_prop_ro("saved", [](const Plan&) { return nb::dict(); })
      .def_prop_ro("backward", [](const Plan&) { return nb::none(); })
      .def("__str__", [](const Plan& self) { return self.report; })
      .def("__repr__", [](const Plan& self) {
        return text("Plan(launches={}, workspace_bytes={}, config={})", self.launches, self.workspace_bytes,
                    repr_of(config_of(self)));
      });
}

nb::dict counts() {
  const Stats now = stats();
  nb::dict counts;
  counts["compiles"] = now.compiles;
  counts["cache_hits"] = now.cache_hits;
  counts["tunings"] = now.tunings;
  return counts;
}

void bind_module(nb::module_& module) {
  // Python need not free everything at exit, and our users could do nothing about a warning.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_options(module);
  bind_tiling(module);
  bind_plan(module);
  for (const char* name : {"Error", "InvalidArgument", "Unsupported", "LaunchError", "Config", "Plan"}) {
    module.attr(name).attr("__module__") = "fusemm";
  }
  module.def("stats", &counts, "Counters for this process.");
  module.def("search_for_nvrtc_in", &cuda::search_for_nvrtc_in, nb::call_guard<nb::gil_scoped_release>());
  module.attr("VERSION") = FUSEMM_VERSION;
  bind_language(module);
  bind_native_work(module);
  bind_calls(module);
  bind_plain_tensors(module);
  bind_packed(module);
  bind_quantized(module);
  bind_checkpoints(module);
  bind_graphs(module);
  bind_guards(module);
}

}  // namespace
}  // namespace fusemm::python

NB_MODULE(_native, module) { fusemm::python::bind_module(module); }
