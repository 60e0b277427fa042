#include "lower/detours.hpp"

#include <algorithm>
#include <iterator>

#include "core/dtype.hpp"
#include "lower/node_traits.hpp"

namespace fusemm::lower {
namespace {

/// A value that reads more tensors and scalars is stored, since a kernel has few parameters and registers.
constexpr std::size_t kMostSources = 32;

/// Whether one of `steps` may read from `argument` what the first of them writes.
bool is_read_afterwards(const Access& write, bool is_store, Buffer argument, std::span<const Step> steps) {
  const auto written = reach_of(write);
  const auto meets = [&](const Access& read) {
    const auto [least, most] = reach_of(read);
    return read.buffer == argument && least <= written.second && written.first <= most;
  };
  return std::ranges::any_of(steps, [&](const Step& step) {
    const auto is_too_late = [&](const Access& load) {
      const bool is_own_element =
          is_store && &step == steps.data() && load.map == write.map && !load.lookup && !write.lookup;
      return meets(load) && !is_own_element;
    };
    return std::ranges::any_of(step.loads, is_too_late) || std::ranges::any_of(other_reads_of(step), meets);
  });
}

}  // namespace

std::vector<bool> nodes_of_many_sources(const ir::Graph& graph) {
  std::vector<bool> stored(graph.nodes.size());
  std::vector<std::vector<ir::NodeId>> sources(graph.nodes.size());
  for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const ir::Node& node = graph.nodes[id];
    const ir::OpInfo& op = ir::info(node.op);
    // A step loads all but its own product.
    const bool is_loaded =
        is_product(node) || op.kind == ir::OpKind::indexing || op.kind == ir::OpKind::selection;
    if (is_loaded) sources[id] = {id};
    if (node.op == ir::Op::constant || is_loaded) continue;
    for (int i = 0; i < op.operands; ++i) {
      const std::vector<ir::NodeId>& theirs = sources[node.operands[i]];
      std::vector<ir::NodeId> both;
      std::set_union(sources[id].begin(), sources[id].end(), theirs.begin(), theirs.end(),
                     std::back_inserter(both));
      sources[id] = std::move(both);
    }
    stored[id] = op.kind == ir::OpKind::pointwise && sources[id].size() > kMostSources;
    // Each view of a tensor is read apart from the others.
    const bool is_one_view = op.kind == ir::OpKind::layout && sources[id].size() == 1;
    if (op.operands == 0 || is_one_view || stored[id]) sources[id] = {id};
  }
  return stored;
}

bool mark_repeated_products(const ir::Graph& graph, const Grouping& grouping, std::vector<bool>& stored) {
  bool any = false;
  for (const auto& [node, computed] : grouping.computed) {
    const std::int64_t whole = element_count(graph.nodes[node].shape);
    if (computed - whole > whole / 4) any = stored[node] = true;
  }
  return any;
}

bool mark_repeated_sums(const ir::Graph& graph, const Grouping& grouping, std::vector<bool>& stored) {
  const std::vector<bool> decides = nodes_behind_choices(graph);
  bool any = false;
  for (const auto& [id, times] : grouping.reduced) {
    const ir::Node& node = graph.nodes[id];
    const bool rounds = is_floating(node.dtype) && node.op != ir::Op::amax && node.op != ir::Op::amin;
    if (times > 1 && rounds && decides[id] && !stored[id]) any = stored[id] = true;
  }
  return any;
}

bool mark_early_updates(const Problem& problem, const std::vector<Step>& steps, std::vector<bool>& buffered) {
  bool any = false;
  for (std::size_t at = 0; at < steps.size(); ++at) {
    for (std::size_t index = 0; const Access& write : writes_of(steps[at])) {
      const bool is_store = index++ < steps[at].stores.size();
      if (write.buffer.kind != Buffer::Kind::result || buffered[write.buffer.index]) continue;
      const std::optional<int> argument = problem.results[write.buffer.index].updates;
      if (argument && is_read_afterwards(write, is_store, {Buffer::Kind::argument, *argument},
                                         std::span(steps).subspan(at)))
        any = buffered[write.buffer.index] = true;
    }
  }
  return any;
}

}  // namespace fusemm::lower
