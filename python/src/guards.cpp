#include "guards.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <utility>
#include <vector>

#include "api/small_vector.hpp"

namespace fusemm::python {
namespace {

// Numbered as Load and Check are in guards.py.
enum class Load : std::uint8_t {
  root,
  fixed,
  item,
  index,
  attribute,
  class_attribute,
  length,
  call,
  distinct,
};
enum class Check : std::uint8_t { any, equal, is, is_referent, type_is_referent, is_step };

Py_ssize_t number_in(nb::handle integer) { return PyLong_AsSsize_t(integer.ptr()); }

nb::handle function_type() {
  static const nb::handle type = nb::object(nb::module_::import_("types").attr("FunctionType")).release();
  return type;
}

/// Most steps that load an attribute load one of these, of a function.
std::optional<NativeField> function_field(nb::handle name) {
  for (const char* field : {"__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"}) {
    if (name.equal(nb::str(field))) return NativeField(function_type(), name);
  }
  return std::nullopt;
}

/// A Step of guards.py, which keeps its objects alive.
struct GuardStep {
  explicit GuardStep(const nb::tuple& fields)
      : load(static_cast<Load>(nb::cast<int>(fields[0]))),
        source(nb::cast<Py_ssize_t>(fields[1])),
        argument(nb::object(fields[2]).ptr()),
        check(static_cast<Check>(nb::cast<int>(fields[3]))),
        expected(nb::object(fields[4]).ptr()),
        field(load == Load::attribute ? function_field(argument) : std::nullopt) {}

  Load load;
  Py_ssize_t source;
  PyObject* argument;
  Check check;
  PyObject* expected;
  std::optional<NativeField> field;
};

/// Taking the tuples apart at each call would take as long as their checks.
struct DecodedSteps {
  explicit DecodedSteps(nb::tuple given) : steps(std::move(given)) {
    for (const nb::handle step : steps) decoded.emplace_back(nb::cast<nb::tuple>(step));
  }

  /// Steps hold the globals of a function, which may hold them in turn, so the collector must see them.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<DecodedSteps>(self)->steps.ptr());
    return 0;
  }

  nb::tuple steps;
  std::vector<GuardStep> decoded;
};

nb::handle missing() {
  static const nb::handle sentinel = nb::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type))().release();
  return sentinel;
}

/// An error means that something has changed, and the function will meet it itself. An interrupt does not.
void drop_error() {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
}

nb::object attribute_of(PyObject* owner, PyObject* name) {
  if (PyObject* const found = PyObject_GetAttr(owner, name)) return nb::steal(found);
  // An empty cell raises the second.
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0 && PyErr_ExceptionMatches(PyExc_ValueError) == 0)
    return {};
  PyErr_Clear();
  return nb::borrow(missing());
}

nb::object element_of(PyObject* sequence, Py_ssize_t index) {
  return nb::borrow(PyList_Check(sequence) ? PyList_GetItem(sequence, index)
                                           : PyTuple_GetItem(sequence, index));
}

std::uint64_t bits_of_number(PyObject* number) {
  return std::bit_cast<std::uint64_t>(PyFloat_AsDouble(number));
}

/// Stricter than ==, by which 1 is True and 0.0 is -0.0.
bool are_equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) return bits_of_number(a) == bits_of_number(b);
  if (PyTuple_Check(a)) {
    const Py_ssize_t size = PyTuple_Size(a);
    bool is_equal = size == PyTuple_Size(b);
    for (Py_ssize_t index = 0; is_equal && index < size; ++index)
      is_equal = are_equal(PyTuple_GetItem(a, index), PyTuple_GetItem(b, index));
    return is_equal;
  }
  const int answer = PyObject_RichCompareBool(a, b, Py_EQ);
  if (answer < 0) drop_error();
  // NumPy's scalars have signed zeros too, and show their bits.
  if (answer == 1 && !PyBytes_Check(a) && PyObject_CheckBuffer(a) != 0)
    return nb::steal(PyBytes_FromObject(a)).equal(nb::steal(PyBytes_FromObject(b)));
  return answer == 1;
}

/// A class's own members, for as long as the class lives. The limited API gives only a slow view of those of
/// a static class, which is immutable and never freed, so they are copied once.
PyObject* members_of(nb::handle type) {
  if (const nb::dict members = nb::type_dict(type); members.is_valid()) return members.ptr();
  static std::vector<std::pair<nb::handle, nb::handle>> copies;
  for (const auto& [known, members] : copies) {
    if (known.is(type)) return members.ptr();
  }
  const nb::handle members = type.attr("__dict__").attr("copy")().release();
  return copies.emplace_back(type, members).second.ptr();
}

nb::tuple bases_of(nb::handle type) {
  // Never destroyed, since Python has ended by then.
  static const auto* const order =
      new NativeField(reinterpret_cast<PyObject*>(&PyType_Type), interned("__mro__"));
  return nb::cast<nb::tuple>(checked(order->of(type)));
}

/// Finds attributes of one class. In the limited API, nb::type_lookup takes longer than the rest of the
/// guards.
class ClassAttributes {
 public:
  explicit ClassAttributes(nb::handle type) : type_(type), bases_(bases_of(type)) {
    for (const nb::handle base : bases_) members_.push_back(members_of(base));
  }

