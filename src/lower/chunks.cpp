#include "lower/chunks.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "core/dtype.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/quantizing.hpp"
#include "ir/shapes.hpp"
#include "lower/factored_gradient.hpp"
#include "lower/row_runs.hpp"
#include "lower/views.hpp"

namespace fusemm::lower {
namespace {

/// A chunk and the weight's f32 gradient may take this much together, or four times the weight. Each chunk
/// reads and writes all of that gradient.
constexpr std::int64_t kLoopBytes = 512 << 20;
/// Factoring adds several short kernels, which a smaller matrix does not repay.
constexpr std::int64_t kLeastFactoredElements = 1 << 24;
constexpr std::int64_t kFewestChunkRows = 128;
constexpr std::int64_t kMostChunks = 1024;

/// One way in which a node is needed.
struct Need {
  ir::NodeId node = 0;
  ChunkedAs run;
  bool is_operand = false;  ///< Of a product, which rounds it to its type.

  friend auto operator<=>(const Need&, const Need&) = default;
};

/// Whether the matrix is compared with a reduction of itself, as in `z == amax(z)`. A product that is
/// computed twice, under two schedules, may not have the same bits both times.
bool compares_with_reduction(const ir::Graph& graph, const RowLoop& loop) {
  std::vector<bool> is_late;
  for (const ir::Node& node : graph.nodes) {
    const ir::OpKind kind = ir::info(node.op).kind;
    const bool is_reduced = (kind == ir::OpKind::reduction || kind == ir::OpKind::selection) &&
                            loop.is_wide(graph.nodes[node.operands[0]]);
    is_late.push_back(is_reduced || any_operand(node, is_late));
    if (is_late.back() && node.dtype == DType::boolean && loop.is_wide(node) &&
        is_floating(graph.nodes[node.operands[0]].dtype))
      return true;
  }
  return false;
}

/// What runs before the loop, inside it and after it. They are built in reverse, since each says what the
/// earlier ones must store. A *total* is a reduction over all rows, which each chunk adds to.
class ChunkedProblem {
 public:
  ChunkedProblem(const Problem& problem, const RowLoop& loop)
      : problem_(problem), nodes_(problem.graph.nodes), loop_(loop), assembly_(problem) {
    for (std::size_t id = 0; id < nodes_.size(); ++id) {
      follows_loop_.push_back(loop.is_inside[id] || any_operand(nodes_[id], follows_loop_));
      reads_memory_.push_back(nodes_[id].op == ir::Op::input || any_operand(nodes_[id], reads_memory_));
    }
    std::vector<std::pair<Window, Need>> afterwards;
    for (int index = 0; index < std::ssize(problem.results); ++index) {
      const ir::NodeId id = problem.graph.results[index];
      const Window result = assembly_.result(index);
      const ChunkedAs& run = loop.runs[id];
      if (!follows_loop_[id]) {
        before_.emplace_back(result, Need{id});
      } else if (loop.is_inside[id] && run && run->stride_in(result.shape, result.strides)) {
        inside_.emplace_back(result, Need{id, run});
      } else if (!lends_to_total(result, id)) {
        afterwards.emplace_back(result, Need{id});
      }
    }
    after_ = outputs_of(afterwards, 0, [&](const Need& need) { return read_afterwards(need); });
  }

  /// False if the loop would give nothing, take a part of a quantized argument, or change a comparison.
  [[nodiscard]] bool is_possible() const {
    return !inside_.empty() && !cuts_codes_ &&
           !(repeats_product_ && compares_with_reduction(problem_.graph, loop_));
  }

