// From pieces to steps: pieces of one generation and size are gathered into groups, and each is one step.
#include <algorithm>
#include <tuple>
#include <utility>

#include "lower/axes.hpp"
#include "lower/fusion.hpp"
#include "lower/merge.hpp"
#include "lower/passes.hpp"
#include "lower/piece.hpp"

namespace fusemm::lower {
namespace {

/// These keep a kernel's parameters and program within reason.
constexpr std::size_t kMostOutputs = 64;
constexpr std::size_t kMostLoads = 64;
/// A piece tries to join only the latest groups of its size, which keeps the time linear.
constexpr std::ptrdiff_t kGroupsTried = 16;

/// A piece, and a step that does it alone.
struct Part {
  const Piece* piece;
  Step step;
};

/// What the members of a group have in common. The first one sets the extents.
struct Frame {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::vector<Product> panels;         ///< Each as a product of its own.
  std::vector<PieceOperands> sources;  ///< By panel.
  bool reduces_in_program = false;
  bool folds_rows = false;
  std::vector<Access> loads;

  /// Null, unless the product is a grouped one.
  [[nodiscard]] const Groups* product_groups() const {
    return panels.empty() || !panels.front().groups ? nullptr : &*panels.front().groups;
  }
};

struct PieceGroup {
  const Piece* first;
  Frame frame;
  std::vector<Step> members;
  bool updates = false;  ///< It writes to an argument.
  std::set<ReductionUse> reductions;
};

/// A part adapts to the group that it joins, so those that can adapt least go first.
auto joining_order(const Part& part) {
  const Step& step = part.step;
  const auto panels = step.product ? step.product->panels() : 0;
  const std::int64_t area = step.product ? step.rows * step.columns : step.columns;
  const int freedom = step.product ? 0 : reduces_in_program(step) ? 1 : !step.reductions.empty() ? 2 : 3;
  return std::tuple(-part.piece->generation, freedom, area, -panels, step.rows);
}

bool add_panels(Frame& frame, const Product& product, const PieceProduct& source) {
  const auto differ_only_on_right = [](const Segment& a, const Segment& b) {
    return a.k == b.k && a.left == b.left && a.scale == b.scale;
  };
  if (!frame.panels.empty() &&
      (frame.panels.front().groups != product.groups ||
       !std::ranges::equal(frame.panels.front().segments, product.segments, differ_only_on_right)))
    return false;
  for (int slot = 0; slot < product.panels(); ++slot) {
    Product panel = panel_of(product, slot);
    if (std::ranges::find(frame.panels, panel) != frame.panels.end()) continue;
    frame.panels.push_back(std::move(panel));
    frame.sources.push_back(source.panels[slot]);
  }
  return can_pair(frame.sources.front(), frame.sources.back());
}

/// Whether the step and the frame load some full matrix in the same way.
bool shares_a_load(const Step& step, const Frame& frame) {
  return std::ranges::any_of(step.loads, [&](const Access& load) {
    return !is_broadcast(load.map.row) && !is_broadcast(load.map.column) &&
           std::ranges::count(frame.loads, load) > 0;
  });
}

/// A part that makes fp8 codes may store them transposed, which takes a kernel of its own shape. So it joins
/// only plain steps with which it shares a load.
bool suits_codes(const Part& part, const Frame& frame) {
  if (!part.piece->follows_loads || part.step.product || has_reductions(part.step)) return true;
  return frame.panels.empty() && !frame.reduces_in_program && shares_a_load(part.step, frame);
}

/// The part with the frame's extents, if it can share a step with it. Adds the part's needs to `frame`.
std::optional<Step> adapt(const Part& part, Frame& frame, const Capabilities& capabilities) {
  const auto& source = part.piece->structure.product;
  auto step = (source ? narrowed : regrouped)(part.step, frame.rows, frame.columns);
  if (!step || (source && !add_panels(frame, step->product.value(), *source))) return std::nullopt;
  const Groups* const groups = frame.product_groups();
  if (groups != nullptr && groups->axis == Groups::Axis::rows &&
      std::ranges::any_of(step->reductions, &Reduction::over_rows))
    return std::nullopt;
  for (const Access& load : step->loads) {
    if (std::find(frame.loads.begin(), frame.loads.end(), load) == frame.loads.end())
      frame.loads.push_back(load);
  }
  frame.reduces_in_program |= reduces_in_program(*step);
  const auto panels = std::max<std::ptrdiff_t>(std::ssize(frame.panels), 1);
  if (panels > capabilities.panels) return std::nullopt;
  frame.folds_rows |=
      std::ranges::any_of(step->reductions, [](const Reduction& each) { return !each.over_columns; });
  // A block has few long rows, so it would leave about as many partial results as it has elements.
  const bool may_be_long = frame.panels.empty() && !frame.folds_rows;
  if (frame.reduces_in_program &&
      frame.columns * panels > std::max(capabilities.row_span, may_be_long ? capabilities.long_row_span : 0))
    return std::nullopt;
  return step;
}

/// Adds all of `parts`, or none.
bool try_join(PieceGroup& group, std::initializer_list<const Part*> parts, const Capabilities& capabilities) {
  if (group.members.size() + parts.size() > kMostOutputs) return false;
  Frame frame = group.frame;
  std::vector<Step> steps;
  for (const Part* part : parts) {
    auto step = suits_codes(*part, frame) ? adapt(*part, frame, capabilities) : std::nullopt;
    if (!step) return false;
    steps.push_back(std::move(*step));
  }
  if (frame.loads.size() > std::max(kMostLoads, group.frame.loads.size())) return false;
  group.frame = std::move(frame);
  for (Step& step : steps) group.members.push_back(std::move(step));
  for (const Part* part : parts)
    group.reductions.insert(part->piece->reductions.begin(), part->piece->reductions.end());
  group.updates |= (*parts.begin())->piece->updates.has_value();
  return true;
}

/// Cuts a piece in two, so that columns of its product that are `distance` apart pair up.
std::optional<Piece> cut_into_pair(Piece& piece, std::int64_t distance) {
  const AffineId position = piece.structure.product->position;
  const std::int64_t pairs = piece.domain.range(position).most / (2 * distance) + 1;
  const auto side = piece.domain.through(position, view_of({pairs, 2, distance}, {0, 1, 0}));
  const Variables variables = side ? piece.domain.variables_of(*side) : Variables{};
  return variables.size() == 1 ? cut(piece, variables[0], 1) : std::nullopt;
}

/// Fits a whole product, as two halves, to a group that works on halves of it.
bool try_join_halves(PieceGroup& group, const Piece& whole, const Capabilities& capabilities) {
  const auto& model = group.first->structure.product;
  const auto& product = whole.structure.product;
  if (!model || !product || product->panels.size() > 1 ||
      product->panels[0].product != model->panels[0].product) {
    return false;
  }
  const Domain& domain = group.first->domain;
  std::vector<std::int64_t> distances{1};
  for (const Digit& digit : domain.digits(model->position, domain.variables_of(model->position))) {
    distances.push_back(digit.extent * digit.stride);
  }
  return std::any_of(distances.begin(), distances.end(), [&](std::int64_t distance) {
    Piece low = whole;
    auto high = cut_into_pair(low, distance);
    if (!high) return false;
    const Part low_part{&low, emit(low)};
    const Part high_part{&*high, emit(*high)};
    return try_join(group, {&low_part, &high_part}, capabilities);
  });
}

/// Whether the caller may pass one tensor as both a side input and a result of the step.
bool may_work_in_place(const Step& step) {
  for (const Store& store : step.stores) {
    if (store.target.buffer.kind != Buffer::Kind::result) continue;
    for (const Access& load : step.loads) {
      if (load.buffer.kind == Buffer::Kind::argument && load.map == store.target.map) return true;
    }
  }
  return false;
}

/// The order of the steps of one generation.
enum class Turn : std::uint8_t {
  early,  ///< A sum by index, which frees more memory than it fills.
  any,
  late,  ///< It may overwrite an argument, so it goes after the argument's other readers.
};

Turn turn_of(const Step& step) {
  if (may_work_in_place(step)) return Turn::late;
  return !step.product && !lookups_of(step).empty() ? Turn::early : Turn::any;
}

/// Whether the piece copies part of an argument onto itself.
bool changes_nothing(const Piece& piece) {
  if (!piece.updates || piece.structure.fold || piece.target.lookup) return false;
  TermId value = piece.value;
  while (piece.terms[value].is_alias) value = piece.terms[value].instruction.operands[0];
  const PieceTerm& term = piece.terms[value];
  return term.instruction.op == ir::Op::input &&
         term.source.buffer == Buffer{Buffer::Kind::argument, *piece.updates} && !term.source.lookup &&
         piece.domain[term.source.offset] == piece.domain[piece.target.offset];
}

/// Whether the piece may run in any generation after those that it loads from.
bool can_run_earlier(const Piece& piece) {
  return !piece.structure.product && !piece.is_scattered_over &&
         piece.target.buffer.kind == Buffer::Kind::temporary && !piece.target.lookup;
}

/// Whether a product's epilogue loads all that the step does,
/// as it does when a backward pass makes an activation again.
bool reads_the_same(const Step& step, const PieceGroup& group) {
  return !group.frame.panels.empty() && std::ranges::all_of(step.loads, [&](const Access& load) {
    return std::ranges::count(group.frame.loads, load.buffer, &Access::buffer) > 0;
  });
}

bool spares_loads(const Step& step, const PieceGroup& group) {
  if (!group.frame.panels.empty() || step.loads.empty()) return reads_the_same(step, group);
  return std::ranges::any_of(step.loads, [&](const Access& load) {
    return !is_broadcast(load.map.column) &&
           std::ranges::count(group.frame.loads, load.buffer, &Access::buffer) > 0;
  });
}

class Grouper {
 public:
  explicit Grouper(const Capabilities& capabilities) : capabilities_(capabilities) {}

