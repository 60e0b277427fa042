// From a graph to pieces.
#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/digits.hpp"
#include "lower/fusion.hpp"
#include "lower/node_traits.hpp"
#include "lower/passes.hpp"
#include "lower/terms.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

using ir::NodeId;
using ir::Op;
using ir::OpKind;

// Past these bounds a node is stored, which keeps the pieces' size linear in the graph's.
constexpr std::size_t kMostTermsPerNode = 64;
constexpr std::size_t kMostTermsPerNodeInPiece = 8;
constexpr int kMostPiecesPerRoot = 32;
constexpr std::size_t kMostGenerationsPerNode = 3;

constexpr std::int64_t kMostInvertedIndices = std::int64_t{1} << 30;

/// The type that a `promote` or a `cast` converts to.
DType converted_type(const ir::Node& node) {
  return node.op == Op::cast ? node.dtype : register_type(node.dtype);
}

/// Whether a store to `target` gives the same without the conversion from `from` to `to` before it.
bool store_implies(DType from, DType to, DType target) {
  return to == target || (from == DType::f32 && to == DType::f64) || (from == DType::i32 && to == DType::i64);
}

/// Visits each node after all its users, when every position at which any piece needs it is known. Each such
/// piece then computes the node itself, or loads it from a temporary that a new piece writes.
class Sweep {
 public:
  Sweep(const Problem& problem, const Limits& limits)
      : problem_(problem),
        graph_(problem.graph),
        limits_(limits),
        short_rows_(limits),
        traits_(traits_of(graph_, limits)),
        shared_(shared_operands(problem_, may_spare_transposes(), limits.shares_padded_operands)),
        is_behind_wide_result_(nodes_behind_wide_results(graph_)),
        needs_its_bits_(nodes_that_need_their_bits(graph_)),
        waiting_(graph_.nodes.size()),
        operand_stores_(graph_.nodes.size()) {
    short_rows_.long_row_span = 0;
  }

  Pieces run(const Detours& detours) {
    for (int result = 0; result < std::ssize(graph_.results); ++result) {
      if (element_count(graph_.nodes[graph_.results[result]].shape) > 0)
        add_result(result, detours.buffered[result]);
    }
    for (auto id = static_cast<NodeId>(graph_.nodes.size()) - 1; id >= 0; --id) {
      for (const auto& [form, store] : operand_stores_[id]) {
        add_root(id, store.place, form.second, store.generation).follows_loads =
            limits_.quantizes_operands && form.second == DType::e4m3;
      }
      const ir::Node& node = graph_.nodes[id];
      if (node.op == Op::topk_positions) {
        visit_topk(id);
      } else if (waiting_[id].empty()) {
        continue;
      } else if (ir::is_topk_values(graph_, node)) {
        topk_values_[node.operands[1]].push_back(id);
      } else {
        node.op == Op::scatter_along ? visit_scatter(id) : visit(id, detours.stored[id] || ir::is_kept(node));
      }
    }
    out_.spares_transposes =
        may_spare_transposes() && shared_ != shared_operands(problem_, false, limits_.shares_padded_operands);
    return std::move(out_);
  }

 private:
  /// A piece that needs the node being visited, and the structure that it has if it computes it.
  struct User {
    Piece* piece;
    std::optional<Structure> structure;
  };

  struct OperandStore {
    StoredNode place;
    int generation = 0;
  };

  /// The stores that one node has asked for.
  class Requests {
   public:
    explicit Requests(Sweep& sweep) : sweep_(sweep) {}
    StoredNode operator()(NodeId id, DType dtype, int axis) {
      return stores_.emplace_back(&sweep_.store_operand(id, dtype, axis))->place;
    }
    [[nodiscard]] bool empty() const { return stores_.empty(); }
    void meet_before(int generation) const {
      for (OperandStore* store : stores_) store->generation = std::max(store->generation, generation + 1);
    }

   private:
    Sweep& sweep_;
    std::vector<OperandStore*> stores_;
  };

