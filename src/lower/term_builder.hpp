// How a piece computes a node itself. The sweep decides whether it does.
#pragma once

#include <optional>
#include <vector>

#include "lower/frontier.hpp"
#include "lower/node_traits.hpp"

namespace fusemm::lower {

/// Where the node that is being visited finds its operands, if it reads them from memory.
struct NodeSources {
  std::vector<SegmentView> segments;  ///< Of a product.
  OperandView indexed;                ///< Of an indexing node.
};

class TermBuilder {
 public:
  /// Keeps references to all of these. The vectors are by node.
  TermBuilder(const Problem& problem, const Capabilities& capabilities, const std::vector<Traits>& traits,
              const std::vector<bool>& is_behind_wide_result, Frontier& frontier);

  /// Finds what the piece's terms of the node read, and gives the structure that it would have if it computed
  /// them. Nothing, if it cannot. This may split and cut the piece, but the piece can still load the node.
  std::optional<Structure> prepare(Piece& piece, ir::NodeId id, const NodeSources& sources);

  /// Makes instructions of the prepared terms, and has the piece wait for their operands.
  void compute(Piece& piece, ir::NodeId id, const NodeSources& sources, Structure structure);

 private:
  [[nodiscard]] bool awaits_product(const Piece& piece, ir::NodeId id) const;
  void cut_into_halves(Piece& piece, ir::NodeId id);
  bool choose_side(Piece& piece, const ir::Node& node, TermId term);
  [[nodiscard]] bool is_needless_conversion(const ir::Node& node, const AffineAccess* store) const;
  void fold_into_target(Piece& piece, ir::NodeId id);

  const Problem& problem_;
  const ir::Graph& graph_;
  const Capabilities& capabilities_;
  Capabilities short_rows_;  ///< The same, with no long rows.
  const std::vector<Traits>& traits_;
  const std::vector<bool>& is_behind_wide_result_;
  Frontier& frontier_;
};

}  // namespace fusemm::lower
