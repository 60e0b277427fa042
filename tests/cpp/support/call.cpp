#include "support/call.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/text.hpp"
#include "support/oracle.hpp"

namespace fusemm::test {

namespace {

void fill_index(HostTensor& index, std::int64_t places, bool wraps, Random& random) {
  for (std::int64_t at = 0; at < index.size(); ++at)
    index.set(at, static_cast<double>(random.between(wraps ? -places : 0, places - 1)));
}

void fill_ends(HostTensor& ends, std::int64_t extent, Random& random) {
  std::vector<std::int64_t> sorted(ends.size());
  for (std::int64_t& end : sorted) end = std::min(random.between(0, extent * 4 / 3), extent);
  std::ranges::sort(sorted);
  for (std::int64_t at = 0; at < ends.size(); ++at) ends.set(at, static_cast<double>(sorted[at]));
}

/// Makes valid the arguments that are indices or the ends of groups.
void fill_indices(Call& call, Random& random) {
  const std::vector<ir::Node>& nodes = call.graph.nodes;
  for (const ir::Node& node : nodes) {
    const bool is_grouped = node.op == ir::Op::grouped_mm;
    if (!is_grouped && ir::info(node.op).kind != ir::OpKind::indexing) continue;
    const ir::Node* source = &nodes[node.operands[is_grouped ? 2 : 1]];
    while (source->op == ir::Op::reshape) source = &nodes[source->operands[0]];
    if (source->op != ir::Op::input) continue;
    HostTensor& argument = call.arguments[source->attributes[0]];
    const Dims& first = nodes[node.operands[0]].shape;
    if (is_grouped) {
      fill_ends(argument, first[node.shape.size() - 2], random);
    } else {
      const Dims& whole = node.op == ir::Op::gather_along ? first : node.shape;
      fill_index(argument, whole[node.attributes[0]], node.attributes[1] != 0, random);
    }
  }
}

}  // namespace

Call::Call(ir::Graph traced, Random& random, Strides strides)
    : graph(std::move(traced)), arguments(graph.argument_names.size()), scalars(arguments.size()) {
  const auto tensor_for = [&](const ir::Node& node, bool may_overlap) {
    if (strides == Strides::contiguous) return HostTensor(node.dtype, node.shape);
    return HostTensor::with_random_layout(random, node.dtype, node.shape, may_overlap);
  };
  for (const ir::Node& node : graph.nodes) {
    if (node.op == ir::Op::scalar) scalars[node.attributes[0]] = random.pick({-2.0, 0.5, 3.0});
    if (node.op != ir::Op::input) continue;
    arguments[node.attributes[0]] = tensor_for(node, true);
    arguments[node.attributes[0]].fill(random);
  }
  fill_indices(*this, random);
  for (const ir::NodeId id : graph.results) results.push_back(tensor_for(graph.nodes[id], false));
}

lower::Problem Call::problem() const {
  lower::Problem made{graph};
  for (const HostTensor& argument : arguments) made.arguments.push_back(argument.layout());
  for (const HostTensor& result : results) made.results.push_back(result.layout());
  return made;
}

std::string Call::first_fault() const {
  const auto expected = expected_results(graph, arguments, scalars);
  for (std::size_t i = 0; i < results.size(); ++i) {
    for (std::int64_t position = 0; position < results[i].size(); ++position) {
      const Estimate& wanted = expected[i][position];
      const double actual = results[i].get(position);
      if (wanted.admits(actual)) continue;
      return text("element {} of result {}, of shape {}, is {} and not within {} of {}", position, i,
                  to_string(results[i].shape()), actual, wanted.error, wanted.value);
    }
    if (!results[i].surroundings_intact()) return text("memory around result {} was written", i);
  }
  return {};
}

std::vector<void*> addresses_of(std::vector<HostTensor>& tensors) {
  std::vector<void*> addresses;
  addresses.reserve(tensors.size());
  for (HostTensor& tensor : tensors) addresses.push_back(tensor.data());
  return addresses;
}

std::string list_nodes(const ir::Graph& graph) {
  std::string lines;
  int id = 0;
  for (const ir::Node& node : graph.nodes) {
    const ir::OpInfo& op = ir::info(node.op);
    lines +=
        text("{} = {}({}) {}: {}{}\n", id++, op.name, join(std::span(node.operands).first(op.operands), ", "),
             to_string(node.attributes), to_string(node.dtype), to_string(node.shape));
  }
  return lines + "return " + join(graph.results, ", ");
}

}  // namespace fusemm::test