  void add_result(int result, bool is_buffered) {
    const NodeId id = graph_.results[result];
    const ir::Node& node = graph_.nodes[id];
    const Layout& layout = problem_.results[result];
    Piece& piece =
        add_root(id, {{Buffer::Kind::result, result}, layout.strides}, node.dtype, is_buffered ? -1 : 0);
    piece.updates = layout.updates;
    if (!is_buffered) return;
    const Buffer buffer = add_temporary(node.shape, node.dtype);
    waiting_[id].pop_back();
    load(piece, id, buffer, node.dtype, 0);
    add_root(id, {buffer, contiguous_strides(node.shape)}, node.dtype, 0);
  }

  void visit(NodeId id, bool must_store) {
    const ir::Node& node = graph_.nodes[id];
    const bool is_indexed = ir::info(node.op).kind == OpKind::indexing;
    Requests requests(*this);
    if (is_product(node))
      segments_ = product_operands(problem_, node, std::ref(requests), shared_, limits_.gathers_operands);
    if (is_indexed) {
      const bool is_wide = is_behind_wide_result_[id] && is_floating(node.dtype) && !may_round(id);
      source_ = indexed_source(problem_, node, is_wide ? register_type(node.dtype) : node.dtype,
                               std::ref(requests), limits_.rounds_intermediates);
    }
    std::size_t terms = 0;
    for (Piece* piece : waiting_[id]) terms += merge_equal_terms(*piece, id);
    std::vector<User> users = take_users(id, must_store || (!is_cheap(id) && terms > kMostTermsPerNode));
    if (shared_[id]) join_operand_store(id, users);
    if (traits_[id].in_epilogue && ir::info(node.op).kind != OpKind::layout && users.size() > 1)
      leave_to_epilogue(users);
    int generation = schedule(id, users);
    if (std::any_of(users.begin(), users.end(), [](const User& user) { return !user.structure; })) {
      store_for(id, users, generation);
    }
    std::erase_if(users, [](const User& user) { return !user.structure; });
    if (is_indexed && (node.op == Op::sum_along || !requests.empty())) {
      for (const User& user : users) generation = std::max(generation, user.piece->generation);
      for (const User& user : users)
        user.piece->first_dependency = std::min(user.piece->first_dependency, generation + 1);
    }
    if (node.op == Op::sum_along) {
      const Inversion inversion = invert(node, generation + 1);
      source_.lookup.value().lookup.index.buffer = inversion.table;
      source_.lookup.value().lookup.members = inversion.members.value();
    }
    for (User& user : users) compute(*user.piece, id, std::move(user.structure.value()));
    requests.meet_before(generation);
  }

  /// One reduction writes both the positions and the values, and all who need either load them.
  void visit_topk(NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    std::vector<NodeId> outputs = topk_values_[id];
    outputs.push_back(id);
    int generation = 0;
    for (const NodeId output : outputs) {
      for (const Piece* reader : waiting_[output]) generation = std::max(generation, reader->generation + 1);
    }
    if (outputs.size() == 1 && waiting_[id].empty()) return;
    const ir::Node& scores = graph_.nodes[node.operands[0]];
    const DType registers = register_type(scores.dtype);
    const Buffer positions = add_temporary(node.shape, node.dtype);
    const Buffer values = add_temporary(node.shape, registers);
    for (const NodeId output : outputs) {
      for (Piece* reader : std::exchange(waiting_[output], {}))
        load(*reader, output, output == id ? positions : values, output == id ? node.dtype : registers,
             generation);
    }

    const std::int64_t count = node.shape[node.shape.size() - 1];
    const std::int64_t columns = scores.shape[scores.shape.size() - 1];
    const std::int64_t rows = element_count(node.shape) / count;
    Piece& piece = add_piece(generation);
    Domain& domain = piece.domain;
    const AffineId row = domain.add_variable(rows);
    const AffineId column = domain.add_variable(columns);
    const auto start_of_row = [&](std::int64_t pitch) {
      return domain.through(row, view_of({rows}, {pitch})).value();
    };
    piece.target = {positions, node.dtype, start_of_row(count)};
    piece.structure = {.fold = column, .top = TopK{static_cast<int>(count), node.attributes[0] != 0, values}};
    piece.reducer = node.op;
    piece.value = demand(piece, node.operands[0], domain.sum(start_of_row(columns), column));
  }