  void add(const Part& part) {
    const int generation = place(part);
    const Buffer target = part.piece->target.buffer;
    if (target.kind != Buffer::Kind::temporary) return;
    int& last = written_in_.try_emplace(target.index, generation).first->second;
    last = std::min(last, generation);
  }

  Grouping finish(const std::vector<PlacedStep>& inversions) {
    Grouping grouping{.shares_loads = shares_loads_};
    std::multimap<std::pair<int, Turn>, Step> in_order;
    for (const auto& [generation, step] : inversions)
      in_order.emplace(std::pair(-generation, Turn::early), step);
    for (PieceGroup& group : groups_) {
      Step step = merge(group.members, paired(group.frame.panels));
      for (const PieceOperands& panel : group.frame.sources)
        grouping.computed[panel.product] += elements_of(step);
      for (const auto& [node, is_folded] : group.reductions) ++grouping.reduced[node];
      if (auto folded = with_batches_as_rows(step)) step = std::move(*folded);
      const std::pair rank(-group.first->generation, group.updates ? Turn::late : turn_of(step));
      in_order.emplace(rank, std::move(step));
    }
    for (auto& entry : in_order) grouping.steps.push_back(std::move(entry.second));
    return grouping;
  }

 private:
  /// Gives the generation of the group that takes the part.
  int place(const Part& part) {
    const int generation = part.piece->generation;
    const std::int64_t elements = elements_of(part.step);
    const auto joins = [&](PieceGroup* group) { return try_join(*group, {&part}, capabilities_); };
    const auto joins_in_halves = [&](PieceGroup* group) {
      return try_join_halves(*group, *part.piece, capabilities_);
    };
    const auto joins_early = [&](PieceGroup* group) {
      const bool follows = part.piece->follows_loads && shares_a_load(part.step, group->frame);
      return (follows || reads_the_same(part.step, *group)) && joins(group);
    };
    if (capabilities_.shares_accesses && can_run_earlier(*part.piece) && !groups_.empty()) {
      const int earliest = std::min(first_dependency(part) - 1, groups_.front().first->generation);
      // Scales are found as early as they can be, so that their codes can be made beside others.
      const bool finds_scales = part.piece->follows_loads && part.piece->structure.fold;
      for (int moved = 1; moved <= earliest - generation; ++moved) {
        const int earlier = finds_scales ? earliest + 1 - moved : generation + moved;
        if (!any_recent(earlier, elements, joins_early)) continue;
        shares_loads_ = true;
        return earlier;
      }
    }
    // A large part is faster in a kernel of its own, unless joining another step saves it loads.
    constexpr std::int64_t kWorthAPass = 1 << 21;
    const bool prefers_own_kernel =
        capabilities_.rounds_intermediates && !part.step.product && elements >= kWorthAPass;
    const auto joins_if_it_pays = [&](PieceGroup* group) {
      return (!prefers_own_kernel || spares_loads(part.step, *group)) && joins(group);
    };
    const auto finds_halves = [&] {
      return elements % 2 == 0 && any_recent(generation, elements / 2, joins_in_halves);
    };
    // Halves go first here. Joined whole, as the second panel of another product,
    // this one would be computed twice.
    if (capabilities_.halves_rows && finds_halves()) return generation;
    if (any_recent(generation, elements, joins_if_it_pays)) return generation;
    if (!capabilities_.halves_rows && finds_halves()) return generation;
    PieceGroup& group = groups_.emplace_back(PieceGroup{part.piece, {part.step.rows, part.step.columns}});
    by_size_[{generation, elements}].push_back(&group);
    group.updates = part.piece->updates.has_value();
    group.reductions = part.piece->reductions;
    group.members.push_back(adapt(part, group.frame, capabilities_).value());
    return generation;
  }

