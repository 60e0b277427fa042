// The product's epilogue stores exp(scores - shift). A row's maximum is not known yet, so the shift comes
// from a sample of the row. The row scales then go to the other operand of the products that follow, or to
// their epilogues. Label smoothing adds a term of rank one, whose products are sums of the other operand.
// If a sample was too low, or any number is out of range, conditional steps write the gradient itself.
#include "lower/factored_gradient.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/indexing.hpp"
#include "ir/picking.hpp"
#include "ir/shapes.hpp"
#include "lower/factors.hpp"

namespace fusemm::lower {
namespace {

constexpr std::int64_t kSampledColumns = 256;
/// The shift is the sample's maximum plus the first of these.
/// A row's true maximum may exceed it by the second.
constexpr double kShiftAboveSample = 12;
constexpr double kLargestExponent = 30;
/// An operand times a scale within these bounds keeps its digits.
constexpr double kLeastScale = 0x1p-90;
constexpr double kGreatestScale = 0x1p60;

bool is_rearranged(const ir::Node& node) { return node.op == ir::Op::reshape || node.op == ir::Op::permute; }

/// The largest operand that is computed, among those whose type has the range to be stored unscaled.
std::optional<ir::NodeId> largest_operand(const ir::Graph& graph) {
  std::optional<ir::NodeId> largest;
  for (const ir::Node& product : graph.nodes) {
    if (product.op != ir::Op::matmul) continue;
    for (ir::NodeId id : operands_of(product)) {
      while (is_rearranged(graph.nodes[id])) id = graph.nodes[id].operands[0];
      const ir::Node& node = graph.nodes[id];
      if (ir::info(node.op).kind == ir::OpKind::pointwise && ir::has_full_range(node.dtype) &&
          !node.shape.empty() &&
          (!largest || element_count(node.shape) > element_count(graph.nodes[*largest].shape)))
        largest = id;
    }
  }
  return largest;
}

/// unscaled * scale + offset. All have one rank, and size 1 along the axes on which they do not vary.
struct ScaledMatrix {
  Value unscaled;
  Value scale;
  std::optional<RankOne> offset;

  [[nodiscard]] Value value() const {
    const Value scaled = unscaled * scale;
    return ir::promote(offset ? scaled + offset->by_row * offset->by_column : scaled, unscaled.dtype());
  }

  [[nodiscard]] ScaledMatrix permuted(const Dims& order) const {
    ScaledMatrix view{permute(unscaled, order), permute(scale, order)};
    if (offset) view.offset = {permute(offset->by_row, order), permute(offset->by_column, order)};
    return view;
  }

