#include "lower/frontier.hpp"

#include <utility>

#include "core/dtype.hpp"
#include "core/integers.hpp"

namespace fusemm::lower {
namespace {

using ir::NodeId;

/// This keeps the number of pieces linear in the size of the graph.
constexpr int kMostPiecesPerRoot = 32;

}  // namespace

TermId Frontier::demand(Piece& piece, NodeId id, AffineId position) {
  std::vector<TermId>& terms = piece.pending[id];
  if (terms.empty()) waiting_[id].push_back(&piece);
  if (terms.empty() || piece.terms[terms.back()].position != position) {
    terms.push_back(static_cast<TermId>(piece.terms.size()));
    piece.terms.push_back({.position = position});
  }
  return terms.back();
}

Piece& Frontier::add_root(NodeId id, const StoredNode& target, DType dtype, int generation) {
  return add_root(id, target.buffer, view_of(graph_.nodes[id].shape, target.strides), dtype, generation);
}

Piece& Frontier::add_root(NodeId id, Buffer buffer, const View& place, DType dtype, int generation) {
  Piece& piece = add_piece(generation);
  const AffineId position = piece.domain.add_variable(element_count(graph_.nodes[id].shape));
  piece.target = {buffer, dtype, piece.domain.through(position, place).value()};
  piece.value = demand(piece, id, position);
  return piece;
}

Piece& Frontier::add_piece(int generation) {
  Piece& piece = made_.pieces.emplace_back();
  piece.root = static_cast<int>(pieces_per_root_.size());
  piece.generation = generation;
  pieces_per_root_.push_back(1);
  return piece;
}

bool Frontier::cut_off(Piece& piece, int variable, std::int64_t count) {
  auto rest = pieces_per_root_[piece.root] < kMostPiecesPerRoot ? cut(piece, variable, count) : std::nullopt;
  if (!rest) return false;
  ++pieces_per_root_[piece.root];
  Piece& added = made_.pieces.emplace_back(std::move(*rest));
  for (const auto& needed : added.pending) waiting_[needed.first].push_back(&added);
  return true;
}

Buffer Frontier::add_temporary(const Dims& shape, DType dtype) {
  return add_temporary_to(made_.temporary_bytes, shape, dtype);
}

OperandStore& Frontier::store_operand(NodeId id, DType dtype, int axis) {
  const auto [entry, is_new] = operand_stores_[id].try_emplace({axis, dtype});
  if (is_new) {
    const ir::Node& node = graph_.nodes[id];
    const int last = node.shape.size() - 1;
    Dims padded = node.shape;
    std::swap(padded[axis], padded[last]);
    padded[last] = round_up(padded[last], kMaxAlignment / bytes_of(dtype));
    Dims strides = contiguous_strides(padded);
    std::swap(strides[axis], strides[last]);
    entry->second.place = {add_temporary(padded, dtype), strides};
  }
  return entry->second;
}

}  // namespace fusemm::lower
