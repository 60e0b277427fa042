// The passes of a lowering, in the order in which they run.
#pragma once

#include <array>
#include <deque>

#include "lower/lower.hpp"
#include "lower/piece.hpp"

namespace fusemm::lower {

/// The graph without what only differentiation needs. Annotations give way to their values. Where a value is
/// rounded only to be compared with a number, the number is adjusted instead. Nothing, if nothing changes.
std::optional<ir::Graph> bare_graph(const ir::Graph& graph);

/// Replaces each `dequantize` by its argument, which then acts as f32.
void spell_out_dequantize(Problem& problem);

/// Replaces each use of a quantized argument by arithmetic on its codes and scales. Operands that a main loop
/// will decode stay, and the argument gets strides that count codes. With `transposes`, K may run down the
/// rows of such an operand, and a later pass may then throw BrokenRows.
void spell_out_decoding(Problem& problem, const Capabilities& capabilities, bool transposes);

struct Quantizing {
  /// Where an added result lies within the quantized result that it is a part of.
  struct Place {
    int result = 0;
    std::int64_t offset = 0;  ///< In its own elements.
  };
  std::map<int, Place> places;    ///< By the added result.
  bool has_fp8_operands = false;  ///< Capabilities::quantizes_operands has quantized some.
};

/// Follows spell_out_decoding. Puts arithmetic in place of `quantize`, and gives products 8-bit codes for
/// operands where they can take them. Each part of a quantized result becomes a result of its own.
Quantizing spell_out_quantizing(Problem& problem, const Capabilities& capabilities);

/// Makes each short sum across gathered rows a chain of additions, which needs no partial results.
void unroll_gathered_sums(Problem& problem);

/// Rewrites each sum of up to `most` products as one `matmul`, of their operands joined along K. Its
/// attributes say where the accumulators are scaled, which only segments_of() understands.
void share_accumulators(Problem& problem, int most);

struct SegmentNodes {
  std::array<ir::NodeId, 2> operands;
  Scale scale;
};

/// The segments of any `matmul`. One that was not joined has one.
std::vector<SegmentNodes> segments_of(const ir::Graph& graph, const ir::Node& product);

/// Follows share_accumulators. Marks as `kept` the values that later steps load, and has those steps compute
/// the rest from them. A kept value may be rounded to its 16-bit type.
void keep_intermediates(Problem& problem, const Capabilities& capabilities);

/// Has each sum of rows whose halves pair up add the halves first. True if there is one.
bool halve_rows(Problem& problem, const Capabilities& capabilities);

struct PlacedStep {
  int generation = 0;
  Step step;
};

struct Pieces {
  std::deque<Piece> pieces;
  std::vector<PlacedStep> inversions;
  std::vector<std::int64_t> temporary_bytes;
  bool spares_transposes = false;  ///< Capabilities::shares_accesses has changed the layout of an operand.
};

/// What the sweep writes to a temporary, although it could do without.
struct Detours {
  std::vector<bool> stored;    ///< By node.
  std::vector<bool> buffered;  ///< By result: an update that is copied to its argument when all else is done.
};

/// From a graph to pieces, in one pass from the results back to the inputs.
Pieces sweep(const Problem& problem, const Capabilities& capabilities, const Detours& detours);

struct Grouping {
  std::vector<Step> steps;  ///< In the order in which they run.
  /// By product node: how many of its elements the steps compute, counting repeats.
  std::map<ir::NodeId, std::int64_t> computed;
  /// By reduction node: how many times the steps compute it for their own use, each in an order of its own.
  std::map<ir::NodeId, int> reduced;
  bool shares_loads = false;  ///< Capabilities::shares_accesses has moved a piece.
};

/// Gathers pieces into as few steps as it can.
Grouping group_pieces(Pieces& swept, const Capabilities& capabilities);

/// Where a temporary would be a copy of a new result, has its readers read that. With `merges_temporaries`,
/// the same for a copy of another temporary. True if there is one.
bool read_results_back(const Problem& problem, std::vector<Step>& steps, bool merges_temporaries);

/// Sets each step's joint.
void mark_joints(const Problem& problem, std::vector<Step>& steps);

/// Has the steps write the parts of each quantized result where they belong in it.
void place_quantized_parts(const Quantizing& quantizing, std::vector<Step>& steps);

/// Adds the bytes of a new temporary to `sizes`. Throws Unsupported if it is too large.
Buffer add_temporary_to(std::vector<std::int64_t>& sizes, const Dims& shape, DType dtype);

/// Gives each temporary, of these sizes, the first gap that is free from the first
/// step that uses it to the last.
void place_temporaries(const Problem& problem, const std::vector<std::int64_t>& sizes, Pipeline& pipeline);

}  // namespace fusemm::lower