  /// The columns are the last axis, before and after.
  [[nodiscard]] ScaledMatrix reshaped(const Dims& shape) const {
    const Dims column = ir::spliced(shape, shape.size() - 1, 1, {1});
    ScaledMatrix view{reshape(unscaled, shape), reshape(scale, column)};
    Dims row = shape;
    std::ranges::fill(row, 1);
    row[row.size() - 1] = -1;
    if (offset) view.offset = {reshape(offset->by_row, column), reshape(offset->by_column, row)};
    return view;
  }
};

/// The product of `term`, on `side`, with `other`: one weighted sum along K, which each row or column scales.
Value rank_one_product(const RankOne& term, int side, const Value& other) {
  Value summed = ir::promote(other, term.by_row.dtype());
  Value outside = 1;
  for (const Value& factor : {term.by_row, term.by_column}) {
    if (factor.size(side == 0 ? -1 : -2) > 1)
      summed = summed * transpose(factor);
    else
      outside = outside * factor;
  }
  return outside * sum(summed, {side == 0 ? -2 : -1}, true);
}

/// The product `node`, with `matrix` on `side`. Its scales go to the other operand, or to the result.
Value scaled_product(const ir::Node& node, std::vector<Value> operands, int side, const ScaledMatrix& matrix,
                     bool scales_along_k) {
  const Value other = operands[1 - side];
  operands[side] = matrix.unscaled;
  if (scales_along_k)
    operands[1 - side] = ir::promote(other * transpose(matrix.scale), matrix.unscaled.dtype());
  Value product = ir::make(node, operands);
  if (!scales_along_k) product = product * matrix.scale;
  if (matrix.offset) product = product + rank_one_product(*matrix.offset, side, other);
  return ir::promote(product, node.dtype);
}

/// The graph's results, with `whole` in place of the node `gradient`. Its scales move past the products.
std::vector<Value> with_scales_moved(const ir::Graph& graph, ir::NodeId gradient, const ScaledMatrix& whole) {
  const std::int64_t columns = whole.unscaled.size(-1);
  std::map<ir::NodeId, ScaledMatrix> views;
  return ir::rewritten(graph, [&](ir::NodeId id, const std::vector<Value>& operands) {
    const ir::Node& node = graph.nodes[id];
    const auto view = [&](const ScaledMatrix& matrix) {
      return views.emplace(id, matrix).first->second.value();
    };
    if (id == gradient) return view(whole.reshaped(node.shape));
    for (int side = 0; side < std::ssize(operands); ++side) {
      const auto found = views.find(node.operands.at(side));
      if (found == views.end()) continue;
      const auto& [unscaled, scale, offset] = found->second;
      if (node.op == ir::Op::permute) return view(found->second.permuted(node.attributes));
      if (node.op == ir::Op::reshape && !node.shape.empty() && scale.size(-1) == 1 &&
          element_count(node.shape) / row_length(node) == element_count(scale.shape()) &&
          unscaled.size(-1) == columns && row_length(node) == columns)
        return view(found->second.reshaped(node.shape));
      // With the columns as a batch, the scales vary along both of the operand's axes.
      if (node.op != ir::Op::matmul || (scale.size(-1) > 1 && scale.size(-2) > 1)) break;
      const int k = side == 0 ? -1 : -2;
      return scaled_product(node, operands, side, found->second,
                            unscaled.size(k) != columns || scale.size(k) > 1);
    }
    return ir::make(node, operands);
  });
}

/// By node: whether it is as large as the gradient, and comes from a product with no reduction between.
std::vector<bool> scores_of(const ir::Graph& graph, std::int64_t elements, ir::NodeId last) {
  std::vector<bool> found(graph.nodes.size());
  for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const ir::Node& node = graph.nodes[id];
    found[id] =
        element_count(node.shape) == elements && (is_product(node) ? id <= last : any_operand(node, found));
  }
  return found;
}

/// The first results of the factored graph. The problem's own results follow, and then the normalisers.
enum FactoredValue : std::uint8_t {
  kGradient,   ///< As the problem computes it.
  kUnscaled,   ///< The gradient without its row scales.
  kLargest,    ///< Each row's largest score.
  kTotal,      ///< Each row's sum of exp(scores - shift).
  kScale,      ///< Each row's scale.
  kIsUnsafe,   ///< Not 0 if any row is out of range.
  kException,  ///< Each row's unscaled element at its label.
  kColumn,     ///< That label.
  kStored,     ///< kUnscaled, as it is read back.
  kResults
};

/// The reductions of the scores, which the first product's epilogue makes. The graph's results are in the
/// order of FactoredValue. Nothing, if a result needs the scores in any other way. Also nothing if an operand
/// of that product must be computed first, since that step would run three times.
std::optional<std::vector<ir::NodeId>> statistics_of(const ir::Graph& graph) {
  const std::vector<bool> is_score =
      scores_of(graph, element_count(graph.nodes[graph.results[kGradient]].shape), graph.results[kGradient]);
  std::vector<ir::NodeId> statistics;
  std::vector<bool> is_late;
  std::vector<bool> is_in_memory;
  for (ir::NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const ir::Node& node = graph.nodes[id];
    const ir::OpKind kind = ir::info(node.op).kind;
    const bool reads_memory = all_operands(node, is_in_memory);
    is_in_memory.push_back(reads_memory && (node.op == ir::Op::input || kind == ir::OpKind::layout));
    if (is_score[id] && is_product(node) && !reads_memory) return std::nullopt;
    const bool leaves_scores = !is_score[id] && any_operand(node, is_score);
    if (leaves_scores && (any_operand(node, is_late) || kind != ir::OpKind::reduction)) return std::nullopt;
    if (leaves_scores) statistics.push_back(id);
    is_late.push_back(leaves_scores || id == graph.results[kStored] || any_operand(node, is_late));
  }
  const bool returns_scores = std::any_of(graph.results.begin() + kLargest, graph.results.end(),
                                          [&](ir::NodeId id) { return is_score[id]; });
  return returns_scores || is_late[graph.results[kUnscaled]] ? std::nullopt : std::optional(statistics);
}

/// The fast exponential is off by at most 2^-19, which is far less than the rounding of bf16 operands.
Value exp_for(DType operands, const Value& x) {
  return ir::make({.op = ir::Op::exp,
                   .dtype = x.dtype(),
                   .shape = x.shape(),
                   .attributes = operands == DType::bf16 ? Dims{ir::mark::kRough} : Dims{}},
                  {x});
}

/// In the order of FactoredValue, up to kColumn.
std::vector<Value> factored_values(const Value& gradient, const RowFactors& factors, const Value& shift) {
  const Dims matrix{shift.size(0), gradient.size(-1)};
  const auto wide = [&](const Value& x, const Dims& shape) {
    return ir::promote(reshape(x, shape), shift.dtype());
  };
  const Value powers = exp_for(gradient.dtype(), wide(factors.exponent, matrix) - shift);
  Value scale = factors.scale;
  Value is_safe = (wide(factors.largest, shift.shape()) - shift <= kLargestExponent) &
                  (abs(scale) <= kGreatestScale) & ((abs(scale) >= kLeastScale) | (scale == 0));
  Value exception = scale;
  Value column = scale;
  std::optional<Value> cancellation;
  if (factors.exception) {
    const auto& [mask, label] = *factors.exception;
    Value element = wide(ir::picked(gradient, mask), shift.shape());
    column = clamp(label, 0, matrix[1] - 1);
    Value least_dominant = kLeastScale;
    if (factors.offset) {
      const auto& [by_row, by_column] = *factors.offset;
      const Value norm = abs(by_row) * sqrt(mean(square(by_column)) * matrix[1]);
      // The powers are rounded before the offset is added. That is as good as rounding the sum while the
      // offset's norm is under the gradient's, of which the labels' elements are a part.
      cancellation = norm - abs(element);
      element =
          element - by_row * (by_column.size(1) == 1 ? by_column : take_along_dim(by_column, column, 1));
      least_dominant = maximum(norm * std::sqrt(matrix[1]) / abs(scale), kLeastScale);
    }
    exception = cast(where(element == 0, 0, element / scale), gradient.dtype());
    is_safe = is_safe & (abs(exception) <= kGreatestScale) & (column == label);
    // Where the label's element dominates its row, the scale is adjusted to undo that element's rounding.
    scale = where(abs(exception) >= least_dominant, element / exception, scale);
  }
  const Value is_unsafe =
      cancellation ? cast(~(sum(where(is_safe, *cancellation, std::numeric_limits<double>::infinity())) <= 0),
                          DType::i32)
                   : amax(cast(~is_safe, DType::i32));
  return {reshape(gradient, matrix),
          powers * factors.rest,
          factors.largest,
          sum(powers, {1}, true),
          scale,
          is_unsafe,
          exception,
          column};
}

/// A graph in the order of FactoredValue, cut into phases at its statistics.
class FactoredPhases {
 public:
  FactoredPhases(const ir::Graph& graph, const std::vector<ir::NodeId>& statistics, std::size_t normalisers,
                 Assembly& assembly)
      : graph_(graph),
        normalisers_(std::span(graph.results).last(normalisers)),
        assembly_(assembly),
        values_(ir::values_of(graph)) {
    for (const ir::NodeId id : statistics)
      windows_[id] = assembly.add_temporary(register_type(graph.nodes[id].dtype), graph.nodes[id].shape);
  }

