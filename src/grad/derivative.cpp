#include "grad/derivative.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "grad/early.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/moved_norms.hpp"
#include "ir/roundings.hpp"
#include "ir/sliced_operands.hpp"

namespace fusemm::grad {
namespace {

using ir::Node;
using ir::NodeId;
using ir::Op;

bool is_argument(const Node& node) { return node.op == Op::input || node.op == Op::scalar; }
bool carries_gradient(const Node& node) { return is_floating(node.dtype) && !ir::is_detach(node); }

std::string type_of(const Value& x) {
  return ir::is_weak(x) ? "a scalar" : text("{} {}", to_string(x.dtype()), to_string(x.shape()));
}

const Value& checked(const Value& given, const Value& model, std::string_view role, std::size_t index) {
  if (type_of(given) == type_of(model)) return given;
  throw InvalidArgument(text("{} {} is {}, but the function was differentiated for {}", role, index,
                             type_of(given), type_of(model)));
}

void check_positions(const std::vector<int>& positions, const std::vector<Value>& arguments) {
  if (positions.empty()) throw InvalidArgument("differentiate needs the position of at least one argument");
  for (const int position : positions) {
    if (position < 0 || position >= std::ssize(arguments)) {
      throw InvalidArgument(text("cannot differentiate with respect to argument {}: the function has {}",
                                 position, arguments.size()));
    }
    const Value& argument = arguments[position];
    if (ir::is_weak(argument) || !is_floating(argument.dtype())) {
      throw InvalidArgument(text("argument {} is {}, but only a floating-point tensor has a gradient",
                                 position, type_of(argument)));
    }
  }
}

std::vector<bool> active_nodes(const ir::Graph& graph, const std::vector<int>& positions) {
  std::vector<bool> active;
  for (const Node& node : graph.nodes) {
    bool found =
        node.op == Op::input && std::count(positions.begin(), positions.end(), argument_position(node)) > 0;
    for (int side = 0; side < ir::info(node.op).operands; ++side)
      found = found || (active[node.operands.at(side)] && !is_flat(node, side));
    active.push_back(found && carries_gradient(node));
  }
  return active;
}

/// Rounding to codes has a slope of 0, which would stop all learning before it in silence.
void refuse_quantizing(const ir::Graph& graph, const std::vector<int>& positions) {
  const std::vector<bool> active = active_nodes(graph, positions);
  for (const Node& node : graph.nodes) {
    if (ir::info(node.op).kind != ir::OpKind::quantization || !active[node.operands[0]]) continue;
    throw Unsupported(
        text("{} has no gradient, but its operand needs one: detach that, or train with precision=fp8",
             ir::info(node.op).name));
  }
}

/// Makes a node again, on the values of another trace.
Value rebuilt(const Node& node, const NodeValues& nodes, const NodeValues& arguments) {
  if (node.op == Op::scalar) return ir::promote(arguments[argument_position(node)].value(), node.dtype);
  // The input of a packed matrix has an axis more than the argument.
  if (node.op == Op::input) return reshape(arguments[argument_position(node)].value(), node.shape);
  if (node.op == Op::constant) return ir::filled({}, node.dtype, node.literal);
  // The origin gets no gradient from it, so the backward pass has not computed that operand.
  if (node.op == Op::with_zero_gradient && !nodes[node.operands[1]]) return nodes[node.operands[0]].value();
  std::vector<Value> operands;
  for (const NodeId operand : ir::operands_of(node)) operands.push_back(nodes[operand].value());
  return ir::make(node, operands);
}

}  // namespace

NodeValues replay(const ir::Graph& graph, std::span<const Value> arguments) {
  const NodeValues given(arguments.begin(), arguments.end());
  NodeValues nodes;
  for (const Node& node : graph.nodes) nodes.emplace_back(rebuilt(node, nodes, given));
  return nodes;
}

Derivative::Derivative(ir::Graph graph, std::vector<Value> arguments, std::vector<int> positions,
                       const Options& options)
    : graph_(std::move(graph)),
      rounds_intermediates_(options.rounds_intermediates),
      results_(graph_.results.size()),
      arguments_(std::move(arguments)),
      positions_(std::move(positions)) {
  check_positions(positions_, arguments_);
  if (std::ranges::count(graph_.nodes, Op::update, &Node::op) > 0)
    throw Unsupported(
        "a function that updates an argument cannot be differentiated: return the new value instead");

  refuse_quantizing(graph_, positions_);

  if (auto sliced = rounds_intermediates_ ? ir::with_chains_sliced(graph_) : std::nullopt)
    graph_ = std::move(*sliced);
  if (auto sliced = ir::with_wide_products_sliced(graph_)) graph_ = std::move(*sliced);
  if (std::optional<EarlyGradients> early = with_early_gradients(graph_, active_nodes(graph_, positions_))) {
    graph_ = std::move(early->graph);
    early_ = early->count;
    loss_ = early->loss;
  }
  NodeValues reached = choose_sources();
  // Once a norm has moved, its scale gets its gradient from the products' values, a step before that is
  // needed. So it moves only past products that are saved anyway.
  const auto is_worth_moving = [&](NodeId normalised, NodeId product) {
    return !options.batch_invariant && active_[normalised] &&
           !(rounds_intermediates_ && ir::starts_adapter(graph_, product)) &&
           std::cmp_greater_equal(sources_.values[product].output, results_ + early_);
  };
  if (std::optional<ir::Graph> moved = ir::with_moved_norms(graph_, is_worth_moving)) {
    graph_ = std::move(*moved);
    reached = choose_sources();
  }

  std::set<int> read_arguments;
  std::set<int> read_outputs;
  for (std::size_t id = 0; id < graph_.nodes.size(); ++id) {
    for (const ValueSource& source : {sources_.values[id], sources_.stored[id]}) {
      if (source.output >= 0) read_outputs.insert(source.output);
      // The derivative of an early gradient starts again from the arguments.
      if ((source.is_needed || loss_) && is_argument(graph_.nodes[id]))
        read_arguments.insert(argument_position(graph_.nodes[id]));
    }
  }
  for (std::size_t early = 0; early < early_; ++early)
    read_outputs.insert(static_cast<int>(results_ + early));
  kept_arguments_.assign(read_arguments.begin(), read_arguments.end());
  kept_outputs_.assign(read_outputs.begin(), read_outputs.end());

  // A saved value gets a gradient of its own in a second derivative, but only if it had one in the first.
  for (const Output& output : outputs_) {
    const bool counts = dependencies_.size() < results_ + early_ || reached[output.node].has_value();
    dependencies_.push_back(counts ? positions_behind(output.node) : std::vector<int>());
  }
}

/// The chain rule is first run on zeros, to note which values it reads.
NodeValues Derivative::choose_sources() {
  active_ = active_nodes(graph_, positions_);
  sources_ = {std::vector<ValueSource>(graph_.nodes.size()), std::vector<ValueSource>(graph_.nodes.size())};
  const auto zeros = [&](NodeId id) { return ir::filled(graph_.nodes[id].shape, graph_.nodes[id].dtype); };
  const auto noting = [&](std::vector<ValueSource>& form) {
    return [&](NodeId id) {
      form[id].is_needed = true;
      return zeros(id);
    };
  };
  std::vector<Seed> seeds;
  outputs_.clear();
  for (const NodeId result : std::span(graph_.results).first(results_ + early_)) {
    const std::size_t index = outputs_.size();
    outputs_.push_back({result, graph_.nodes[result].dtype});
    const NodeId seeded = index < results_ ? result : owner_of(index - results_);
    if (index != loss_) seeds.push_back({seeded, zeros(seeded)});
  }
  NodeValues reached = propagate(graph_, active_, seeds,
                                 {noting(sources_.values), noting(sources_.stored), rounds_intermediates_});
  choose_saved(graph_, sources_, outputs_, rounds_intermediates_);
  return reached;
}

std::vector<int> Derivative::positions_behind(NodeId id) const {
  if (!is_floating(graph_.nodes[id].dtype)) return {};
  std::vector<bool> leads(id + 1);
  leads[id] = true;
  std::vector<int> found;
  for (; id >= 0; --id) {
    const Node& node = graph_.nodes[id];
    if (!leads[id] || !carries_gradient(node)) continue;
    if (node.op == Op::input && active_[id]) found.push_back(argument_position(node));
    for (int side = 0; side < ir::info(node.op).operands; ++side) leads[node.operands.at(side)] = true;
  }
  std::sort(found.begin(), found.end());
  return found;
}

std::optional<int> Derivative::early_output(int position) const {
  for (std::size_t early = 0; early < early_; ++early) {
    const Node* owner = &graph_.nodes[owner_of(early)];
    while (owner->op == Op::cast) owner = &graph_.nodes[owner->operands[0]];
    const std::size_t output = results_ + early;
    if (owner->op == Op::input && argument_position(*owner) == position &&
        owner->dtype == outputs_[output].dtype && owner->shape == arguments_[position].shape())
      return static_cast<int>(output);
  }
  return std::nullopt;
}

std::vector<Value> Derivative::forward(std::span<const Value> arguments) const {
  std::vector<Value> given;
  for (const Value& argument : arguments)
    given.emplace_back(checked(argument, arguments_.at(given.size()), "argument", given.size()));
  const NodeValues nodes = replay(graph_, given);
  std::vector<Value> outputs;
  outputs.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    const Value value = ir::promote(nodes[output.node].value(), output.dtype);
    // A saved value is no result, so it must not make comparisons round that otherwise would not.
    const bool is_saved_rounded =
        outputs.size() >= results_ && is_floating(output.dtype) && bits_of(output.dtype) == 16;
    outputs.push_back(is_saved_rounded ? ir::as_stored(value, output.dtype) : value);
  }
  return outputs;
}

