// The module itself: errors, options and plans.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "api/backends.hpp"
#include "bindings.hpp"
#include "core/config_fields.hpp"
#include "core/config_text.hpp"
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

[[noreturn]] void refuse(std::string_view name, nb::handle value, std::string_view wanted) {
  throw InvalidArgument(text("{} is {}, but it must be {}", name, repr_of(value), wanted));
}

void read(std::string_view name, nb::handle value, bool& field) {
  if (!nb::try_cast(value, field, false)) refuse(name, value, "True or False");
}

void read(std::string_view name, nb::handle value, int& field) {
  const bool is_integer = PyIndex_Check(value.ptr()) != 0 && !PyBool_Check(value.ptr());
  if (!is_integer || !nb::try_cast(value, field)) refuse(name, value, "a 32-bit int");
}

void read(std::string_view name, nb::handle value, std::string& field) {
  if (!nb::try_cast(value, field)) refuse(name, value, "a str");
}

std::string read_name(std::string_view name, nb::handle value) {
  std::string field;
  read(name, value, field);
  return field;
}

void read(std::string_view name, nb::handle value, Mainloop& field) {
  field = parse_mainloop(read_name(name, value));
}

template <std::size_t kCount>
void read(std::string_view name, nb::handle value, std::array<int, kCount>& field) {
  const bool is_sequence = nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
  if (!is_sequence || nb::len(value) != kCount) refuse(name, value, text("a tuple of {} ints", kCount));
  for (std::size_t index = 0; index < kCount; ++index) {
    read(text("{}[{}]", name, index), value[index], field[index]);
  }
}

template <class Field>
nb::object to_python(const std::optional<Field>& field) {
  if (!field) return nb::none();
  if constexpr (std::is_same_v<Field, Mainloop>) {
    return nb::cast(to_string(*field));
  } else if constexpr (std::is_class_v<Field>) {
    return to_tuple(*field);
  } else {
    return nb::cast(*field);
  }
}

Config make_config(const nb::dict& fields) {
  Config config;
  std::vector<std::string_view> names;
  for_each_config_field([&](const char* name, auto member) {
    names.emplace_back(name);
    if (fields.contains(name) && !fields[name].is_none())
      read(name, fields[name], (config.*member).emplace());
  });
  for (const nb::handle name : fields.keys()) find_name("config field", nb::cast<std::string>(name), names);
  return config;
}

nb::dict fields_of(const Config& config) {
  nb::dict fields;
  for_each_config_field([&](const char* name, auto member) {
    if (config.*member) fields[name] = to_python(config.*member);
  });
  return fields;
}

std::string spell_config(const Config& config) {
  const auto spell_field = [](nb::handle item) {
    return text("{}={}", nb::cast<std::string>(item[0]), repr_of(item[1]));
  };
  return "Config(" + join(fields_of(config).items(), ", ", spell_field) + ")";
}

void bind_config(nb::module_& module) {
  nb::class_<Config> type(module, "Config", "The free choices of a product. The planner fills in the rest.");
  type.def("__init__", [](Config* self, const nb::kwargs& fields) { new (self) Config(make_config(fields)); })
      .def(
          "__eq__", [](const Config& a, const Config& b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](const Config& self) { return nb::hash(nb::cast(to_string(self))); })
      .def("__repr__", &spell_config)
      .def("__getstate__", [](const Config& self) { return nb::make_tuple(fields_of(self)); })
      .def("__setstate__", [](Config* self, const nb::tuple& state) {
        new (self) Config(make_config(nb::cast<nb::dict>(state[0])));
      });
  for_each_config_field([&](const char* name, auto member) {
    type.def_prop_ro(name, [member](const Config& self) { return to_python(self.*member); });
  });
}

void read(std::string_view name, nb::handle value, Config& field) {
  if (nb::isinstance<Tiling>(value)) {
    field.tiling = nb::cast<Tiling>(value);
  } else if (!nb::try_cast(value, field)) {
    refuse(name, value, "a fusemm.Config or a fusemm.Tiling");
  }
}

nb::object config_of(const Plan& plan) {
  return plan.config.tiling ? nb::cast(Tiling(*plan.config.tiling)) : nb::cast(Config(plan.config));
}

Options make_options(const nb::dict& given) {
  Options options;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string>(key);
    find_name("option", name, kOptionNames);
    if (value.is_none()) continue;
    if (name == "precision") options.precision = parse_precision(read_name(name, value));
    if (name == "strategy") options.strategy = parse_strategy(read_name(name, value));
    if (name == "level") read(name, value, options.level);
    if (name == "config") read(name, value, options.config);
    if (name == "backend") options.backend = parse_backend(read_name(name, value));
    if (name == "platform") read(name, value, options.platform);
    if (name == "max_sms") read(name, value, options.max_sms);
    if (name == "chunk_rows") read(name, value, options.chunk_rows);
    if (name == "batch_invariant") read(name, value, options.batch_invariant);
    if (name == "rounds_intermediates") read(name, value, options.rounds_intermediates);
  }
  return api::resolve(options);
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
  bind_config(module);
  bind_tiling(module);
  bind_plan(module);
  for (const char* name : {"Error", "InvalidArgument", "Unsupported", "LaunchError", "Config", "Plan"}) {
    module.attr(name).attr("__module__") = "fusemm";
  }
  nb::class_<Options>(module, "ResolvedOptions").def("__init__", [](Options* self, const nb::dict& given) {
    new (self) Options(make_options(given));
  });
  module.def(
      "configs",
      [](const std::string& dtype, int level) {
        nb::list listed;
        for (const Config& config : configs(parse_dtype(dtype), level)) listed.append(config);
        return listed;
      },
      nb::arg("dtype"), nb::arg("level") = 3,
      "The catalogue of the mma loop for f16, bf16 or f32, up to a level.");
  module.def("stats", &counts, "Counters for this process.");
  module.def("search_for_nvrtc_in", &cuda::search_for_nvrtc_in, nb::call_guard<nb::gil_scoped_release>());
  module.attr("VERSION") = FUSEMM_VERSION;
  bind_tracing(module);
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
