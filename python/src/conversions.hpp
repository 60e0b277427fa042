// From the Python values of options to C++ ones. An error names the option, and says what it takes.
#pragma once

#include <nanobind/stl/string.h>

#include <array>
#include <concepts>
#include <string>
#include <string_view>

#include "bindings.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::python {

[[noreturn]] inline void refuse(std::string_view name, nb::handle value, std::string_view wanted) {
  throw InvalidArgument(text("{} is {}, but it must be {}", name, repr_of(value), wanted));
}

inline void convert(std::string_view name, nb::handle value, bool& field) {
  if (!nb::try_cast(value, field, false)) refuse(name, value, "True or False");
}

template <std::signed_integral Integer>
void convert(std::string_view name, nb::handle value, Integer& field) {
  const bool is_integer = PyIndex_Check(value.ptr()) != 0 && !PyBool_Check(value.ptr());
  if (!is_integer || !nb::try_cast(value, field))
    refuse(name, value, std::same_as<Integer, int> ? "a 32-bit int" : "an int");
}

inline void convert(std::string_view name, nb::handle value, std::string& field) {
  if (!nb::try_cast(value, field)) refuse(name, value, "a str");
}

template <class Integer, std::size_t kCount>
void convert(std::string_view name, nb::handle value, std::array<Integer, kCount>& field) {
  const bool is_sequence = nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
  if (!is_sequence || nb::len(value) != kCount) refuse(name, value, text("a tuple of {} ints", kCount));
  for (std::size_t index = 0; index < kCount; ++index)
    convert(text("{}[{}]", name, index), value[index], field[index]);
}

template <class T>
T converted(std::string_view name, nb::handle value) {
  T field{};
  convert(name, value, field);
  return field;
}

}  // namespace fusemm::python
