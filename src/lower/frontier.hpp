// The state of the sweep: the pieces so far, and the nodes that they are waiting for.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "lower/passes.hpp"
#include "lower/piece.hpp"

namespace fusemm::lower {

/// A temporary in which a node is to be stored, for the products and indexing nodes that read it.
struct OperandStore {
  StoredNode place;
  int generation = 0;
};

/// Of one node, by contiguous axis and type.
using OperandStores = std::map<std::pair<int, DType>, OperandStore>;

/// References to pieces and to stores stay valid as more are added.
class Frontier {
 public:
  explicit Frontier(const ir::Graph& graph)
      : graph_(graph), waiting_(graph.nodes.size()), operand_stores_(graph.nodes.size()) {}

  /// The pieces that have pending terms of the node.
  std::vector<Piece*>& waiting_for(ir::NodeId id) { return waiting_[id]; }
  /// The term for the node at this position. The piece then waits for the node.
  TermId demand(Piece& piece, ir::NodeId id, AffineId position);

  /// Starts a piece that writes the whole of a node.
  Piece& add_root(ir::NodeId id, const StoredNode& target, DType dtype, int generation);
  Piece& add_root(ir::NodeId id, Buffer buffer, const View& place, DType dtype, int generation);
  /// Starts one that has no variables and no target yet.
  Piece& add_piece(int generation);
  /// Leaves `count` values of the variable in the piece, and the rest to a new one. False if it cannot.
  bool cut_off(Piece& piece, int variable, std::int64_t count);

  Buffer add_temporary(const Dims& shape, DType dtype);
  /// Asks for the node to be stored with `axis` contiguous. Its rows are aligned for the widest loads.
  OperandStore& store_operand(ir::NodeId id, DType dtype, int axis);
  [[nodiscard]] const OperandStores& operand_stores(ir::NodeId id) const { return operand_stores_[id]; }

  std::vector<PlacedStep>& inversions() { return made_.inversions; }

  Pieces finish() && { return std::move(made_); }

 private:
  const ir::Graph& graph_;
  std::vector<std::vector<Piece*>> waiting_;   ///< By node.
  std::vector<OperandStores> operand_stores_;  ///< By node.
  std::vector<int> pieces_per_root_;
  Pieces made_;
};

/// A StoreNode that remembers what one reader has asked for, since its generation is known only later.
class StoreRequests {
 public:
  explicit StoreRequests(Frontier& frontier) : frontier_(frontier) {}

  StoredNode operator()(ir::NodeId id, DType dtype, int axis) {
    return stores_.emplace_back(&frontier_.store_operand(id, dtype, axis))->place;
  }
  [[nodiscard]] bool empty() const { return stores_.empty(); }
  /// Has all those stores run before the reader's generation.
  void complete_before(int generation) const {
    for (OperandStore* store : stores_) store->generation = std::max(store->generation, generation + 1);
  }

 private:
  Frontier& frontier_;
  std::vector<OperandStore*> stores_;
};

}  // namespace fusemm::lower