  /// A scatter is always in memory: its first operand is written there, and then its values over that.
  void visit_scatter(NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    std::vector<Piece*> readers = std::exchange(waiting_[id], {});
    for (Piece* piece : readers) merge_equal_terms(*piece, id);
    std::ranges::stable_sort(readers, {}, [](const Piece* piece) { return !piece->updates; });
    // A piece that would only copy the node lends its target instead.
    std::optional<View> place;
    const auto lender = std::ranges::find_if(readers, [&](Piece* piece) {
      place =
          readers.size() == 1 || !piece->is_scattered_over ? target_of_copy(*piece, node, id) : std::nullopt;
      return place && scatter_target(problem_, node, *place) &&
             std::ranges::all_of(readers, [&](Piece* reader) { return locate_terms(*reader, id, *place); });
    });
    Piece home{.target = {.dtype = node.dtype}};
    if (lender == readers.end()) {
      home.target.buffer = add_temporary(node.shape, node.dtype);
      place = view_of(node.shape, contiguous_strides(node.shape));
    } else {
      home = **lender;
      (*lender)->is_dropped = true;
      readers.erase(lender);
    }
    int generation = home.generation;
    for (const Piece* reader : readers) generation = std::max(generation, reader->generation + 1);
    for (Piece* reader : readers) load(*reader, id, home.target.buffer, node.dtype, generation, place);

    Piece& base = add_root(node.operands[0], home.target.buffer, place.value(), node.dtype, generation + 1);
    base.is_scattered_over = true;
    OperandView target = scatter_target(problem_, node, place.value()).value();
    name_winners(node, target.lookup.value(), generation);
    Piece& values = add_root(node.operands[2], home.target.buffer, target.start, node.dtype, generation);
    values.target.lookup = target.lookup->lookup;
    values.target.index =
        values.domain.through(values.terms[values.value].position, target.lookup->start).value();
    values.first_dependency = generation + 1;
    base.updates = values.updates = home.updates;
  }

  /// Says where a scatter of this generation finds the places that it writes. Lists of one have no repeats.
  void name_winners(const ir::Node& node, LookupView& target, int generation) {
    Requests requests(*this);
    const Lookup only = listed_index(problem_, node, std::ref(requests));
    const IndexMap& map = only.index.map;
    const bool lies_as_a_table = map.batch.empty() || map.batch == Digits{{extent_of(map.batch), 1}};
    if (!map.column.empty() || !lies_as_a_table) {
      target.lookup.index.buffer = invert(node, generation + 1).table;
      return;
    }
    target.lookup.kind = only.kind;
    target.lookup.index = {only.index.buffer, only.index.dtype};
    target.start.offset = only.index.map.offset;
    requests.meet_before(generation);
  }

