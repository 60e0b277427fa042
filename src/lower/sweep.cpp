// From a graph to pieces.
#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "core/dtype.hpp"
#include "lower/frontier.hpp"
#include "lower/node_traits.hpp"
#include "lower/passes.hpp"
#include "lower/scatters.hpp"
#include "lower/shared_operands.hpp"
#include "lower/term_builder.hpp"
#include "lower/terms.hpp"

namespace fusemm::lower {
namespace {

using ir::NodeId;
using ir::Op;
using ir::OpKind;

// Past these bounds a node is stored, which keeps the pieces' size linear in the graph's.
constexpr std::size_t kMostTermsPerNode = 64;
constexpr std::size_t kMostTermsPerNodeInPiece = 8;
constexpr std::size_t kMostGenerationsPerNode = 3;

/// Visits each node after all its users, when every position at which any piece needs it is known. Each such
/// piece then computes the node itself, or loads it from a temporary that a new piece writes.
class Sweep {
 public:
  Sweep(const Problem& problem, const Capabilities& capabilities)
      : problem_(problem),
        graph_(problem.graph),
        capabilities_(capabilities),
        traits_(traits_of(graph_, capabilities)),
        shared_(shared_operands(problem_, may_spare_transposes(), capabilities.shares_padded_operands)),
        is_behind_wide_result_(nodes_behind_wide_results(graph_)),
        needs_its_bits_(nodes_that_need_their_bits(graph_)),
        frontier_(graph_),
        builder_(problem, capabilities, traits_, is_behind_wide_result_, frontier_) {}

  Pieces run(const Detours& detours) && {
    for (int result = 0; result < std::ssize(graph_.results); ++result) {
      if (element_count(graph_.nodes[graph_.results[result]].shape) > 0)
        add_result(result, detours.buffered[result]);
    }
    for (auto id = static_cast<NodeId>(graph_.nodes.size()) - 1; id >= 0; --id) {
      add_operand_stores(id);
      const ir::Node& node = graph_.nodes[id];
      if (node.op == Op::topk_positions) {
        visit_topk(id);
      } else if (frontier_.waiting_for(id).empty()) {
        continue;
      } else if (ir::is_topk_values(graph_, node)) {
        topk_values_[node.operands[1]].push_back(id);
      } else if (node.op == Op::scatter_along) {
        visit_scatter(problem_, frontier_, id);
      } else {
        visit(id, detours.stored[id] || ir::is_kept(node));
      }
    }
    Pieces pieces = std::move(frontier_).finish();
    pieces.spares_transposes =
        may_spare_transposes() &&
        shared_ != shared_operands(problem_, false, capabilities_.shares_padded_operands);
    return pieces;
  }

 private:
  /// A piece that needs the node being visited, and the structure that it has if it computes it.
  struct User {
    Piece* piece;
    std::optional<Structure> structure;
  };

  /// A buffered result is written to a temporary, and copied in generation -1, after all else.
  void add_result(int result, bool is_buffered) {
    const NodeId id = graph_.results[result];
    const ir::Node& node = graph_.nodes[id];
    const Layout& layout = problem_.results[result];
    Piece& piece = frontier_.add_root(id, {{Buffer::Kind::result, result}, layout.strides}, node.dtype,
                                      is_buffered ? -1 : 0);
    piece.updates = layout.updates;
    if (!is_buffered) return;
    const Buffer buffer = frontier_.add_temporary(node.shape, node.dtype);
    frontier_.waiting_for(id).pop_back();
    load(piece, id, buffer, node.dtype, 0);
    frontier_.add_root(id, {buffer, contiguous_strides(node.shape)}, node.dtype, 0);
  }

  /// Starts the pieces that store the node for the products and indexing nodes that read it.
  void add_operand_stores(NodeId id) {
    for (const auto& [axis_and_type, store] : frontier_.operand_stores(id)) {
      const DType dtype = axis_and_type.second;
      Piece& piece = frontier_.add_root(id, store.place, dtype, store.generation);
      piece.follows_loads = capabilities_.quantizes_operands && dtype == DType::e4m3;
    }
  }

  NodeSources find_sources(NodeId id, StoreRequests& requests) const {
    const ir::Node& node = graph_.nodes[id];
    if (is_product(node))
      return {product_operands(problem_, node, std::ref(requests), shared_, capabilities_.gathers_operands)};
    if (ir::info(node.op).kind != OpKind::indexing) return {};
    const bool is_wide = is_behind_wide_result_[id] && is_floating(node.dtype) && !may_round(id);
    const DType dtype = is_wide ? register_type(node.dtype) : node.dtype;
    return {.indexed = indexed_source(problem_, node, dtype, std::ref(requests),
                                      capabilities_.rounds_intermediates)};
  }

