#include "random_inputs.hpp"

#include <algorithm>
#include <cmath>

#include "core/convert.hpp"
#include "core/dtype.hpp"

namespace fusemm::cli {
namespace {

using Ceilings = std::map<std::size_t, std::int64_t>;

void lower_limit(Ceilings& limits, std::size_t key, std::int64_t limit) {
  std::int64_t& known = limits.try_emplace(key, limit).first->second;
  known = std::min(known, limit);
}

/// From limits by node to those of the integer arguments behind them, by position.
Ceilings traced_back(const ir::Graph& graph, Ceilings by_node) {
  Ceilings by_position;
  while (!by_node.empty()) {
    const auto last = by_node.extract(std::prev(by_node.end()));
    const ir::Node& node = graph.nodes[last.key()];
    if (!is_integer(node.dtype)) continue;
    if (node.op == ir::Op::input) lower_limit(by_position, argument_position(node), last.mapped());
    for (const ir::NodeId operand : operands_of(node)) lower_limit(by_node, operand, last.mapped());
  }
  return by_position;
}

}  // namespace

RandomInputs::RandomInputs(const ir::Graph& graph, tune::Rig& rig) : rig_(rig) {
  Ceilings places;
  Ceilings extents;
  for (const ir::Node& node : graph.nodes) {
    const Dims& first = graph.nodes[node.operands[0]].shape;
    if (node.op == ir::Op::grouped_mm)
      lower_limit(extents, node.operands[2], first[groups_split_k(node) ? 1 : 0]);
    if (ir::info(node.op).kind == ir::OpKind::indexing)
      lower_limit(places, node.operands[1],
                  (node.op == ir::Op::gather_along ? first : node.shape)[node.attributes[0]]);
  }
  places_ = traced_back(graph, std::move(places));
  extents_ = traced_back(graph, std::move(extents));
}

void RandomInputs::fill(std::size_t position, const TensorView& tensor) {
  constexpr std::int64_t kPeriod = 262'139;  // A prime, so that rows differ.
  const std::int64_t count = element_count(tensor.shape);
  const auto value_at = [&](std::int64_t at) {
    if (extents_.contains(position))
      return static_cast<double>(extents_[position] * (at + 1)) / static_cast<double>(count);
    if (places_.contains(position)) return static_cast<double>(places_[position]) * (uniform() + 1) / 2;
    if (tensor.dtype == DType::boolean) return std::floor(uniform());
    return is_floating(tensor.dtype) ? uniform() : 127 * uniform();
  };
  const std::int64_t size = bytes_of(tensor.dtype);
  const std::int64_t period = extents_.contains(position) ? count : std::min(count, kPeriod);
  std::vector<char> pattern(period * size);
  for (std::int64_t at = 0; at < period; ++at)
    store_element(&pattern[at * size], {.real = value_at(at)}, DType::f64, tensor.dtype);
  for (std::int64_t at = 0; at < count; at += period)
    rig_.copy(static_cast<char*>(tensor.data) + at * size, pattern.data(),
              std::min(period, count - at) * size);
}

double RandomInputs::uniform() {
  state_ = state_ * 6364136223846793005U + 1442695040888963407U;
  return static_cast<double>(state_ >> 11) * 0x1p-52 - 1;
}

}  // namespace fusemm::cli