  /// Of a `sum_along` or a `scatter_along`, in this generation or an earlier one. Equal ones are shared.
  Inversion invert(const ir::Node& node, int generation) {
    Requests requests(*this);
    const Lookup lookup = listed_index(problem_, node, std::ref(requests));
    requests.meet_before(generation);
    const bool lists = node.op == Op::sum_along;
    for (PlacedStep& known : out_.inversions) {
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
    Inversion inversion{lookup, lists ? add_temporary({batches, lookup.extent + 1}, DType::i32)
                                      : add_temporary({batches, columns}, DType::i64)};
    if (lists) inversion.members = add_temporary({batches, columns}, DType::i32);
    out_.inversions.push_back({generation, {.batches = batches, .columns = columns, .inversion = inversion}});
    return inversion;
  }

  [[nodiscard]] bool may_round(NodeId id) const {
    return limits_.rounds_intermediates && !needs_its_bits_[id];
  }

  [[nodiscard]] bool is_cheap(NodeId id) const { return traits_[id].cost <= kCheapNodes; }

  [[nodiscard]] bool is_dear(NodeId id, const std::vector<User>& users) const {
    const OpKind kind = ir::info(graph_.nodes[id].op).kind;
    if (kind == OpKind::layout) return false;
    if (kind == OpKind::reduction || graph_.nodes[id].op == Op::sum_along || traits_[id].in_epilogue)
      return true;
    if (limits_.rounds_intermediates && kind == OpKind::indexing) return true;
    std::set<int> generations;
    for (const User& user : users) {
      // The passes that quantize a value are bound by memory.
      if (!user.piece->follows_loads) generations.insert(user.piece->generation);
    }
    return !is_cheap(id) && generations.size() > kMostGenerationsPerNode;
  }

  std::vector<User> take_users(NodeId id, bool must_store) {
    std::vector<User> users;
    // A cut adds to the list.
    while (users.size() < waiting_[id].size()) {
      Piece& piece = *waiting_[id][users.size()];
      const bool crowded = !is_cheap(id) && piece.pending.at(id).size() > kMostTermsPerNodeInPiece;
      users.push_back({&piece, must_store || crowded ? std::nullopt : prepare(piece, id)});
    }
    waiting_[id].clear();
    return users;
  }

  [[nodiscard]] bool may_spare_transposes() const {
    return limits_.shares_accesses && problem_.has_new_results;
  }

  /// A piece with long rows cannot take a product. So it loads a value that an epilogue makes for others too.
  void leave_to_epilogue(std::vector<User>& users) const {
    const auto has_long_rows = [&](const User& user) {
      const std::optional<AffineId>& span = user.piece->structure.span;
      return span && user.piece->domain.range(*span).most >= limits_.row_span;
    };
    if (std::ranges::all_of(users, has_long_rows)) return;
    for (User& user : users) {
      if (has_long_rows(user)) user.structure.reset();
    }
  }

  /// A reduction of an operand, such as a bias gradient, runs in the step that stores the operand.
  void join_operand_store(NodeId id, const std::vector<User>& users) const {
    if (operand_stores_[id].empty()) return;
    const int generation = operand_stores_[id].begin()->second.generation;
    for (const User& user : users) {
      Piece& piece = *user.piece;
      const bool can_move = !piece.structure.product && piece.first_dependency > generation;
      if (piece.structure.fold && can_move) piece.generation = std::max(piece.generation, generation);
    }
  }

  /// Gives the generation in which the node is computed for those who load it. A node that is too dear to
  /// compute twice is computed in that generation alone: its other users move there, or else load it.
  int schedule(NodeId id, std::vector<User>& users) const {
    const bool dear = is_dear(id, users);
    int generation = 0;
    for (const User& user : users) {
      if (dear || !user.structure) {
        generation = std::max(generation, user.piece->generation + (user.structure ? 0 : 1));
      }
    }
    for (User& user : users) {
      Piece& piece = *user.piece;
      if (!dear || !user.structure || piece.generation == generation) continue;
      if (piece.structure.product || piece.first_dependency <= generation) {
        user.structure.reset();
      } else {
        piece.generation = generation;
      }
    }
    return generation;
  }

  /// Has the users with no structure load the node, and adds to `users` the pieces that write it.
  void store_for(NodeId id, std::vector<User>& users, int generation) {
    const ir::Node& node = graph_.nodes[id];
    // A value that was only widened from bf16 has that type in eager code too.
    const bool is_narrow = node.dtype == DType::bf16 ||
                           (node.op == Op::promote && graph_.nodes[node.operands[0]].dtype == DType::bf16);
    const bool rounds = is_narrow && register_type(node.dtype) == DType::f32 && may_round(id) &&
                        ir::info(node.op).kind != OpKind::reduction;
    const DType dtype = ir::is_kept(node) ? node.dtype : rounds ? DType::bf16 : register_type(node.dtype);
    const Buffer buffer = add_temporary(node.shape, dtype);
    for (const User& user : users) {
      if (!user.structure) load(*user.piece, id, buffer, dtype, generation);
    }
    // A piece that runs through a node in order, with nothing else to do, can always compute it.
    add_root(id, {buffer, contiguous_strides(node.shape)}, dtype, generation);
    for (User& writer : take_users(id, false))
      users.push_back({writer.piece, std::move(writer.structure.value())});
  }

  /// Finds what the piece's terms of the node read. It may split and cut the piece, but binds it to nothing.
  std::optional<Structure> prepare(Piece& piece, NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    const OpKind kind = ir::info(node.op).kind;
    bool possible = true;
    if (is_product(node)) return fuse_product(piece, graph_, id, segments_, limits_);
    if (kind == OpKind::reduction) {
      if (!is_folded_into_target(piece, id)) {
        if (limits_.halves_rows) cut_into_halves(piece, id);
        return fuse_row_reduction(piece, graph_, id, awaits_product(piece, id) ? short_rows_ : limits_);
      }
      possible = locate_terms(piece, id, reduction_views(graph_, node).kept);
    } else if (node.op == Op::concat) {
      for (const TermId term : piece.pending.at(id)) possible = possible && choose_side(piece, node, term);
    } else if (kind == OpKind::layout) {
      possible = locate_terms(piece, id, operand_view(graph_, node));
    } else if (kind == OpKind::indexing) {
      // An index that is only being checked is checked once, and not for each element that it is held
      // against.
      const auto is_repeated = [&](TermId term) {
        return !piece.domain.variables_outside(piece.terms[term].position).empty();
      };
      if (node.op == Op::gather_along && graph_.nodes[node.operands[0]].op == Op::arange &&
          std::ranges::any_of(piece.pending.at(id), is_repeated))
        return std::nullopt;
      possible = locate_terms(piece, id, source_.start) &&
                 locate_terms(piece, id, source_.lookup.value().start, &AffineAccess::index);
    } else if (node.op == Op::input || node.op == Op::arange) {
      possible = locate_terms(piece, id, source_view(problem_, node));
    }
    return possible ? std::optional(piece.structure) : std::nullopt;
  }

  /// Whether the piece needs a product that does not lead to the node. A long row would keep that one out.
  [[nodiscard]] bool awaits_product(const Piece& piece, NodeId id) const {
    return std::ranges::any_of(piece.pending, [&](const auto& needed) {
      return traits_[needed.first].in_epilogue && traits_[needed.first].stage >= traits_[id].stage;
    });
  }

  /// Leaves `count` values of the variable in the piece, and the rest to a new one. False if it cannot.
  bool cut_off(Piece& piece, int variable, std::int64_t count) {
    auto rest =
        pieces_per_root_[piece.root] < kMostPiecesPerRoot ? cut(piece, variable, count) : std::nullopt;
    if (!rest) return false;
    ++pieces_per_root_[piece.root];
    Piece& added = out_.pieces.emplace_back(std::move(*rest));
    for (const auto& needed : added.pending) waiting_[needed.first].push_back(&added);
    return true;
  }

  /// If the piece has whole rows, and the reduction adds up their pairs.
  void cut_into_halves(Piece& piece, NodeId id) {
    const Domain& domain = piece.domain;
    const Variables row = domain.variables_outside(piece.terms[piece.pending.at(id).front()].position);
    if (domain.count(row) == 2 * reduction_views(graph_, graph_.nodes[id]).count &&
        domain.extent(row.front()) % 2 == 0)
      cut_off(piece, row.front(), domain.extent(row.front()) / 2);
  }

  /// Cuts the piece until the term of a concat lies on one side of the seam.
  bool choose_side(Piece& piece, const ir::Node& node, TermId term) {
    Domain& domain = piece.domain;
    const auto axis = static_cast<int>(node.attributes[0]);
    const std::int64_t seam = graph_.nodes[node.operands[0]].shape[axis];
    const AffineId position = piece.terms[term].position;
    const auto index = domain.through(position, coordinate_view(node.shape, axis));
    if (!index) return false;
    while (domain.range(*index).least < seam && domain.range(*index).most >= seam) {
      // Halves join again as two panels. Any other broadcast is small, and cheaper to store than to follow.
      if (2 * seam != node.shape[axis] && !domain.variables_outside(position).empty()) return false;
      domain.make_rising(*index);
      const int variable = domain.variables_of(*index).front();
      const std::int64_t past_seam = (domain.range(*index).most - seam) / domain[*index].slopes[variable] + 1;
      if (!cut_off(piece, variable, std::max<std::int64_t>(domain.extent(variable) - past_seam, 1)))
        return false;
    }
    const int side = domain.range(*index).least < seam ? 0 : 1;
    piece.terms[term].instruction.slot = side;
    return locate(piece, term, concat_view(graph_, node, side));
  }

  /// Makes instructions of prepared terms, and asks for their operands.
  void compute(Piece& piece, NodeId id, Structure structure) {
    const ir::Node& node = graph_.nodes[id];
    const OpKind kind = ir::info(node.op).kind;
    piece.structure = std::move(structure);
    // A reduction over the first axis mixes rows anyway.
    if (kind == OpKind::reduction && limits_.is_batch_invariant)
      piece.keeps_order |= node.attributes[0] > 0 || reduces_last_axis(node);
    if (kind == OpKind::reduction && is_folded_into_target(piece, id)) return fold_into_target(piece, id);
    if (kind == OpKind::reduction) piece.reductions.emplace(id, false);
    for (const TermId term_id : resolve(piece, id)) {
      PieceTerm term = piece.terms[term_id];
      Instruction& instruction = term.instruction;
      instruction = {node.op, converted_type(node), {}, instruction.slot, node.literal};
      instruction.is_as_stored = ir::is_as_stored(node);
      instruction.is_rough = (node.op == Op::exp || node.op == Op::abs) && !node.attributes.empty();
      instruction.is_exact = node.op == Op::div && !node.attributes.empty();
      piece.follows_loads |= instruction.is_rough && node.op == Op::abs;
      if (kind == OpKind::layout || kind == OpKind::reduction) {
        const int side = std::exchange(instruction.slot, 0);
        instruction.operands[0] = demand(piece, node.operands[side], term.source.offset);
      } else if (kind == OpKind::pointwise) {
        for (int i = 0; i < ir::info(node.op).operands; ++i) {
          instruction.operands[i] = demand(piece, node.operands[i], term.position);
        }
      } else if (node.op == Op::input) {
        term.source = {
            {Buffer::Kind::argument, static_cast<int>(node.attributes[0])}, node.dtype, term.source.offset};
        term.source.is_decoded = is_coded(problem_, id);
      } else if (kind == OpKind::indexing) {
        instruction.op = Op::input;
        term.source = {source_.buffer, source_.dtype, term.source.offset, source_.lookup.value().lookup,
                       term.source.index};
      } else if (kind == OpKind::product) {
        instruction.op = Op::matmul;
      } else if (node.op == Op::scalar) {
        instruction.slot = static_cast<int>(node.attributes[0]);
      }
      const bool is_stored = term_id == piece.value && !piece.structure.fold;
      term.is_alias =
          kind == OpKind::layout || is_needless_conversion(node, is_stored ? &piece.target : nullptr);
      if (is_stored && term.is_alias) piece.value = instruction.operands[0];
      piece.terms[term_id] = term;
    }
  }

  /// `store` is where the node's value goes, if it goes nowhere else.
  [[nodiscard]] bool is_needless_conversion(const ir::Node& node, const AffineAccess* store) const {
    if (node.op != Op::promote && node.op != Op::cast) return false;
    const DType from = register_type(graph_.nodes[node.operands[0]].dtype);
    const DType to = converted_type(node);
    return from == to || (store != nullptr && store_implies(from, to, store->dtype));
  }

  void fold_into_target(Piece& piece, NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    const ReductionViews views = reduction_views(graph_, node);
    const AffineId fold = piece.domain.add_variable(views.count);
    const AffineId folded = piece.domain.through(fold, views.folded).value();
    const AffineId position = piece.domain.sum(piece.terms[piece.value].source.offset, folded);
    piece.pending.erase(id);
    // Only aliases that led to the reduction were there.
    piece.resolved.clear();
    piece.structure.fold = fold;
    piece.reducer = node.op;
    if (piece.target.buffer.kind == Buffer::Kind::temporary) piece.reductions.emplace(id, true);
    // The sums within a backward pass have rounded terms anyway.
    piece.may_approximate =
        problem_.has_new_results && node.op == Op::sum && !is_behind_wide_result_[id] &&
        (piece.target.buffer.kind == Buffer::Kind::temporary || limits_.rounds_intermediates);

    piece.value = demand(piece, node.operands[0], position);
  }

  TermId demand(Piece& piece, NodeId id, AffineId position) {
    std::vector<TermId>& terms = piece.pending[id];
    if (terms.empty()) waiting_[id].push_back(&piece);
    if (terms.empty() || piece.terms[terms.back()].position != position) {
      terms.push_back(static_cast<TermId>(piece.terms.size()));
      piece.terms.push_back({.position = position});
    }
    return terms.back();
  }

  /// Starts a piece that writes the whole of a node.
  Piece& add_root(NodeId id, const StoredNode& target, DType dtype, int generation) {
    return add_root(id, target.buffer, view_of(graph_.nodes[id].shape, target.strides), dtype, generation);
  }

  Piece& add_root(NodeId id, Buffer buffer, const View& place, DType dtype, int generation) {
    Piece& piece = add_piece(generation);
    const AffineId position = piece.domain.add_variable(element_count(graph_.nodes[id].shape));
    piece.target = {buffer, dtype, piece.domain.through(position, place).value()};
    piece.value = demand(piece, id, position);
    return piece;
  }

  Piece& add_piece(int generation) {
    Piece& piece = out_.pieces.emplace_back();
    piece.root = static_cast<int>(pieces_per_root_.size());
    piece.generation = generation;
    pieces_per_root_.push_back(1);
    return piece;
  }

  /// Rows start at aligned addresses, so that the widest loads can fetch them.
  OperandStore& store_operand(NodeId id, DType dtype, int k_axis) {
    const auto [entry, is_new] = operand_stores_[id].try_emplace({k_axis, dtype});
    if (is_new) {
      const ir::Node& node = graph_.nodes[id];
      const int last = node.shape.size() - 1;
      Dims padded = node.shape;
      std::swap(padded[k_axis], padded[last]);
      padded[last] = round_up(padded[last], kMaxAlignment / bytes_of(dtype));
      Dims strides = contiguous_strides(padded);
      std::swap(strides[k_axis], strides[last]);
      entry->second.place = {add_temporary(padded, dtype), strides};
    }
    return entry->second;
  }

  Buffer add_temporary(const Dims& shape, DType dtype) {
    return add_temporary_to(out_.temporary_bytes, shape, dtype);
  }

  const Problem& problem_;
  const ir::Graph& graph_;
  Limits limits_;
  Limits short_rows_;
  std::vector<Traits> traits_;
  std::vector<bool> shared_;                  ///< By node.
  std::vector<bool> is_behind_wide_result_;   ///< By node.
  std::vector<bool> needs_its_bits_;          ///< By node.
  std::vector<std::vector<Piece*>> waiting_;  ///< By node.
  std::vector<std::map<std::pair<int, DType>, OperandStore>>
      operand_stores_;                                 ///< By node, contiguous axis and type.
  std::vector<SegmentView> segments_;                  ///< Of the product being visited.
  OperandView source_;                                 ///< Of the indexing node being visited.
  std::map<NodeId, std::vector<NodeId>> topk_values_;  ///< By the node of their positions.
  std::vector<int> pieces_per_root_;
  Pieces out_;
};

}  // namespace

Pieces sweep(const Problem& problem, const Limits& limits, const Detours& detours) {
  return Sweep(problem, limits).run(detours);
}

}  // namespace fusemm::lower
