// Reads again what a trace has read. fusemm/_reads/guards.py describes the steps.
#pragma once

#include "bindings.hpp"

namespace fusemm::python {

/// A tuple of the values of the steps in `captured`, or None if a check fails.
nb::object run_guards(const nb::tuple& steps, const nb::tuple& captured, nb::handle function,
                      const nb::tuple& arguments);

}  // namespace fusemm::python
