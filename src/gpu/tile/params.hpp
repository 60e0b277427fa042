// The one parameter of every kernel.
#pragma once

#include "gpu/tile/scheduler.hpp"
#include "gpu/tile/tensor.hpp"

namespace fusemm::tile {

/// A CUtensorMap, which the driver fills in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// The tables that a TensorRef points into. Words are addresses, run-time scalars and offsets.
template <int kDigits, int kWords, int kMaps>
struct Params {
  Grid grid;
  FastDigit digits[larger(kDigits, 1)];
  u64 words[larger(kWords, 1)];
  TensorMap maps[larger(kMaps, 1)];
};

/// The byte offsets of those tables, for the host, which knows their sizes only at run time.
struct ParamsLayout {
  int digits = sizeof(Grid);
  int words;
  int maps;
  int bytes;

  constexpr ParamsLayout(int digit_count, int word_count, int map_count)
      : words(digits + larger(digit_count, 1) * int{sizeof(FastDigit)}),
        maps((words + larger(word_count, 1) * int{sizeof(u64)} + 63) / 64 * 64),
        bytes(maps + larger(map_count, 1) * int{sizeof(TensorMap)}) {}
};

static_assert(ParamsLayout(3, 5, 2).bytes == sizeof(Params<3, 5, 2>));
// If the digits started on a multiple of 16 bytes, the compiler would load two strides as one vector, and the
// mma loop would be 3% slower.
static_assert(sizeof(Grid) % 16 == 8);

/// How one reduction's partial results, laid out as [slots][outputs], are folded and stored.
struct FoldParams {
  i64 outputs = 1;
  i64 slots = 1;
  i64 count = 1;  ///< The elements that are reduced into each output.
  int first_block = 0;
  int width = 1;  ///< Outputs for each block: a power of two. Its other threads share out the slots.
};

inline constexpr int kFoldThreads = 256;

/// The second parameter of the kernel that finishes a step's reductions.
template <int kCount>
struct Folds {
  FoldParams at[kCount];
};

}  // namespace fusemm::tile
