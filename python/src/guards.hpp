// Reads again what a trace has read. fusemm/_tracing/reads/guards.py describes the steps.
#pragma once

#include "bindings.hpp"

namespace fusemm::python {

/// `steps` is a DecodedSteps. Gives a tuple of the values of those in `captured`, or None if a check fails.
nb::object run_guards(nb::handle steps, const nb::tuple& captured, nb::handle function,
                      const nb::tuple& arguments);

}  // namespace fusemm::python
