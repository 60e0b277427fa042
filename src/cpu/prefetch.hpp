// Memory to fetch while the micro-kernels are busy with something else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/memory.hpp"
#include "cpu/patch.hpp"

namespace fusemm::cpu {

class PrefetchQueue {
 public:
  static constexpr std::int64_t kCapacity = 256;
  static constexpr std::int64_t kBytes = (kCapacity + 1) * sizeof(simd::Run);

  /// `memory` has kBytes.
  explicit PrefetchQueue(std::byte* memory) : runs_(reinterpret_cast<simd::Run*>(memory)) {}

  void clear() { size_ = cache_lines_ = 0; }

  /// A block of a tensor, as far as there is room and its elements are adjacent.
  void add(const std::byte* base, const lower::IndexMap& map, const Block& block,
           std::int64_t element_bytes) {
    if (block.rows.count <= 0 || block.columns.count <= 0) return;
    for_each_patch(map, block, [&](Patch patch) {
      if (patch.stride != 1) {
        std::swap(patch.stride, patch.pitch);
        std::swap(patch.extent.rows, patch.extent.columns);
      }
      if (patch.stride != 1) return;
      if (patch.pitch == patch.extent.columns) patch.extent = {1, patch.extent.rows * patch.extent.columns};
      for (std::int64_t row = 0; row < patch.extent.rows && size_ < kCapacity; ++row) {
        add(base + (patch.offset + row * patch.pitch) * element_bytes, patch.extent.columns * element_bytes);
      }
    });
  }

  /// At the rate that gets through the queue while micro-kernels pass so much of K.
  simd::Prefetches spread_over(std::int64_t k) {
    if (size_ == 0) return {};
    runs_[size_] = {};
    const std::int64_t interval = quotient(k * simd::Prefetches::kTicks, cache_lines_);
    return {runs_[0], runs_ + 1, std::clamp<std::int64_t>(interval, 1, kLongestInterval), 1};
  }

 private:
  static constexpr std::int64_t kLongestInterval = 8 * simd::Prefetches::kTicks;

  void add(const std::byte* start, std::int64_t bytes) {
    const auto lead = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(start) % kCacheLine);
    runs_[size_++] = {start - lead, start + bytes};
    cache_lines_ += ceil_div(lead + bytes, kCacheLine);
  }

  simd::Run* runs_;
  std::int64_t size_ = 0;
  std::int64_t cache_lines_ = 0;
};

}  // namespace fusemm::cpu