  /// One iteration of the loop.
  Phase chunk(std::int64_t rows, bool is_first, const Drafter& drafter) {
    std::vector<PhaseOutput> outputs =
        outputs_of(inside_, rows, [&](const Need& need) { return read_inside(need, rows); });
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      PhaseOutput& output = outputs[index];
      const Need& need = inside_[index].second;
      if (need.run) {
        output.window = part_of(output.window, *need.run, rows);
        continue;
      }
      const ir::Op op = nodes_[need.node].op;
      Value part = ir::promote(output.value, output.window.dtype);
      if (op == ir::Op::mean)
        part = part * (static_cast<double>(rows) / static_cast<double>(loop_.matrix.rows));
      const Value total = assembly_.read(output.window);
      output.is_update = !is_first;
      output.value = is_first             ? part
                     : op == ir::Op::amax ? maximum(total, part)
                     : op == ir::Op::amin ? minimum(total, part)
                                          : total + part;
    }
    return assembly_.draft(outputs, drafter);
  }

  Draft assemble(std::int64_t rows, const Drafter& before, const Drafter& inside, const Drafter& after) && {
    const std::int64_t all = loop_.matrix.rows;
    const bool has_totals = !totals_.empty();
    std::map<std::pair<std::int64_t, bool>, Phase> kinds;
    std::vector<Phase*> turns;
    for (std::int64_t first = 0; first < all; first += rows) {
      const std::pair kind(std::min(rows, all - first), first == 0 && has_totals);
      if (!kinds.contains(kind)) kinds[kind] = chunk(kind.first, kind.second, inside);
      turns.push_back(&kinds[kind]);
    }
    assembly_.run(outputs_of(before_, 0, [](const Need&) { return std::optional<Value>(); }), before);
    for (std::int64_t turn = 0; turn < std::ssize(turns); ++turn) assembly_.append(*turns[turn], turn * rows);
    assembly_.run(after_, after);
    return std::move(assembly_).finish();
  }

 private:
  /// What a phase writes, and the node that it writes there.
  using Writes = std::vector<std::pair<Window, Need>>;

  static Window part_of(const Window& whole, RowRun run, std::int64_t rows) {
    return {whole.buffer, whole.dtype, run.of_chunk(whole.shape, rows), whole.strides,
            whole.strides[run.last]};
  }

  /// If the result is only a view of a total, lets the chunks accumulate in the result's own memory.
  bool lends_to_total(Window result, ir::NodeId id) {
    for (; !loop_.is_inside[id]; id = nodes_[id].operands[0]) {
      const ir::Node& node = nodes_[id];
      const Dims& shape = nodes_[node.operands[0]].shape;
      const Dims strides = result.strides;
      if (node.op == ir::Op::permute) {
        for (int axis = 0; axis < shape.size(); ++axis) result.strides[node.attributes[axis]] = strides[axis];
      } else if (node.op == ir::Op::reshape &&
                 broadcast_strides(node.shape, strides) ==
                     broadcast_strides(node.shape, contiguous_strides(node.shape))) {
        result.strides = contiguous_strides(shape);
      } else if (node.op != ir::Op::promote) {
        return false;
      }
      if (register_type(nodes_[node.operands[0]].dtype) != result.dtype) return false;
      result.shape = shape;
    }
    if (!loop_.folds[id] || register_type(nodes_[id].dtype) != result.dtype || totals_.contains(id))
      return false;
    inside_.emplace_back(totals_[id] = result, Need{id});
    return true;
  }

  /// A temporary for the whole node. The first request for it adds it to `writes`.
  const Window& stored(Writes& writes, const Need& need) {
    const ir::Node& node = nodes_[need.node];
    const DType dtype = need.is_operand ? node.dtype : converted_type(node);
    const auto [entry, is_new] = stored_.try_emplace({need.node, dtype});
    if (is_new) {
      entry->second = assembly_.add_temporary(dtype, node.shape);
      writes.emplace_back(entry->second,
                          Need{need.node, &writes == &inside_ ? loop_.runs[need.node] : std::nullopt});
    }
    return entry->second;
  }

  Value read(const Window& window, ir::NodeId id) {
    return ir::promote(assembly_.read(window), nodes_[id].dtype);
  }