  [[nodiscard]] Value from_scores(FactoredValue which) const { return values_[graph_.results[which]]; }

  /// The normalisers, or else all other statistics.
  [[nodiscard]] std::vector<PhaseOutput> statistics(bool are_normalisers) const {
    std::vector<PhaseOutput> outputs;
    for (const auto& [id, window] : windows_) {
      if (is_normaliser(id) == are_normalisers) outputs.push_back({window, values_[id], are_normalisers});
    }
    return outputs;
  }

  /// The graph's results, from the statistics in memory.
  [[nodiscard]] std::vector<Value> from_statistics() const {
    return ir::rewritten(graph_, [&](ir::NodeId id, const std::vector<Value>& operands) {
      return windows_.contains(id) ? read(id) : ir::make(graph_.nodes[id], operands);
    });
  }

  /// The same, but the normalisers follow from the stored powers, and are added to `outputs`. So the
  /// product's epilogue takes one exponential of each element and not two.
  [[nodiscard]] std::vector<Value> from_total(const Value& shift, DType operands_type,
                                              std::vector<PhaseOutput>& outputs) const {
    const Value largest = ir::promote(reshape(read(graph_.results[kLargest]), shift.shape()), shift.dtype());
    const Value sumexp = read(graph_.results[kTotal]) / exp_for(operands_type, largest - shift);
    return ir::rewritten(graph_, [&](ir::NodeId id, const std::vector<Value>& operands) {
      const ir::Node& node = graph_.nodes[id];
      if (!is_normaliser(id)) return windows_.contains(id) ? read(id) : ir::make(node, operands);
      outputs.push_back(
          {windows_.at(id), reshape(node.op == ir::Op::sumexp ? sumexp : log(sumexp) + largest, node.shape)});
      return ir::promote(outputs.back().value, node.dtype);
    });
  }

