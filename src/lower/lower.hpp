// From a graph to steps.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lower/problem.hpp"
#include "lower/step.hpp"

namespace fusemm::lower {

inline constexpr int kMostSegments = 8;

/// A chunk's rows are a multiple of this, so that every chunk has the same alignment.
inline constexpr int kChunkGranule = kMaxAlignment;

/// What a back end can do within one step.
struct Capabilities {
  /// The most columns times panels of a step whose program reduces a row and then uses the result.
  std::int64_t row_span = 0;
  /// 2 if a product may have two panels, else 1.
  int panels = 2;
  /// Whether a main loop takes these operands, of which one or both have a decoding. Empty: it takes none.
  /// What it does not take is dequantized in a step of its own.
  std::function<bool(const Operand& left, const Operand& right)> decodes;
  /// Whether a load may decode. If not, the program does, by arithmetic on the bytes.
  bool decodes_loads = false;
  /// The most segments of one product.
  int segments = kMostSegments;
  /// Whether blocks of a product's columns may become batches, so that the step can reduce each block.
  bool column_blocks = true;
  /// Whether a product's operand may have a lookup.
  bool gathers_operands = true;
  /// As row_span, for a step without a product. It counts only if it is the larger.
  std::int64_t long_row_span = 0;
  /// Whether an RMS norm between two products may become part of their epilogues.
  bool moves_norms = false;
  /// Whether a step may reduce rows whose halves it holds as pairs.
  bool halves_rows = false;
  /// Whether steps may share loads and stores: an epilogue stores a later operand from what it loads anyway,
  /// operands stay untransposed, and a new result is read back in place of a temporary.
  bool shares_accesses = true;
  /// Whether an operand whose rows need padding is copied once for all its products, and not by each.
  bool shares_padded_operands = false;
  /// Whether tensor cores take fp8 codes, and their scales, that earlier steps have made.
  bool takes_computed_codes = false;
  /// Whether it costs next to nothing to work out a value from a row's reduction, and to store it.
  bool stores_row_values = false;
  /// Whether 16-bit operands are quantized to fp8.
  bool quantizes_operands = false;
  /// Whether several steps may be one kernel.
  bool joins_steps = false;
  /// No choice may depend on the number of rows, if it changes the bits of a row's results.
  bool is_batch_invariant = false;
  /// These two are as in Options.
  std::int64_t chunk_rows = 0;
  bool rounds_intermediates = false;
  /// Whether to make the step's f32 product a sum of f16 ones, given that it can be. Empty: never.
  std::function<bool(const Step& step)> splits;
};

/// The problem with all the fusions that the capabilities allow, and then without each set of those that it
/// uses. Takes every valid problem: what is not fused costs a temporary and a further step.
std::vector<Pipeline> lowerings(const Problem& problem, const Capabilities& capabilities);

/// The first of those.
Pipeline lower(const Problem& problem, const Capabilities& capabilities);

/// A few lines for the plan's report: the sizes, and what the step reads and writes.
std::string describe(const Step& step, const ir::Graph& graph);

/// The same under the step's number, in whole lines. A run of steps that repeat earlier ones gets one line.
std::string describe(const Pipeline& pipeline, std::size_t index, const ir::Graph& graph);

}  // namespace fusemm::lower
