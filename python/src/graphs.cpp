// What the PyTorch integration asks of a traced graph: its derivative, its nodes and its time.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/backends.hpp"
#include "api/specialization.hpp"
#include "api/unfused.hpp"
#include "bindings.hpp"
#include "core/dtype.hpp"
#include "grad/derivative.hpp"
#include "ir/builder.hpp"

namespace fusemm::python {
namespace {

nb::object number_of(const ir::Node& constant) {
  if (is_floating(constant.dtype)) return nb::cast(constant.literal.real);
  return nb::cast(constant.literal.integer);
}

nb::tuple list_nodes(const api::Specialization& traced) {
  nb::list nodes;
  for (const ir::Node& node : traced.graph().nodes) {
    const ir::OpInfo& op = ir::info(node.op);
    nodes.append(nb::make_tuple(op.name, to_string(node.dtype), to_tuple(node.shape),
                                to_tuple(std::span(node.operands).first(op.operands)),
                                to_tuple(node.attributes), number_of(node)));
  }
  return nb::make_tuple(nodes, to_tuple(traced.graph().results));
}

std::vector<Value> replay(const api::Specialization& traced, const std::vector<Value>& arguments) {
  const grad::NodeValues nodes = grad::replay(traced.graph(), arguments);
  std::vector<Value> results;
  for (const ir::NodeId result : traced.graph().results) results.push_back(nodes[result].value());
  return results;
}

/// The estimated times of a call and of the same work unfused, in nanoseconds, for new results.
std::optional<std::pair<double, double>> estimate_times(const api::Specialization& traced,
                                                        const nb::list& strides, std::optional<int> gpu) {
  lower::Problem problem{.graph = traced.graph(), .has_new_results = true};
  for (const nb::handle argument : strides) problem.arguments.push_back({to_dims(argument)});
  for (const TensorType& result : traced.result_types()) {
    const std::optional<int> updated = updated_argument(traced.graph(), problem.results.size());
    problem.results.push_back(
        {.strides = updated ? problem.arguments[*updated].strides : contiguous_strides(result.shape),
         .updates = updated});
  }
  const auto estimate = [&](const lower::Problem& some) {
    return api::make_kernel(some, traced.options(), device_at(gpu), {})->estimate();
  };
  const std::optional<target::CallEstimate> fused = estimate(problem);
  if (!fused) return std::nullopt;
  return std::pair(fused->ns, api::unfused_ns(traced.graph(), fused->rates, [&](const lower::Problem& bare) {
                     return estimate(bare).value().ns;
                   }));
}

}  // namespace

void bind_graphs(nb::module_& module) {
  using grad::Derivative;
  using Values = std::vector<Value>;
  nb::class_<Derivative>(module, "Derivative")
      .def("__init__",
           [](Derivative* self, const api::Specialization& traced, const Values& arguments,
              const std::vector<int>& positions) {
             new (self) Derivative(traced.graph(), arguments, positions, traced.options());
           })
      .def("forward", [](const Derivative& self, const Values& arguments) { return self.forward(arguments); })
      .def("backward",
           [](const Derivative& self, const Values& kept,
              const std::vector<std::optional<Value>>& gradients) { return self.backward(kept, gradients); })
      .def("early_output", &Derivative::early_output)
      .def_prop_ro("kept_arguments", &Derivative::kept_arguments)
      .def_prop_ro("kept_outputs", &Derivative::kept_outputs)
      .def_prop_ro("dependencies", &Derivative::dependencies);
  module.def("replay", &replay);
  module.def("list_nodes", &list_nodes);
  module.def("estimate_times", &estimate_times, nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace fusemm::python
