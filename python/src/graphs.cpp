// What the PyTorch integration asks of a traced graph: its derivative, its nodes and how it fuses.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/specialization.hpp"
#include "bindings.hpp"
#include "core/dtype.hpp"
#include "grad/derivative.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "lower/lower.hpp"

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
  const ir::Graph& graph = traced.graph();
  return ir::rewritten(graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = graph.nodes[id];
    if (node.op == ir::Op::input) return arguments.at(node.attributes[0]);
    if (node.op == ir::Op::scalar) return ir::promote(arguments.at(node.attributes[0]), node.dtype);
    return node.op == ir::Op::constant ? ir::filled({}, node.dtype, node.literal) : ir::make(node, operands);
  });
}

std::size_t count_steps(const api::Specialization& traced, const nb::list& strides, std::int64_t row_span) {
  lower::Problem problem{traced.graph()};
  for (const nb::handle argument : strides) problem.arguments.push_back({to_dims(argument)});
  for (const TensorType& result : traced.result_types())
    problem.results.push_back({contiguous_strides(result.shape)});
  return lower::lower(problem, {.row_span = row_span}).steps.size();
}

}  // namespace

void bind_graphs(nb::module_& module) {
  using grad::Derivative;
  using Values = std::vector<Value>;
  nb::class_<Derivative>(module, "Derivative")
      .def("__init__",
           [](Derivative* self, const api::Specialization& traced, const Values& arguments,
              const std::vector<int>& positions) {
             new (self) Derivative(traced.graph(), arguments, positions);
           })
      .def("forward", [](const Derivative& self, const Values& arguments) { return self.forward(arguments); })
      .def("backward",
           [](const Derivative& self, const Values& kept,
              const std::vector<std::optional<Value>>& gradients) { return self.backward(kept, gradients); })
      .def_prop_ro("kept_arguments", &Derivative::kept_arguments)
      .def_prop_ro("kept_outputs", &Derivative::kept_outputs)
      .def_prop_ro("dependencies", &Derivative::dependencies);
  module.def("replay", &replay);
  module.def("list_nodes", &list_nodes);
  module.def("count_steps", &count_steps);
}

}  // namespace fusemm::python
