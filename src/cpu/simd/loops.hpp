// The loops that all micro-kernels are made of.
#pragma once

#include "cpu/simd/routines.hpp"

namespace fusemm::cpu::simd {

/// Six lines by this many vectors fill three quarters of the registers.
template <class Isa>
inline constexpr int kPanelVectors = Isa::kRegisters / 8;

/// Unrolled, so that a block's elements can be registers.
template <int kRows, int kColumns, class Visit>
void for_block(Visit visit) {
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) visit(i, j);
  }
}

/// Calls `step` for each whole kStride of `k`, with prefetches spread among the calls so that none has to
/// wait. GCC would spill the accumulators if it unrolled this.
template <std::int64_t kStride, class Step>
void for_steps(std::int64_t k, Prefetches& prefetches, Step step) {
  std::int64_t wait = prefetches.wait;
  const std::byte* address = prefetches.left.start;
#pragma GCC unroll 1
  for (std::int64_t count = k / kStride; count > 0; --count) {
    step();
    for (wait -= kStride * Prefetches::kTicks; __builtin_expect(wait <= 0, 0);) {
      __builtin_prefetch(address, 0, 2);
      address += kCacheLine;
      wait += prefetches.interval;
      if (address < prefetches.left.end) continue;
      prefetches.left = *prefetches.next++;
      address = prefetches.left.start;
      if (address == nullptr) wait = Prefetches::kNever;
    }
  }
  prefetches.wait = wait;
  prefetches.left.start = address;
}

}  // namespace fusemm::cpu::simd
