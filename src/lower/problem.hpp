#pragma once

#include <optional>
#include <vector>

#include "core/quantized_form.hpp"
#include "fusemm/tensor.hpp"
#include "ir/graph.hpp"

namespace fusemm::lower {

/// The largest alignment that any back end gains from, in bytes.
inline constexpr int kMaxAlignment = 16;

/// How an argument or a result lies in memory.
struct Layout {
  Dims strides;
  int alignment = kMaxAlignment;  ///< Of its address, in bytes: a power of two.
  /// Of a quantized argument, whose strides are unused. Steps read its buffer as several types.
  std::optional<QuantizedForm> quantized;
  /// Of a result that is an argument's own memory: that argument's position.
  std::optional<int> updates;
  /// Of an argument that nobody reads after the call, so that it may hold temporaries.
  bool is_spent = false;
};

/// The ways in which a step can do more than a plain product and its epilogue. Each may cost more than it
/// saves.
enum Fusion : std::uint16_t {
  kRowReductions = 1,
  kPanels = 2,
  kDecoding = 4,
  kSegments = 8,
  kColumnBlocks = 16,
  kLongRows = 32,
  kMovedNorms = 64,
  kSharedAccesses = 128,
  kChunks = 256,
  kSplitProducts = 512,
  kDecodedLoads = 1024,
  kFp8Operands = 2048,
  kSlicedChains = 4096,
  kHalvedRows = 8192,
};
using Fusions = unsigned;

/// All that a plan depends on, and no pointers.
struct Problem {
  ir::Graph graph;
  std::vector<Layout> arguments;   ///< By position. A scalar's is unused.
  std::vector<Layout> results;     ///< No result's elements share an address.
  std::optional<Fusions> omitted;  ///< Pins the lowering.
  /// The results are new memory, without gaps, that nobody sees unless the call succeeds.
  bool has_new_results = false;
};

}  // namespace fusemm::lower