  /// This and read_inside() give the node from memory, or nothing if their phase computes it.
  std::optional<Value> read_afterwards(const Need& need) {
    const ir::NodeId id = need.node;
    const ir::Node& node = nodes_[id];
    if (loop_.is_inside[id] && loop_.folds[id]) {
      if (!totals_.contains(id))
        inside_.emplace_back(totals_[id] = assembly_.add_temporary(register_type(node.dtype), node.shape),
                             Need{id});
      return read(totals_[id], id);
    }
    const bool is_own = follows_loop_[id] && !loop_.is_inside[id];
    repeats_product_ |= !is_own && is_product(node) && loop_.is_wide(node);
    if (is_own || is_strided_view(node) || node.op == ir::Op::input || !reads_memory_[id] ||
        loop_.is_wide(node))
      return std::nullopt;
    return read(stored(loop_.is_inside[id] ? inside_ : before_, need), id);
  }

  std::optional<Value> read_inside(const Need& need, std::int64_t rows) {
    const ir::NodeId id = need.node;
    const ir::Node& node = nodes_[id];
    if (loop_.is_inside[id]) return std::nullopt;
    if (!need.run) {
      if (is_strided_view(node) || node.op == ir::Op::input || !reads_memory_[id]) return std::nullopt;
      return read(stored(before_, need), id);
    }
    const RowRun run = *need.run;
    cuts_codes_ |= is_coded(problem_, id);
    repeats_product_ |= is_product(node) && loop_.is_wide(node);
    if (node.op == ir::Op::input) {
      const auto position = argument_position(node);
      const Window argument{
          {Buffer::Kind::argument, position}, node.dtype, node.shape, problem_.arguments[position].strides};
      if (run.stride_in(node.shape, argument.strides)) return read(part_of(argument, run, rows), id);
    }
    if ((is_strided_view(node) || loop_.is_wide(node)) && operand_runs(problem_.graph, node, run))
      return std::nullopt;
    return read(part_of(stored(before_, need), run, rows), id);
  }

  [[nodiscard]] std::vector<Need> needs_of(const Need& need, bool is_chunk) const {
    const ir::Node& node = nodes_[need.node];
    OperandRuns runs;
    if (need.run) runs = operand_runs(problem_.graph, node, *need.run).value();
    if (is_chunk && !need.run && loop_.is_inside[need.node]) runs = loop_.folds[need.node].value();
    std::vector<Need> needs;
    for (const ir::NodeId operand : operands_of(node))
      needs.push_back(
          {operand, runs.at(needs.size()), is_product(node) || (is_strided_view(node) && need.is_operand)});
    return needs;
  }

  /// The values that a phase writes. `rows` is 0 outside the loop.
  /// read(need) gives a node if it is in memory.
  template <class Read>
  std::vector<PhaseOutput> outputs_of(const Writes& writes, std::int64_t rows, Read read) {
    // Users are visited before their operands, so entries that the loop adds are visited too.
    std::map<Need, std::optional<Value>, std::greater<>> values;
    for (const auto& [window, need] : writes) values[need];
    for (auto& [need, value] : values) {
      if ((value = read(need))) continue;
      for (const Need& operand : needs_of(need, rows > 0)) values[operand];
    }
    for (auto entry = values.rbegin(); entry != values.rend(); ++entry) {
      auto& [need, value] = *entry;
      if (value) continue;
      std::vector<Value> operands;
      for (const Need& operand : needs_of(need, rows > 0)) operands.push_back(values[operand].value());
      ir::Node node = nodes_[need.node];
      if (need.run) node.shape = need.run->of_chunk(node.shape, rows);
      for (int axis = 0; need.run && is_product(node) && axis < node.shape.size() - 2; ++axis)
        operands[1] = slice(operands[1], axis, 0, node.shape[axis]);
      value = ir::make(node, operands);
    }
    std::vector<PhaseOutput> outputs;
    for (const auto& [window, need] : writes) outputs.push_back({window, values[need].value()});
    return outputs;
  }

