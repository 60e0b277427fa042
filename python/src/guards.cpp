#include "guards.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace fusemm::python {
namespace {

// These two have the order of their namesakes in guards.py.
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

PyObject* item_of(nb::handle tuple, Py_ssize_t index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }
Py_ssize_t number_in(nb::handle integer) { return PyLong_AsSsize_t(integer.ptr()); }

struct GuardStep {
  explicit GuardStep(nb::handle fields)
      : load(static_cast<Load>(number_in(item_of(fields, 0)))),
        source(number_in(item_of(fields, 1))),
        argument(item_of(fields, 2)),
        check(static_cast<Check>(number_in(item_of(fields, 3)))),
        expected(item_of(fields, 4)) {}

  Load load;
  Py_ssize_t source;
  PyObject* argument;
  Check check;
  PyObject* expected;
};

nb::handle missing() {
  static const nb::handle sentinel = nb::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type))().release();
  return sentinel;
}

nb::object or_missing(PyObject* found) { return nb::borrow(found != nullptr ? found : missing().ptr()); }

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
    const Py_ssize_t size = PyTuple_GET_SIZE(a);
    bool is_equal = size == PyTuple_GET_SIZE(b);
    for (Py_ssize_t index = 0; is_equal && index < size; ++index)
      is_equal = are_equal(item_of(a, index), item_of(b, index));
    return is_equal;
  }
  const int answer = PyObject_RichCompareBool(a, b, Py_EQ);
  if (answer < 0) drop_error();
  // NumPy's scalars have signed zeros too, and show their bits.
  if (answer == 1 && !PyBytes_Check(a) && PyObject_CheckBuffer(a) != 0)
    return nb::steal(PyBytes_FromObject(a)).equal(nb::steal(PyBytes_FromObject(b)));
  return answer == 1;
}

class Reader {
 public:
  Reader(nb::handle function, const nb::tuple& arguments, std::size_t steps)
      : function_(function), arguments_(arguments) {
    values_.reserve(steps);
  }

  bool passes(const GuardStep& step) {
    values_.push_back(load(step));
    if (values_.back().is_valid()) return holds(step, values_.back().ptr());
    drop_error();
    return false;
  }

  [[nodiscard]] PyObject* value_of(nb::handle step) const { return values_.at(number_in(step)).ptr(); }

 private:
  /// Null on an error.
  [[nodiscard]] nb::object load(const GuardStep& step) const {
    PyObject* const source = step.source < 0 ? nullptr : values_.at(step.source).ptr();
    switch (step.load) {
      case Load::root: {
        const Py_ssize_t index = number_in(step.argument);
        return nb::borrow(index == 0 ? function_.ptr() : PyTuple_GetItem(arguments_.ptr(), index - 1));
      }
      case Load::fixed: return nb::borrow(step.argument);
      case Load::item: {
        PyObject* const found = PyDict_GetItemWithError(source, step.argument);
        return PyErr_Occurred() != nullptr ? nb::object() : or_missing(found);
      }
      case Load::index: return element_of(source, number_in(step.argument));
      case Load::attribute: return attribute_of(source, step.argument);
      case Load::class_attribute:
        if (!PyType_Check(source)) return {};
        return or_missing(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(source), step.argument));
      case Load::length: {
        const Py_ssize_t length = PyObject_Length(source);
        return length < 0 ? nb::object() : nb::steal(PyLong_FromSsize_t(length));
      }
      case Load::call:
        return nb::steal(source == nullptr ? PyObject_CallNoArgs(step.argument)
                                           : PyObject_CallOneArg(step.argument, source));
      case Load::distinct: return nb::bool_(are_distinct(step.argument));
    }
    return {};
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

  [[nodiscard]] bool are_distinct(nb::handle steps) const {
    std::vector<PyObject*> objects;
    for (const nb::handle step : nb::borrow<nb::tuple>(steps)) objects.push_back(value_of(step));
    std::sort(objects.begin(), objects.end());
    return std::adjacent_find(objects.begin(), objects.end()) == objects.end();
  }

  nb::handle function_;
  nb::handle arguments_;
  std::vector<nb::object> values_;  ///< By step.
};

}  // namespace

nb::object run_guards(const nb::tuple& steps, const nb::tuple& captured, nb::handle function,
                      const nb::tuple& arguments) {
  Reader reader(function, arguments, steps.size());
  for (const nb::handle step : steps) {
    if (!reader.passes(GuardStep(step))) return nb::none();
  }
  if (captured.size() == 0) return captured;
  nb::list values;
  for (const nb::handle step : captured) values.append(nb::handle(reader.value_of(step)));
  return nb::tuple(values);
}

void bind_guards(nb::module_& module) {
  module.attr("MISSING") = missing();
  module.def("run_guards", &run_guards, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("are_equal", [](const nb::tuple& a, const nb::tuple& b) { return are_equal(a.ptr(), b.ptr()); });
}

}  // namespace fusemm::python