 private:
  [[nodiscard]] bool is_normaliser(ir::NodeId id) const { return std::ranges::count(normalisers_, id) > 0; }
  [[nodiscard]] Value read(ir::NodeId id) const {
    return ir::promote(assembly_.read(windows_.at(id)), graph_.nodes[id].dtype);
  }

  const ir::Graph& graph_;
  std::span<const ir::NodeId> normalisers_;
  Assembly& assembly_;
  std::vector<Value> values_;  ///< By node.
  std::map<ir::NodeId, Window> windows_;
};

}  // namespace

std::optional<Draft> draft_factored(const Problem& problem, const Drafter& drafter) {
  const ir::Graph& graph = problem.graph;
  const std::optional<ir::NodeId> gradient = largest_operand(graph);
  if (!gradient) return std::nullopt;
  const std::vector<Value> values = ir::values_of(graph);
  const DType dtype = values[*gradient].dtype();
  const std::int64_t columns = values[*gradient].size(-1);
  const Dims column{element_count(values[*gradient].shape()) / columns, 1};

  Assembly assembly(problem);
  const Window sampled = assembly.add_temporary(register_type(dtype), column);
  const Value shift = assembly.read(sampled) + kShiftAboveSample;
  const std::optional<RowFactors> factors = factor_rows(graph, values, *gradient, shift);
  if (!factors) return std::nullopt;

  const Window unscaled = assembly.add_temporary(dtype, {column[0], columns}, true);
  const Window scale = assembly.add_temporary(sampled.dtype, column);
  const Window is_unsafe = assembly.add_temporary(DType::i32, {});
  std::vector<Value> made = factored_values(values[*gradient], *factors, shift);
  const Value is_whole = assembly.read(is_unsafe) != 0;
  ScaledMatrix stored{assembly.read(unscaled), where(is_whole, 1, assembly.read(scale)), factors->offset};
  if (stored.offset) stored.offset->by_row = where(is_whole, 0, stored.offset->by_row);
  made.push_back(stored.unscaled);
  std::ranges::copy(with_scales_moved(graph, *gradient, stored), std::back_inserter(made));
  for (const ir::NodeId id : factors->normalisers) made.push_back(values[id]);
  const ir::Graph factored = ir::flattened(made);
  const std::optional<std::vector<ir::NodeId>> statistics = statistics_of(factored);
  if (!statistics) return std::nullopt;
  const FactoredPhases phases(factored, *statistics, factors->normalisers.size(), assembly);

  const std::int64_t spacing = std::max<std::int64_t>(columns / kSampledColumns, 1);
  const Value sample = slice(factors->exponent, -1, 0, kSampledColumns * spacing, spacing);
  assembly.run({{sampled, reshape(amax(sample, {-1}), column)}}, drafter);

  std::vector<PhaseOutput> outputs = phases.statistics(false);
  outputs.push_back({unscaled, phases.from_scores(kUnscaled)});
  assembly.run(std::exchange(outputs, {}), drafter);

  made = phases.from_total(shift, dtype, outputs);
  outputs.insert(outputs.end(), {{scale, made[kScale]}, {is_unsafe, made[kIsUnsafe]}});
  const Window exception = assembly.add_temporary(dtype, column);
  const Window place = assembly.add_temporary(made[kColumn].dtype(), column);
  if (factors->exception)
    outputs.insert(outputs.end(), {{exception, made[kException]}, {place, made[kColumn]}});
  assembly.run(std::exchange(outputs, {}), drafter);
  if (factors->exception) {
    const Value mended =
        ir::scatter_along(assembly.read(unscaled), {1, assembly.read(place)}, assembly.read(exception));
    assembly.run({{unscaled, mended, true}}, drafter);
  }

  made = phases.from_statistics();
  assembly.run(phases.statistics(true), drafter, is_unsafe.buffer);
  assembly.run({{unscaled, made[kGradient], true}}, drafter, is_unsafe.buffer);
  for (int index = 0; index < std::ssize(graph.results); ++index)
    outputs.push_back({assembly.result(index), made[kResults + index]});
  assembly.run(outputs, drafter);
  return std::move(assembly).finish();
}

}  // namespace fusemm::lower
