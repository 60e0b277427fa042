// The two passes of a derivative, as functions.
#include "api/specialization.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "grad/derivative.hpp"

namespace fusemm::api {

Gradient differentiate(const ir::Graph& graph, List<Argument> arguments, List<int> positions,
                       const Options& options) {
  ir::Builder builder;
  std::vector<Value> declared;
  for (const Argument& argument : arguments)
    declared.push_back(declare(builder, graph.argument_names[declared.size()], argument));
  const auto derivative = std::make_shared<const grad::Derivative>(
      graph, std::move(declared), std::vector(positions.begin(), positions.end()), options);

  std::vector<std::string> names;
  for (const int index : derivative->kept_arguments()) names.push_back(text("arg{}", index));
  for (const int index : derivative->kept_outputs()) names.push_back(text("result{}", index));
  const std::size_t kept = names.size();
  std::vector<std::size_t> seeded;
  for (std::size_t index = 0; index < graph.results.size(); ++index) {
    if (!is_floating(graph.nodes[graph.results[index]].dtype)) continue;
    seeded.push_back(index);
    names.push_back(text("gradient{}", index));
  }

  const auto forward = [derivative](std::span<const Value> values) { return derivative->forward(values); };
  const auto backward = [derivative, kept, seeded](std::span<const Value> values) {
    std::vector<std::optional<Value>> gradients(derivative->dependencies().size());
    for (std::size_t index = 0; index < seeded.size(); ++index)
      gradients[seeded[index]] = values[kept + index];
    return derivative->backward(values.first(kept), gradients);
  };
  return {Function(graph.argument_names, forward, options), Function(std::move(names), backward, options),
          derivative->kept_arguments(), derivative->kept_outputs()};
}

}  // namespace fusemm::api