  const Problem& problem_;
  const std::vector<ir::Node>& nodes_;
  const RowLoop& loop_;
  Assembly assembly_;
  std::vector<bool> follows_loop_;  ///< By node, and so is the next.
  std::vector<bool> reads_memory_;
  Writes before_;
  Writes inside_;
  std::vector<PhaseOutput> after_;
  std::map<ir::NodeId, Window> totals_;
  std::map<std::pair<ir::NodeId, DType>, Window> stored_;
  bool cuts_codes_ = false;
  bool repeats_product_ = false;
};

/// A power of two, so that the memory of a chunk does not depend on how many there are.
std::int64_t rows_that_fit(const WideMatrix& matrix, std::int64_t trial_rows, const Draft& trial) {
  const double allowed =
      static_cast<double>(std::max(kLoopBytes - 2 * matrix.weight_bytes, 2 * matrix.weight_bytes));
  // Without slack, the small tensors beside the matrix could halve the chunk.
  constexpr double kSlack = 1.125;
  const double rows =
      kSlack * allowed / static_cast<double>(peak_bytes(trial) + 1) * static_cast<double>(trial_rows);
  if (rows >= 2 * static_cast<double>(matrix.rows)) return matrix.rows;
  return std::max(static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(rows))),
                  kFewestChunkRows);
}

}  // namespace

std::optional<Draft> draft_in_chunks(const Problem& problem, const Capabilities& capabilities,
                                     const Draft& whole, const Drafter& drafter, const Drafter& unquantized) {
  // Phases would have to be ordered around an update.
  if (std::ranges::any_of(problem.results, [](const Layout& result) { return result.updates.has_value(); }))
    return std::nullopt;
  // The memory of a Quantized has no rows to loop over.
  const auto is_memory = [](const ir::Node& node) {
    return ir::is_quantized_as(node, ir::QuantizedAs::memory);
  };
  if (std::ranges::any_of(problem.graph.nodes, is_memory)) return std::nullopt;
  const std::optional<RowLoop> loop = find_row_loop(problem.graph);
  if (!loop) return std::nullopt;
  const WideMatrix& matrix = loop->matrix;
  const bool is_pinned = capabilities.chunk_rows > 0;
  if (!is_pinned && matrix.elements < kLeastFactoredElements) return std::nullopt;

  bool is_factored = false;
  const Drafter inside = [&](const Problem& chunk) {
    // Factoring falls back for a whole chunk at once, so a row's bits would depend on the other rows.
    std::optional<Draft> factored =
        capabilities.is_batch_invariant ? std::nullopt : draft_factored(chunk, unquantized);
    is_factored |= factored.has_value();
    return factored ? std::move(*factored) : drafter(chunk);
  };
  const Drafter before = [&](const Problem& earlier) {
    Draft plain = drafter(earlier);
    return loop->follows_another
               ? draft_in_chunks(earlier, capabilities, plain, drafter, unquantized).value_or(plain)
               : plain;
  };

  ChunkedProblem chunked(problem, *loop);
  if (!chunked.is_possible()) return std::nullopt;
  constexpr std::int64_t kTrialRows = 2048;
  const std::int64_t trial_rows = std::min(matrix.rows, kTrialRows);
  const Phase trial = chunked.chunk(
      trial_rows, true, [&](const Problem& chunk) { return is_pinned ? Draft{} : inside(chunk); });
  if (!chunked.is_possible()) return std::nullopt;
  const std::int64_t wanted =
      is_pinned ? capabilities.chunk_rows : rows_that_fit(matrix, trial_rows, trial.draft);
  const std::int64_t rows =
      std::max(wanted, round_up(ceil_div(matrix.rows, kMostChunks), std::int64_t{kChunkGranule}));
  if (!is_pinned && !is_factored && rows >= matrix.rows) return std::nullopt;

  Draft draft = std::move(chunked).assemble(rows, before, inside, drafter);
  if (!is_pinned && !is_factored && peak_bytes(draft) > peak_bytes(whole) / 4 * 3) return std::nullopt;
  draft.used |= kChunks;
  return draft;
}

}  // namespace fusemm::lower
