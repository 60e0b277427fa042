// Reverse-mode differentiation. Both passes are built in the language, so they fuse like any other program
// and can be differentiated in turn.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "fusemm/options.hpp"
#include "fusemm/value.hpp"
#include "grad/adjoints.hpp"
#include "grad/saving.hpp"
#include "ir/graph.hpp"

namespace fusemm::grad {

/// Each node of a graph, made again on other arguments of the same types and shapes.
NodeValues replay(const ir::Graph& graph, std::span<const Value> arguments);

/// Immutable. The values that its methods take must have the types and shapes that it was made for.
class Derivative {
 public:
  /// `arguments` give only their types and shapes. Gradients are wanted for those at `positions`.
  /// Under `batch_invariant`, the forward pass keeps the arithmetic of the graph.
  Derivative(ir::Graph graph, std::vector<Value> arguments, std::vector<int> positions,
             const Options& options);

  /// The outputs: the graph's results, and then the saved values.
  [[nodiscard]] std::vector<Value> forward(std::span<const Value> arguments) const;

  /// `kept` holds the kept arguments and then the kept outputs. `gradients` has an entry for each output.
  /// Gives the gradient for each position.
  [[nodiscard]] std::vector<Value> backward(std::span<const Value> kept,
                                            std::span<const std::optional<Value>> gradients) const;

  [[nodiscard]] const std::vector<int>& kept_arguments() const { return kept_arguments_; }
  [[nodiscard]] const std::vector<int>& kept_outputs() const { return kept_outputs_; }

  /// For each output, the positions to which its gradient leads.
  [[nodiscard]] const std::vector<std::vector<int>>& dependencies() const { return dependencies_; }

  /// The kept output that only needs scaling to be the gradient for this position, if there is one.
  [[nodiscard]] std::optional<int> early_output(int position) const;

 private:
  /// Sets active_, sources_ and outputs_, and gives the nodes that a gradient reaches.
  NodeValues choose_sources();
  [[nodiscard]] std::vector<int> positions_behind(ir::NodeId id) const;

  /// The node to which an early gradient belongs.
  [[nodiscard]] ir::NodeId owner_of(std::size_t early) const {
    return graph_.results[results_ + early_ + early];
  }
  /// Adds the seeds for the gradient of one output. `outputs` holds the kept ones.
  void add_seeds(std::size_t output, const Value& gradient, const NodeValues& outputs,
                 std::vector<Seed>& seeds) const;

  ir::Graph graph_;  ///< With the further results of early.hpp, if there are early gradients.
  bool rounds_intermediates_;
  std::size_t results_;
  std::size_t early_ = 0;
  std::optional<std::size_t> loss_;  ///< The result that the early gradients are of.
  std::vector<Value> arguments_;
  std::vector<int> positions_;
  std::vector<bool> active_;  ///< By node: it has a derivative, not always 0, with respect to some position.
  ValueSources sources_;
  std::vector<Output> outputs_;
  std::vector<int> kept_arguments_;
  std::vector<int> kept_outputs_;
  std::vector<std::vector<int>> dependencies_;
};

}  // namespace fusemm::grad
