#include "lower/scatters.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/digits.hpp"
#include "lower/terms.hpp"

namespace fusemm::lower {
namespace {

using ir::Op;

constexpr std::int64_t kMostInvertedIndices = std::int64_t{1} << 30;

/// Sets the index by which a scatter stores. A list of one place has no repeats, and so needs no inversion.
void name_winners(const Problem& problem, Frontier& frontier, const ir::Node& node, LookupView& target,
                  int generation) {
  StoreRequests requests(frontier);
  const Lookup only = listed_index(problem, node, std::ref(requests));
  const IndexMap& map = only.index.map;
  const bool lies_as_a_table = map.batch.empty() || map.batch == Digits{{extent_of(map.batch), 1}};
  if (!map.column.empty() || !lies_as_a_table) {
    target.lookup.index.buffer = invert(problem, frontier, node, generation + 1).table;
    return;
  }
  target.lookup.kind = only.kind;
  target.lookup.index = {only.index.buffer, only.index.dtype};
  target.start.offset = only.index.map.offset;
  requests.complete_before(generation);
}

}  // namespace

void visit_scatter(const Problem& problem, Frontier& frontier, ir::NodeId id) {
  const ir::Node& node = problem.graph.nodes[id];
  std::vector<Piece*> readers = std::exchange(frontier.waiting_for(id), {});
  for (Piece* piece : readers) merge_equal_terms(*piece, id);
  std::ranges::stable_sort(readers, {}, [](const Piece* piece) { return !piece->updates; });
  // If a piece would only copy the node, the scatter is made in that piece's target, and needs no temporary.
  std::optional<View> place;
  const auto lender = std::ranges::find_if(readers, [&](Piece* piece) {
    place =
        readers.size() == 1 || !piece->is_scattered_over ? target_of_copy(*piece, node, id) : std::nullopt;
    return place && scatter_target(problem, node, *place) &&
           std::ranges::all_of(readers, [&](Piece* reader) { return locate_terms(*reader, id, *place); });
  });
  Piece home{.target = {.dtype = node.dtype}};
  if (lender == readers.end()) {
    home.target.buffer = frontier.add_temporary(node.shape, node.dtype);
    place = view_of(node.shape, contiguous_strides(node.shape));
  } else {
    home = **lender;
    (*lender)->is_dropped = true;
    readers.erase(lender);
  }
  int generation = home.generation;
  for (const Piece* reader : readers) generation = std::max(generation, reader->generation + 1);
  for (Piece* reader : readers) load(*reader, id, home.target.buffer, node.dtype, generation, place);

  Piece& base =
      frontier.add_root(node.operands[0], home.target.buffer, place.value(), node.dtype, generation + 1);
  base.is_scattered_over = true;
  OperandView target = scatter_target(problem, node, place.value()).value();
  name_winners(problem, frontier, node, target.lookup.value(), generation);
  Piece& values =
      frontier.add_root(node.operands[2], home.target.buffer, target.start, node.dtype, generation);
  values.target.lookup = target.lookup->lookup;
  values.target.index =
      values.domain.through(values.terms[values.value].position, target.lookup->start).value();
  values.first_dependency = generation + 1;
  base.updates = values.updates = home.updates;
}

Inversion invert(const Problem& problem, Frontier& frontier, const ir::Node& node, int generation) {
  StoreRequests requests(frontier);
  const Lookup lookup = listed_index(problem, node, std::ref(requests));
  requests.complete_before(generation);
  const bool lists = node.op == Op::sum_along;
  for (PlacedStep& known : frontier.inversions()) {
    const Inversion& inversion = known.step.inversion.value();
    if (inversion.lookup != lookup || inversion.members.has_value() != lists) continue;
    known.generation = std::max(known.generation, generation);
    return inversion;
  }
  const std::int64_t batches = extent_of(lookup.index.map.batch);
  const std::int64_t columns = extent_of(lookup.index.map.column);
  if (batches * columns > kMostInvertedIndices)
    throw Unsupported(
        text("a scatter by {} indices is past the limit of {}", batches * columns, kMostInvertedIndices));
  Inversion inversion{lookup, lists ? frontier.add_temporary({batches, lookup.extent + 1}, DType::i32)
                                    : frontier.add_temporary({batches, columns}, DType::i64)};
  if (lists) inversion.members = frontier.add_temporary({batches, columns}, DType::i32);
  frontier.inversions().push_back(
      {generation, {.batches = batches, .columns = columns, .inversion = inversion}});
  return inversion;
}

}  // namespace fusemm::lower
