// Options and configs.
#include "fusemm/options.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <vector>

#include "api/backends.hpp"
#include "bindings.hpp"
#include "conversions.hpp"
#include "core/config_fields.hpp"
#include "core/config_text.hpp"
#include "core/text.hpp"
#include "fusemm/plan.hpp"

namespace fusemm::python {
namespace {

using python::convert;

void convert(std::string_view name, nb::handle value, Mainloop& field) {
  field = parse_mainloop(converted<std::string>(name, value));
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
      convert(name, fields[name], (config.*member).emplace());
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

void convert(std::string_view name, nb::handle value, Config& field) {
  if (nb::isinstance<Tiling>(value)) {
    field.tiling = nb::cast<Tiling>(value);
  } else if (!nb::try_cast(value, field)) {
    refuse(name, value, "a fusemm.Config or a fusemm.Tiling");
  }
}

Options make_options(const nb::dict& given) {
  Options options;
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string>(key);
    find_name("option", name, kOptionNames);
    if (value.is_none()) continue;
    if (name == "precision") options.precision = parse_precision(converted<std::string>(name, value));
    if (name == "strategy") options.strategy = parse_strategy(converted<std::string>(name, value));
    if (name == "level") convert(name, value, options.level);
    if (name == "config") convert(name, value, options.config);
    if (name == "backend") options.backend = parse_backend(converted<std::string>(name, value));
    if (name == "platform") convert(name, value, options.platform);
    if (name == "max_sms") convert(name, value, options.max_sms);
    if (name == "chunk_rows") convert(name, value, options.chunk_rows);
    if (name == "batch_invariant") convert(name, value, options.batch_invariant);
    if (name == "rounds_intermediates") convert(name, value, options.rounds_intermediates);
  }
  return api::resolve(options);
}

}  // namespace

void bind_options(nb::module_& module) {
  bind_config(module);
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
}

}  // namespace fusemm::python