  void visit(NodeId id, bool must_store) {
    const ir::Node& node = graph_.nodes[id];
    const bool is_indexed = ir::info(node.op).kind == OpKind::indexing;
    StoreRequests requests(frontier_);
    NodeSources sources = find_sources(id, requests);

    // Which pieces compute the node, and which load it.
    std::size_t terms = 0;
    for (Piece* piece : frontier_.waiting_for(id)) terms += merge_equal_terms(*piece, id);
    std::vector<User> users =
        take_users(id, sources, must_store || (!is_cheap(id) && terms > kMostTermsPerNode));
    if (shared_[id]) join_operand_store(id, users);
    if (traits_[id].in_epilogue && ir::info(node.op).kind != OpKind::layout && users.size() > 1)
      leave_to_epilogue(users);
    int generation = schedule(id, users);
    if (std::any_of(users.begin(), users.end(), [](const User& user) { return !user.structure; })) {
      store_for(id, sources, users, generation);
    }
    std::erase_if(users, [](const User& user) { return !user.structure; });

    // What the node reads from memory is written before any of the pieces that compute it runs.
    if (is_indexed && (node.op == Op::sum_along || !requests.empty())) {
      for (const User& user : users) generation = std::max(generation, user.piece->generation);
      for (const User& user : users)
        user.piece->first_dependency = std::min(user.piece->first_dependency, generation + 1);
    }
    if (node.op == Op::sum_along) {
      const Inversion inversion = invert(problem_, frontier_, node, generation + 1);
      Lookup& list = sources.indexed.lookup.value().lookup;
      list.index.buffer = inversion.table;
      list.members = inversion.members.value();
    }
    for (User& user : users) builder_.compute(*user.piece, id, sources, std::move(user.structure.value()));
    requests.complete_before(generation);
  }

  /// One reduction writes both the positions and the values, and all who need either load them.
  void visit_topk(NodeId id) {
    const ir::Node& node = graph_.nodes[id];
    std::vector<NodeId> outputs = topk_values_[id];
    outputs.push_back(id);
    int generation = 0;
    for (const NodeId output : outputs) {
      for (const Piece* reader : frontier_.waiting_for(output))
        generation = std::max(generation, reader->generation + 1);
    }
    if (outputs.size() == 1 && frontier_.waiting_for(id).empty()) return;
    const ir::Node& scores = graph_.nodes[node.operands[0]];
    const DType registers = register_type(scores.dtype);
    const Buffer positions = frontier_.add_temporary(node.shape, node.dtype);
    const Buffer values = frontier_.add_temporary(node.shape, registers);
    for (const NodeId output : outputs) {
      for (Piece* reader : std::exchange(frontier_.waiting_for(output), {}))
        load(*reader, output, output == id ? positions : values, output == id ? node.dtype : registers,
             generation);
    }

    const std::int64_t count = row_length(node);
    const std::int64_t columns = row_length(scores);
    const std::int64_t rows = element_count(node.shape) / count;
    Piece& piece = frontier_.add_piece(generation);
    Domain& domain = piece.domain;
    const AffineId row = domain.add_variable(rows);
    const AffineId column = domain.add_variable(columns);
    const auto start_of_row = [&](std::int64_t pitch) {
      return domain.through(row, view_of({rows}, {pitch})).value();
    };
    piece.target = {positions, node.dtype, start_of_row(count)};
    piece.structure = {.fold = column, .top = TopK{static_cast<int>(count), node.attributes[0] != 0, values}};
    piece.reducer = node.op;
    piece.value = frontier_.demand(piece, node.operands[0], domain.sum(start_of_row(columns), column));
  }

  [[nodiscard]] bool may_round(NodeId id) const {
    return capabilities_.rounds_intermediates && !needs_its_bits_[id];
  }

  [[nodiscard]] bool is_cheap(NodeId id) const { return traits_[id].cost <= kCheapNodes; }

  /// Whether the node must be computed in one generation only.
  [[nodiscard]] bool is_costly(NodeId id, const std::vector<User>& users) const {
    const OpKind kind = ir::info(graph_.nodes[id].op).kind;
    if (kind == OpKind::layout) return false;
    if (kind == OpKind::reduction || graph_.nodes[id].op == Op::sum_along || traits_[id].in_epilogue)
      return true;
    if (capabilities_.rounds_intermediates && kind == OpKind::indexing) return true;
    std::set<int> generations;
    for (const User& user : users) {
      // The passes that quantize a value are bound by memory.
      if (!user.piece->follows_loads) generations.insert(user.piece->generation);
    }
    return !is_cheap(id) && generations.size() > kMostGenerationsPerNode;
  }

