// The inner loops that are compiled once for each instruction set. Only plain data crosses this line.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd/code_routines.hpp"
#include "fusemm/tensor.hpp"
#include "ir/op.hpp"

namespace fusemm::cpu::simd {

/// The most streamed lines that one multiplication takes.
inline constexpr std::int64_t kPanelLines = 6;
/// The resident lines that `dot` takes at a time.
inline constexpr int kDotLines = 2;
/// What `grouped` takes of a line at a time.
inline constexpr std::int64_t kGroupBytes = 16;
inline constexpr std::int64_t kCacheLine = 64;
/// Strips are read and written in whole chunks of this many elements.
inline constexpr std::int64_t kChunk = 16;

/// Adjacent bytes.
struct Run {
  const std::byte* start = nullptr;
  const std::byte* end = nullptr;
};

/// Memory that will be needed soon. A multiplication fetches a cache line of it every so many ticks.
struct Prefetches {
  static constexpr std::int64_t kTicks = 16;  ///< For each element of K.
  static constexpr std::int64_t kNever = INT64_MAX;

  Run left;                   ///< Of the run that is under way.
  const Run* next = nullptr;  ///< An empty run ends the list.
  std::int64_t interval = kNever;
  std::int64_t wait = kNever;  ///< Until the next fetch.
};

/// Lines that run along K: the rows of a left operand, or the columns of a right one. Strides count elements.
struct Lines {
  const void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t pitch = 0;  ///< From one line to the next; for lines in panels, from panel to panel.
  std::int64_t step = 0;   ///< Along K.
};

/// accumulators[i][j] = streamed line i times resident line j, or that added to it.
struct Multiplication {
  Lines streamed;
  Lines resident;
  std::int64_t k = 0;
  void* accumulators = nullptr;
  std::int64_t accumulator_pitch = 0;
  bool accumulate = false;
  bool is_one_chain = false;  ///< Of `outer`: each sum takes its terms in turn, however few the lines are.
};

/// The micro-kernels for one element type. Each uses up what it can of the prefetches.
struct Multipliers {
  using Multiply = void (*)(const Multiplication&, Prefetches&);

  /// Resident lines lie side by side, in panels of `panel_width`. Their count is rounded up to `lanes`.
  Multiply outer;
  /// Both kinds of line have a step of 1.
  Multiply dot;
  /// For a few resident lines. As `outer`, but what lies side by side is a group of each line's elements, and
  /// a step passes one group. Zeros fill the last vector. Streamed lines have a step of 1.
  Multiply grouped;
  std::int64_t lanes;
  std::int64_t panel_width;  ///< In elements, so in lines for `outer`.
};

/// Rows of values, each padded to whole chunks with anything. A bool is held as an int32.
struct Strip {
  const void* data = nullptr;
  std::int64_t pitch = 0;  ///< 0: all rows are the same.
  std::int64_t step = 0;   ///< 1, or 0: a row is one chunk of equal values.
};

struct Extent {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

/// Writes a strip that overlaps no operand.
using Pointwise = void (*)(const Strip* operands, Extent extent, void* result, std::int64_t pitch);

/// Converts rows of adjacent elements as `cast` does, and touches no padding.
using Convert = void (*)(const void* from, std::int64_t from_pitch, void* to, std::int64_t to_pitch,
                         Extent extent);

/// Copies rows of adjacent elements, whose extent is given, to columns.
using Transpose = Convert;

/// Partly folded values, as arrays. An op fills only those that it needs.
struct Summaries {
  void* values = nullptr;             ///< The sum or the extreme, in the operand's type.
  void* exponentials = nullptr;       ///< The sum of exp(element - extreme), in the same type.
  std::int64_t* positions = nullptr;  ///< Of the extreme.
};

struct Folders {
  /// Writes one summary for each row.
  void (*along)(const Strip& values, const Strip& positions, Extent extent, const Summaries& summaries);
  /// Writes one summary for each column, padded to whole chunks; or adds to those that are there.
  void (*across)(const Strip& values, const Strip& positions, Extent extent, const Summaries& summaries,
                 bool accumulate);
};

struct Routines {
  Multipliers f32;
  Multipliers f64;
  /// As f32.dot, for streamed lines of these types.
  Multipliers::Multiply dot_f16;
  Multipliers::Multiply dot_bf16;
  /// For the register type of the last operand. Null where the language has no such operation.
  Pointwise (*pointwise)(ir::Op op, DType type);
  /// The same, but no bit of a result depends on the elements beside it.
  Pointwise (*lanewise)(ir::Op op, DType type);
  /// Of three f32 operands: `first` of two, then `second` with that on `side`. Null for most pairs.
  Pointwise (*chain)(ir::Op first, ir::Op second, int side);
  /// Null for the rare pairs of types.
  Convert (*convert)(DType from, DType to);
  Transpose transpose4;  ///< For elements of 4 bytes.
  Transpose transpose8;
  Folders (*folders)(ir::Op op, DType type);
  CodeRoutines (*codes)(CodeType type, std::int64_t group, bool has_zero_points);
  /// Converts f32 values that are whole numbers to int32, and writes them or adds them with wrap-around.
  void (*add_integers)(const float* values, std::int32_t* accumulators, std::int64_t count, bool accumulate);
};

/// Each exists only in a build for its architecture, and needs a processor that has its instructions.
extern const Routines kPortable;
extern const Routines kAvx2;
extern const Routines kAvx512;
extern const Routines kNeon;

}  // namespace fusemm::cpu::simd