  /// As Piece::first_dependency, but the pieces that it loads from may have moved to other generations since.
  [[nodiscard]] int first_dependency(const Part& part) const {
    if (!part.piece->follows_loads || !lookups_of(part.step).empty()) return part.piece->first_dependency;
    int first = std::numeric_limits<int>::max();
    for (const Access& load : part.step.loads) {
      if (load.buffer.kind == Buffer::Kind::argument) continue;
      const bool is_known =
          load.buffer.kind == Buffer::Kind::temporary && written_in_.contains(load.buffer.index);
      first = std::min(first, is_known ? written_in_.at(load.buffer.index) : part.piece->first_dependency);
    }
    return first;
  }

  /// The panels as one product, in the order of their addresses.
  static std::optional<Product> paired(std::vector<Product> panels) {
    if (panels.empty()) return std::nullopt;
    std::ranges::stable_sort(panels, {}, [](const Product& panel) {
      const Access& first = panel.segments.front().right.panels.front();
      return std::tuple(first.buffer.kind, first.buffer.index, first.map.offset);
    });
    if (panels.size() > 1) add_panel(panels.front(), panels.back());
    return panels.front();
  }

  template <class Accepts>
  bool any_recent(int generation, std::int64_t elements, Accepts accepts) {
    const std::vector<PieceGroup*>& groups = by_size_[{generation, elements}];
    return std::any_of(groups.end() - std::min(std::ssize(groups), kGroupsTried), groups.end(), accepts);
  }

  Capabilities capabilities_;
  bool shares_loads_ = false;
  std::map<int, int> written_in_;  ///< By temporary: the last generation that writes it.
  std::deque<PieceGroup> groups_;
  std::map<std::pair<int, std::int64_t>, std::vector<PieceGroup*>> by_size_;  ///< By generation and elements.
};

}  // namespace

Grouping group_pieces(Pieces& swept, const Capabilities& capabilities) {
  std::multimap<decltype(joining_order({})), Part> parts;
  for (Piece& piece : swept.pieces) {
    if (piece.is_dropped || changes_nothing(piece)) continue;
    Part part{&piece, emit(piece)};
    parts.emplace(joining_order(part), std::move(part));
  }
  Grouper grouper(capabilities);
  for (const auto& entry : parts) grouper.add(entry.second);
  return grouper.finish(swept.inversions);
}

}  // namespace fusemm::lower