  [[nodiscard]] bool are_of(nb::handle type) const { return type_.is(type); }

  /// As it stands in the class or a base, or missing().
  [[nodiscard]] nb::object find(nb::handle name) const {
    for (PyObject* const members : members_.span()) {
      if (PyObject* const found = PyDict_GetItemWithError(members, name.ptr())) return nb::borrow(found);
    }
    return nb::borrow(missing());
  }

 private:
  nb::handle type_;
  nb::tuple bases_;
  api::SmallVector<PyObject*, 8> members_;  ///< By base.
};

class Reader {
 public:
  Reader(nb::handle function, const nb::tuple& arguments, std::size_t steps)
      : function_(function), arguments_(arguments) {
    values_.reserve(steps);
  }

  bool passes(const GuardStep& step) {
    PyObject* const value = values_.emplace_back(load(step)).ptr();
    if (value != nullptr) return holds(step, value);
    drop_error();
    return false;
  }

  [[nodiscard]] PyObject* value_of(nb::handle step) const { return values_.at(number_in(step)).ptr(); }

 private:
  /// Null on an error.
  [[nodiscard]] nb::object load(const GuardStep& step) {
    PyObject* const source = step.source < 0 ? nullptr : values_.at(step.source).ptr();
    switch (step.load) {
      case Load::root: {
        const Py_ssize_t index = number_in(step.argument);
        return nb::borrow(index == 0 ? function_.ptr() : PyTuple_GetItem(arguments_.ptr(), index - 1));
      }
      case Load::fixed: return nb::borrow(step.argument);
      case Load::item: {
        PyObject* const found = PyDict_GetItemWithError(source, step.argument);
        if (found != nullptr) return nb::borrow(found);
        return PyErr_Occurred() != nullptr ? nb::object() : nb::borrow(missing());
      }
      case Load::index: return element_of(source, number_in(step.argument));
      case Load::attribute:
        if (step.field && nb::handle(source).type().is(function_type()))
          return nb::steal(step.field->of(source));
        return attribute_of(source, step.argument);
      case Load::class_attribute:
        if (!PyType_Check(source)) return {};
        return attributes_of(source).find(step.argument);
      case Load::length: {
        const Py_ssize_t length = PyObject_Length(source);
        return length < 0 ? nb::object() : nb::steal(PyLong_FromSsize_t(length));
      }
      case Load::call:
        return nb::steal(PyObject_Vectorcall(step.argument, &source, source == nullptr ? 0 : 1, nullptr));
      case Load::distinct: return nb::bool_(are_distinct(step.argument));
    }
    return {};
  }

  const ClassAttributes& attributes_of(nb::handle type) {
    const auto known = std::ranges::find_if(classes_, [&](const auto& some) { return some.are_of(type); });
    return known != classes_.end() ? *known : classes_.emplace_back(type);
  }

  [[nodiscard]] bool holds(const GuardStep& step, PyObject* value) const {
    const auto is_referent = [&](const void* object) {
      return call(step.expected).ptr() == object && object != Py_None;
    };
    switch (step.check) {
      case Check::any: return true;
      case Check::equal: return are_equal(value, step.expected);
      case Check::is: return value == step.expected;
      case Check::is_referent: return is_referent(value);
      case Check::type_is_referent: return is_referent(Py_TYPE(value));
      case Check::is_step: return value == value_of(step.expected);
    }
    return false;
  }

  bool are_distinct(nb::handle steps) {
    std::pmr::vector<PyObject*> objects(&memory_);
    objects.reserve(nb::len(steps));
    for (const nb::handle step : nb::borrow<nb::tuple>(steps)) objects.push_back(value_of(step));
    std::sort(objects.begin(), objects.end());
    return std::adjacent_find(objects.begin(), objects.end()) == objects.end();
  }

  nb::handle function_;
  nb::handle arguments_;
  std::array<std::byte, 4096> buffer_;  ///< Most calls need no other memory.
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::vector<nb::object> values_{&memory_};  ///< By step.
  std::pmr::vector<ClassAttributes> classes_{&memory_};
};

}  // namespace

nb::object run_guards(nb::handle steps, const nb::tuple& captured, nb::handle function,
                      const nb::tuple& arguments) {
  const std::vector<GuardStep>& decoded = nb::cast<const DecodedSteps&>(steps).decoded;
  Reader reader(function, arguments, decoded.size());
  for (const GuardStep& step : decoded) {
    if (!reader.passes(step)) return nb::none();
  }
  if (captured.size() == 0) return captured;
  nb::tuple_builder values(captured.size());
  for (const nb::handle step : captured) values.put(nb::handle(reader.value_of(step)));
  return values.commit();
}

void bind_guards(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_tp_traverse, reinterpret_cast<void*>(&DecodedSteps::traverse)}, {0, nullptr}}};
  nb::class_<DecodedSteps>(module, "DecodedSteps", nb::type_slots(slots.data()))
      .def(nb::init<nb::tuple>())
      .def_ro("steps", &DecodedSteps::steps);
  module.attr("MISSING") = missing();
  module.def("run_guards", &run_guards, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("are_equal", [](const nb::tuple& a, const nb::tuple& b) { return are_equal(a.ptr(), b.ptr()); });
}

}  // namespace fusemm::python