void Derivative::add_seeds(std::size_t output, const Value& gradient, const NodeValues& outputs,
                           std::vector<Seed>& seeds) const {
  if (output != loss_) return seeds.push_back({outputs_[output].node, gradient});
  for (std::size_t early = 0; early < early_; ++early) {
    const Value& saved = outputs[results_ + early].value();
    seeds.push_back({owner_of(early), ir::promote(reshape(gradient, {}), saved.dtype()) * saved});
  }
}

std::vector<Value> Derivative::backward(std::span<const Value> kept,
                                        std::span<const std::optional<Value>> gradients) const {
  const auto as_output = [&](const Value& given, std::string_view role, std::size_t index) {
    const Node& node = graph_.nodes[outputs_.at(index).node];
    return ir::promote(checked(given, ir::filled(node.shape, outputs_[index].dtype), role, index),
                       node.dtype);
  };
  NodeValues arguments(arguments_.size());
  NodeValues outputs(outputs_.size());
  auto next = kept.begin();
  for (const int index : kept_arguments_)
    arguments[index] = checked(*next++, arguments_[index], "argument", index);
  for (const int index : kept_outputs_) outputs[index] = as_output(*next++, "result", index);

  NodeValues values;
  NodeValues stored;
  for (const Node& node : graph_.nodes) {
    const auto obtain = [&](const ValueSource& source, const NodeValues& operands) -> std::optional<Value> {
      if (!source.is_needed) return std::nullopt;
      return source.output >= 0 ? outputs[source.output] : rebuilt(node, operands, arguments);
    };
    const ValueSource& rounded = sources_.stored[stored.size()];
    values.push_back(obtain(sources_.values[values.size()], reads_stored_operands(node) ? stored : values));
    stored.push_back(rounded.is_value ? values.back() : obtain(rounded, stored));
  }

  std::vector<Seed> seeds;
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const std::optional<Value>& gradient = gradients[index];
    if (!gradient || dependencies_.at(index).empty()) continue;
    add_seeds(index, as_output(*gradient, "the gradient of result", index), outputs, seeds);
  }
  if (loss_) {
    NodeValues again;
    for (const Node& node : graph_.nodes) {
      const std::size_t id = again.size();
      again.emplace_back(rebuilt(node, again, arguments));
      if (!values[id]) values[id] = again.back();
      if (!stored[id]) stored[id] = again.back();
    }
  }
  const NodeValues found = propagate(graph_, active_, seeds,
                                     {[&](NodeId id) { return values[id].value(); },
                                      [&](NodeId id) { return stored[id].value(); }, rounds_intermediates_});

  NodeValues by_position(arguments_.size());
  for (std::size_t id = 0; id < found.size(); ++id) {
    if (graph_.nodes[id].op == Op::input) by_position[argument_position(graph_.nodes[id])] = found[id];
  }
  std::vector<Value> results;
  results.reserve(positions_.size());
  for (const int position : positions_) {
    const Value& argument = arguments_[position];
    const std::optional<Value>& gradient = by_position[position];
    results.push_back(gradient ? reshape(*gradient, argument.shape())
                               : ir::filled(argument.shape(), argument.dtype()));
  }
  return results;
}

}  // namespace fusemm::grad
