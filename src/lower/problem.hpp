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

/// What a lowering may do beyond plain products and their epilogues. Each may cost more than it saves.
enum Fusion : std::uint16_t {
  kRowReductions = 1,     ///< A program reduces a row that fits a tile, and uses the result.
  kPanels = 2,            ///< A product has two panels.
  kDecoding = 4,          ///< A main loop decodes quantized operands.
  kSegments = 8,          ///< Products share their accumulators.
  kColumnBlocks = 16,     ///< An epilogue reduces blocks of its columns.
  kLongRows = 32,         ///< As kRowReductions, for longer rows and no product.
  kMovedNorms = 64,       ///< An RMS norm's scale moves past a product.
  kSharedAccesses = 128,  ///< See Capabilities::shares_accesses.
  kChunks = 256,          ///< Steps loop over chunks of rows.
  kSplitProducts = 512,   ///< An f32 product is three f16 ones.
  kDecodedLoads = 1024,   ///< A load decodes a quantized argument.
  kFp8Operands = 2048,    ///< 16-bit operands are quantized to fp8.
  kSlicedChains = 4096,   ///< A slice moves to the operands of a chain of products.
  kHalvedRows = 8192,     ///< A program reduces rows whose halves it holds as pairs.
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