  /// Empties the node's waiting list, and prepares each piece in it.
  /// Those that must load it get no structure.
  std::vector<User> take_users(NodeId id, const NodeSources& sources, bool must_store) {
    std::vector<User> users;
    // A cut adds to the list.
    while (users.size() < frontier_.waiting_for(id).size()) {
      Piece& piece = *frontier_.waiting_for(id)[users.size()];
      const bool crowded = !is_cheap(id) && piece.pending.at(id).size() > kMostTermsPerNodeInPiece;
      users.push_back({&piece, must_store || crowded ? std::nullopt : builder_.prepare(piece, id, sources)});
    }
    frontier_.waiting_for(id).clear();
    return users;
  }

  [[nodiscard]] bool may_spare_transposes() const {
    return capabilities_.shares_accesses && problem_.has_new_results;
  }

  /// A piece with long rows cannot also hold a product. So if other pieces need the value too, it loads that
  /// from their epilogue.
  void leave_to_epilogue(std::vector<User>& users) const {
    const auto has_long_rows = [&](const User& user) {
      const std::optional<AffineId>& span = user.piece->structure.span;
      return span && user.piece->domain.range(*span).most >= capabilities_.row_span;
    };
    if (std::ranges::all_of(users, has_long_rows)) return;
    for (User& user : users) {
      if (has_long_rows(user)) user.structure.reset();
    }
  }

  /// A reduction of an operand, such as a bias gradient, runs in the step that stores the operand.
  void join_operand_store(NodeId id, const std::vector<User>& users) const {
    if (frontier_.operand_stores(id).empty()) return;
    const int generation = frontier_.operand_stores(id).begin()->second.generation;
    for (const User& user : users) {
      Piece& piece = *user.piece;
      const bool can_move = !piece.structure.product && piece.first_dependency > generation;
      if (piece.structure.fold && can_move) piece.generation = std::max(piece.generation, generation);
    }
  }

  /// Gives the generation in which the node is computed for those who load it. A node that is too costly to
  /// compute twice is computed in that generation alone: its other users move there, or else load it.
  int schedule(NodeId id, std::vector<User>& users) const {
    const bool costly = is_costly(id, users);
    int generation = 0;
    for (const User& user : users) {
      if (costly || !user.structure) {
        generation = std::max(generation, user.piece->generation + (user.structure ? 0 : 1));
      }
    }
    for (User& user : users) {
      Piece& piece = *user.piece;
      if (!costly || !user.structure || piece.generation == generation) continue;
      if (piece.structure.product || piece.first_dependency <= generation) {
        user.structure.reset();
      } else {
        piece.generation = generation;
      }
    }
    return generation;
  }

  /// Has the users with no structure load the node, and adds to `users` the pieces that write it.
  void store_for(NodeId id, const NodeSources& sources, std::vector<User>& users, int generation) {
    const ir::Node& node = graph_.nodes[id];
    // A value that was only widened from bf16 has that type in eager code too.
    const bool is_narrow = node.dtype == DType::bf16 ||
                           (node.op == Op::promote && graph_.nodes[node.operands[0]].dtype == DType::bf16);
    const bool rounds = is_narrow && register_type(node.dtype) == DType::f32 && may_round(id) &&
                        ir::info(node.op).kind != OpKind::reduction;
    const DType dtype = ir::is_kept(node) ? node.dtype : rounds ? DType::bf16 : register_type(node.dtype);
    const Buffer buffer = frontier_.add_temporary(node.shape, dtype);
    for (const User& user : users) {
      if (!user.structure) load(*user.piece, id, buffer, dtype, generation);
    }
    // A piece that runs through a node in order, with nothing else to do, can always compute it.
    frontier_.add_root(id, {buffer, contiguous_strides(node.shape)}, dtype, generation);
    for (User& writer : take_users(id, sources, false))
      users.push_back({writer.piece, std::move(writer.structure.value())});
  }

  const Problem& problem_;
  const ir::Graph& graph_;
  const Capabilities& capabilities_;
  /// These four are by node.
  std::vector<Traits> traits_;
  std::vector<bool> shared_;
  std::vector<bool> is_behind_wide_result_;
  std::vector<bool> needs_its_bits_;
  std::map<NodeId, std::vector<NodeId>> topk_values_;  ///< By the node of their positions.
  Frontier frontier_;
  TermBuilder builder_;
};

}  // namespace

Pieces sweep(const Problem& problem, const Capabilities& capabilities, const Detours& detours) {
  return Sweep(problem, capabilities).run(detours);
}

}  // namespace fusemm::lower
