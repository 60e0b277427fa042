// What a micro-kernel is given, and all that the loops around it and the planner know of one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fusemm/tensor.hpp"

namespace fusemm::cpu::simd {

/// The streamed lines that a micro-kernel in vector registers takes at a time.
inline constexpr std::int64_t kPanelLines = 6;
/// What `grouped` takes of a line at a time.
inline constexpr std::int64_t kGroupBytes = 16;
/// Instructions that multiply narrow elements sum those of one word.
inline constexpr std::int64_t kWordBytes = 4;
inline constexpr std::int64_t kCacheLine = 64;

struct Extent {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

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

/// Uses up what it can of the prefetches.
using Multiply = void (*)(const Multiplication&, Prefetches&);

/// For instructions that read and write subnormal numbers as zeros.
struct FlushGuard {
  /// Of the elements that are not zero, with its bias.
  int (*least_exponent)(const void* elements, std::int64_t pitch, Extent extent) = nullptr;
  /// If both sides' least exponents are positive and add up to this, no sum can be subnormal.
  int safe_sum = 0;
  /// Takes the same operands, more slowly, and flushes nothing.
  Multiply multiply = nullptr;
};

/// What lies along the lanes of a MicroKernel's vectors.
enum class Vectorization : std::uint8_t {
  /// Resident lines lie side by side in panels, `k_group` elements of each together. Their count is rounded
  /// up to `lanes`, and K to `k_step`. Streamed lines have a step of 1, unless `k_group` is 1.
  outer,
  /// Both kinds of line have a step of 1.
  dot,
  /// For a few resident lines. As `outer` with groups of kGroupBytes, but for any K.
  grouped,
};

struct MicroKernel {
  const char* name = nullptr;
  Vectorization vectorization = Vectorization::outer;
  Multiply multiply = nullptr;

  DType streamed_type = DType::f32;
  DType resident_type = DType::f32;
  DType accumulator_type = DType::f32;

  // Its tile.
  std::int64_t lines = kPanelLines;  ///< The most streamed lines in a call.
  std::int64_t width = 1;            ///< Resident lines in a panel.
  std::int64_t k_group = 1;

  // What one instruction multiplies. It reads whole multiples of these, which are powers of two.
  std::int64_t lines_in_step = 1;
  std::int64_t lanes = 1;  ///< Resident lines.
  std::int64_t k_step = 1;
  double step_cycles = 1;  ///< Where one vector multiply-add takes 1.

  // Each of these may be null.
  void (*recode_panels)(std::byte* panels, std::int64_t bytes) = nullptr;  ///< The last pass of packing.
  void (*begin)() = nullptr;  ///< Before a thread's calls for one tile.
  void (*end)() = nullptr;
  FlushGuard flush_guard = {};
};

}  // namespace fusemm::cpu::simd
