// The operations of the language, as the tracers apply them to values.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "bindings.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/parse.hpp"
#include "ir/vocabulary.hpp"

namespace fusemm::python {
namespace {

/// Tells a type from a string.
struct TypeName {
  DType dtype;
};

std::int64_t to_integer(nb::handle number) {
  std::int64_t integer = 0;
  if (nb::isinstance<nb::int_>(number) && nb::try_cast(number, integer)) return integer;
  throw InvalidArgument(text("{} stands where a 64-bit integer is needed", repr_of(number)));
}

ir::Term list_to_term(const nb::list& items) {
  const auto is_value = [](nb::handle item) { return nb::isinstance<Value>(item); };
  if (std::all_of(items.begin(), items.end(), is_value)) {
    ir::Values values;
    for (const nb::handle item : items) values.push_back(nb::cast<const Value&>(item));
    return values;
  }
  ir::Integers integers;
  for (const nb::handle item : items) integers.push_back(to_integer(item));
  return integers;
}

ir::Term to_term(nb::handle object) {
  if (nb::isinstance<Value>(object)) return nb::cast<const Value&>(object);
  if (nb::isinstance<TypeName>(object)) return nb::cast<TypeName>(object).dtype;
  if (nb::isinstance<nb::list>(object)) return list_to_term(nb::borrow<nb::list>(object));
  if (nb::isinstance<nb::bool_>(object)) return nb::cast<bool>(object);
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (object.is_none()) return ir::None{};
  return to_integer(object);
}

std::vector<ir::Term> to_terms(const nb::list& objects) {
  std::vector<ir::Term> terms;
  for (const nb::handle object : objects) terms.push_back(to_term(object));
  return terms;
}

nb::object apply(std::string_view name, const nb::list& positional, const nb::dict& named) {
  ir::Keywords keywords;
  for (const auto [key, value] : named) keywords.emplace_back(nb::cast<std::string>(key), to_term(value));
  const ir::Outcome outcome = ir::call(name, to_terms(positional), keywords);
  if (const auto* values = std::get_if<ir::Values>(&outcome)) return to_tuple(*values);
  return nb::cast(std::get<Value>(outcome));
}

}  // namespace

void bind_language(nb::module_& module) {
  nb::class_<TypeName>(module, "DType").def("__init__", [](TypeName* self, std::string_view name) {
    new (self) TypeName{parse_dtype(name)};
  });
  nb::class_<Value>(module, "Value")
      .def_prop_ro("dtype", [](const Value& self) { return to_string(self.dtype()); })
      .def_prop_ro("shape", [](const Value& self) { return to_tuple(self.shape()); })
      .def_prop_ro("is_weak", &ir::is_weak)
      .def("__repr__", [](const Value& self) {
        if (ir::is_weak(self)) return std::string("<run-time scalar>");
        return text("<traced {} {}>", to_string(self.dtype()), to_string(self.shape()));
      });
  nb::class_<ir::Builder>(module, "Builder")
      .def("__init__",
           [](ir::Builder* self, const Options& options) { new (self) ir::Builder(options.batch_invariant); })
      .def("scalar", &ir::Builder::scalar)
      .def("tensor", [](ir::Builder& self, const std::string& name, TypeName type, const nb::list& shape) {
        return self.tensor(name, type.dtype, to_dims(shape));
      });
  nb::class_<ir::ParsedProgram>(module, "ParsedProgram")
      .def(nb::init<std::string_view>())
      .def_prop_ro("argument_names",
                   [](const ir::ParsedProgram& self) { return to_tuple(self.argument_names()); })
      .def("evaluate", [](const ir::ParsedProgram& self, const nb::list& arguments) {
        return to_tuple(self.evaluate(to_terms(arguments)));
      });
  module.def("apply", &apply);
  module.def("assign", [](const Value& x, const nb::callable& view, const Value& values) {
    return assign(
        x, [&](const Value& whole) { return nb::cast<Value>(view(whole)); }, values);
  });
  module.def("parts_of_update", [](const Value& value) -> nb::object {
    const ir::Expression& update = ir::inside(value);
    if (update.node.op != ir::Op::update) return nb::none();
    return nb::make_tuple(update.operands[1]->node.attributes[0], update.operand(0));
  });
  module.def("is_known", &ir::is_known);
}

}  // namespace fusemm::python
