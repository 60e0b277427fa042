#include "lower/lower.hpp"

#include <algorithm>
#include <set>

#include "fusemm/error.hpp"
#include "ir/moved_norms.hpp"
#include "ir/sliced_operands.hpp"
#include "lower/chunks.hpp"
#include "lower/coded_operand.hpp"
#include "lower/detours.hpp"
#include "lower/node_traits.hpp"
#include "lower/passes.hpp"
#include "lower/split_products.hpp"

namespace fusemm::lower {
namespace {

/// Storing one product can make another be computed twice. After this many sweeps, that is accepted.
constexpr int kMostSweeps = 3;

/// A value that one step reduces, and a later one computes again to compare with the result, must have the
/// same bits in both. So none contracts a multiply and an add, since that depends on the rest of its step.
void keep_repeated_values_equal(std::vector<Step>& steps) {
  const auto feeds_later_step = [](const Step& step) {
    return std::any_of(step.reductions.begin(), step.reductions.end(), [](const Reduction& reduction) {
      return reduction.target.buffer.kind == Buffer::Kind::temporary && !reduction.may_approximate;
    });
  };
  if (std::none_of(steps.begin(), steps.end(), feeds_later_step)) return;
  for (Step& step : steps) step.may_contract = false;
}

/// What a step may contract or approximate depends on the pieces that share it, and so on their sizes.
void keep_rows_alike(std::vector<Step>& steps) {
  for (Step& step : steps) {
    step.may_contract = false;
    for (Instruction& instruction : step.program) instruction.may_approximate = false;
  }
}

/// A pipeline, and the fusions that it uses.
struct FusedPipeline {
  Pipeline pipeline;
  Fusions used = 0;
};

Draft sweep_into_steps(const Problem& problem, const Capabilities& capabilities) {
  Detours detours{nodes_of_many_sources(problem.graph), std::vector<bool>(problem.results.size())};
  for (int sweeps = 1;; ++sweeps) {
    Pieces swept = sweep(problem, capabilities, detours);
    Grouping grouping = group_pieces(swept, capabilities);
    if (sweeps < kMostSweeps && mark_repeated_products(problem.graph, grouping, detours.stored)) continue;
    if (mark_repeated_sums(problem.graph, grouping, detours.stored)) continue;
    if (mark_early_updates(problem, grouping.steps, detours.buffered)) continue;
    std::vector<Step>& steps = grouping.steps;
    keep_repeated_values_equal(steps);
    if (capabilities.is_batch_invariant) keep_rows_alike(steps);
    const bool reads_back =
        capabilities.shares_accesses && read_results_back(problem, steps, capabilities.rounds_intermediates);
    if (capabilities.joins_steps) mark_joints(problem, steps);
    return {std::move(steps), std::move(swept.temporary_bytes),
            reads_back || grouping.shares_loads || swept.spares_transposes ? Fusions{kSharedAccesses} : 0};
  }
}

/// A norm moves only if an epilogue makes its rows, since that epilogue must store their sums of squares.
bool move_norms(Problem& problem, const Capabilities& capabilities) {
  if (!capabilities.moves_norms || capabilities.is_batch_invariant) return false;
  const std::vector<Traits> traits = traits_of(problem.graph, capabilities);
  std::optional<ir::Graph> moved =
      ir::with_moved_norms(problem.graph, [&](ir::NodeId normalised, ir::NodeId product) {
        return traits[normalised].in_epilogue &&
               !(capabilities.rounds_intermediates && ir::starts_adapter(problem.graph, product));
      });
  if (moved) problem.graph = std::move(*moved);
  return moved.has_value();
}

Fusions fusions_in(std::span<const Step> steps, const Capabilities& capabilities) {
  Fusions used = 0;
  for (const Step& step : steps) {
    if (std::ranges::any_of(step.loads, &Access::is_decoded)) used |= kDecodedLoads;
    if (reduces_in_program(step)) used |= step.columns > capabilities.row_span ? kLongRows : kRowReductions;
    if (!step.product) continue;
    const Segment& first = step.product->segments.front();
    if (step.product->panels() > 1) used |= kPanels;
    if (first.left.decoding || first.right.decoding) used |= kDecoding;
    if (step.product->segments.size() > 1) used |= kSegments;
    const bool repeats_left =
        !step.product->groups && std::ranges::count(first.left.map().batch, 0, &Digit::stride) > 0;
    if (repeats_left && has_reductions(step)) used |= kColumnBlocks;
  }
  return used;
}

Draft rewrite_and_sweep(Problem problem, Capabilities capabilities, bool transposes_codes) {
  const bool has_moved_norms = move_norms(problem, capabilities);
  spell_out_dequantize(problem);
  spell_out_decoding(problem, capabilities, transposes_codes);
  const Quantizing quantizing = spell_out_quantizing(problem, capabilities);
  unroll_gathered_sums(problem);
  share_accumulators(problem, capabilities.segments);
  // Quantizing has already marked which codes and scales are kept.
  if (capabilities.rounds_intermediates && !quantizing.has_fp8_operands && quantizing.places.empty())
    keep_intermediates(problem, capabilities);
  capabilities.halves_rows = capabilities.halves_rows && halve_rows(problem, capabilities);
  Draft draft = sweep_into_steps(problem, capabilities);
  if (capabilities.halves_rows) draft.used |= kHalvedRows;
  draft.used |= fusions_in(draft.steps, capabilities) | (has_moved_norms ? Fusions{kMovedNorms} : 0);
  if (quantizing.has_fp8_operands) draft.used |= kFp8Operands;
  place_quantized_parts(quantizing, draft.steps);
  return draft;
}

/// Without a loop over chunks. The graph has been through bare_graph().
Draft draft_whole(const Problem& problem, const Capabilities& capabilities) {
  try {
    return rewrite_and_sweep(problem, capabilities, true);
  } catch (const BrokenRows&) {
    return rewrite_and_sweep(problem, capabilities, false);
  }
}

Capabilities without(Fusions omitted, Capabilities capabilities) {
  if ((omitted & kRowReductions) != 0) capabilities.row_span = 0;
  if ((omitted & (kRowReductions | kLongRows)) != 0) capabilities.long_row_span = 0;
  if ((omitted & kPanels) != 0) capabilities.panels = 1;
  if ((omitted & kDecoding) != 0) capabilities.decodes = nullptr;
  if ((omitted & kDecodedLoads) != 0) capabilities.decodes_loads = false;
  // A product of one row could share the accumulators of a sum of one row, but not those of a larger batch.
  if ((omitted & kSegments) != 0 || capabilities.is_batch_invariant) capabilities.segments = 1;
  if ((omitted & kColumnBlocks) != 0) capabilities.column_blocks = false;
  if ((omitted & kMovedNorms) != 0) capabilities.moves_norms = false;
  if ((omitted & kHalvedRows) != 0 || capabilities.is_batch_invariant) capabilities.halves_rows = false;
  if ((omitted & kSharedAccesses) != 0) capabilities.shares_accesses = false;
  if ((omitted & kFp8Operands) != 0) capabilities.quantizes_operands = false;
  return capabilities;
}

FusedPipeline lower_without(Fusions omitted, Problem problem, const Capabilities& allowed) {
  const Capabilities capabilities = without(omitted, allowed);
  if (std::optional<ir::Graph> bare = bare_graph(problem.graph)) problem.graph = std::move(*bare);
  std::optional<ir::Graph> sliced;
  if ((omitted & kSlicedChains) == 0) sliced = ir::with_chains_sliced(problem.graph);
  if (sliced) problem.graph = *sliced;
  const Drafter whole = [&](const Problem& part) { return draft_whole(part, capabilities); };
  const Drafter unquantized = [&](const Problem& part) {
    Capabilities exact = capabilities;
    exact.quantizes_operands = false;
    return draft_whole(part, exact);
  };
  Draft draft = whole(problem);
  if (auto chunked = (omitted & kChunks) != 0
                         ? std::nullopt
                         : draft_in_chunks(problem, capabilities, draft, whole, unquantized)) {
    draft = std::move(*chunked);
    keep_repeated_values_equal(draft.steps);
  }
  if (capabilities.splits && (omitted & kSplitProducts) == 0) split_products(draft, capabilities, whole);
  if (sliced) draft.used |= kSlicedChains;
  FusedPipeline lowering{{.steps = std::move(draft.steps), .omitted = omitted}, draft.used};
  place_temporaries(problem, draft.temporary_bytes, lowering.pipeline);
  return lowering;
}

}  // namespace

Pipeline lower(const Problem& problem, const Capabilities& capabilities) {
  return lower_without(problem.omitted.value_or(0), problem, capabilities).pipeline;
}

std::vector<Pipeline> lowerings(const Problem& problem, const Capabilities& capabilities) {
  if (problem.omitted) return {lower(problem, capabilities)};
  std::vector<Pipeline> pipelines;
  for (std::set<Fusions> waiting{0}; !waiting.empty();) {
    const Fusions omitted = waiting.extract(waiting.begin()).value();
    Fusions used = 0;
    try {
      FusedPipeline lowering = lower_without(omitted, problem, capabilities);
      pipelines.push_back(std::move(lowering.pipeline));
      used = lowering.used;
    } catch (const Unsupported&) {
      if (pipelines.empty()) throw;
      continue;  // Its further temporaries are too large.
    }
    // kFp8Operands is omitted only from the first lowering. The 16-bit ones all follow from that branch.
    if (omitted != 0) used &= ~kFp8Operands;
    for (Fusions fusion = 1; fusion <= used; fusion *= 2) {
      if ((used & ~omitted & fusion) != 0) waiting.insert(omitted | fusion);
    }
  }
  return pipelines;
}

}  // namespace fusemm::lower
