// Transposition, a square of vector registers at a time, and of narrow elements within words.
#pragma once

#include <utility>

#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

/// Only the size of T matters: no bit of an element changes.
template <class Isa, class T, int kBytes = Isa::kVectorBytes>
class Transposer {
  using V = Vectors<Isa, T, kBytes>;
  using Vector = typename V::Vector;
  static constexpr std::int64_t kSide = V::kLanes;

 public:
  [[gnu::flatten, gnu::noinline]] static void transpose(const void* from, std::int64_t from_pitch, void* to,
                                                        std::int64_t to_pitch, Extent extent) {
    const auto* const source = static_cast<const T*>(from);
    auto* const target = static_cast<T*>(to);
    if (extent.rows < kSide || extent.columns < kSide) {
      if constexpr (kBytes > 16) {
        Transposer<Isa, T, kBytes / 2>::transpose(from, from_pitch, to, to_pitch, extent);
      } else {
        one_by_one(source, from_pitch, target, to_pitch, extent);
      }
      return;
    }
    for (std::int64_t i = 0; i < extent.rows; i += kSide) {
      const std::int64_t row = within(i, extent.rows);
      for (std::int64_t j = 0; j < extent.columns; j += kSide) {
        const std::int64_t column = within(j, extent.columns);
        square(source + row * from_pitch + column, from_pitch, target + column * to_pitch + row, to_pitch);
      }
    }
  }

 private:
  /// A square at a ragged edge moves back, to overlap the one before it.
  static std::int64_t within(std::int64_t first, std::int64_t count) {
    return first + kSide <= count ? first : count - kSide;
  }

  static void one_by_one(const T* source, std::int64_t from_pitch, T* target, std::int64_t to_pitch,
                         Extent extent) {
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      for (std::int64_t column = 0; column < extent.columns; ++column) {
        std::memcpy(target + column * to_pitch + row, source + row * from_pitch + column, sizeof(T));
      }
    }
  }

  static void square(const T* source, std::int64_t from_pitch, T* target, std::int64_t to_pitch) {
    Vector rows[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i, source += from_pitch) rows[i] = V::load(source);
    swap_blocks<kSide / 2>(rows, std::make_index_sequence<kSide>());
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i, target += to_pitch) V::store(target, rows[i]);
  }

  /// In every square of twice kBlock elements a side, swaps the two blocks that are off its diagonal.
  template <std::size_t kBlock, std::size_t... kLane>
  static void swap_blocks(Vector (&rows)[kSide], std::index_sequence<kLane...> lanes) {
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kSide; ++i) {
      if ((i & kBlock) != 0) continue;
      const Vector upper = rows[i];
      const Vector lower = rows[i + kBlock];
      rows[i] = Vector{((kLane & kBlock) == 0 ? upper[kLane] : lower[kLane ^ kBlock])...};
      rows[i + kBlock] = Vector{((kLane & kBlock) == 0 ? upper[kLane ^ kBlock] : lower[kLane])...};
    }
    if constexpr (kBlock > 1) swap_blocks<kBlock / 2>(rows, lanes);
  }
};

/// For an unsigned T. The first row's element is a word's lowest.
template <class Isa, class T>
[[gnu::flatten]] void interleave(const void* from, std::int64_t from_pitch, void* to, std::int64_t to_pitch,
                                 Extent extent) {
  constexpr int kGroup = kWordBytes / sizeof(T);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const T* const elements = static_cast<const T*>(from) + row * kGroup * from_pitch;
    std::uint32_t* const words = static_cast<std::uint32_t*>(to) + row * to_pitch;
    const auto word_at = [&](std::int64_t column) {
      std::uint32_t word = 0;
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; ++i)
        word |= std::uint32_t{elements[i * from_pitch + column]} << 8 * sizeof(T) * i;
      return word;
    };
    // A panel is narrower than a vector of such elements, so the compiler is told the count.
    std::int64_t column = 0;
    for (; column + kChunk <= extent.columns; column += kChunk) {
#pragma omp simd
      for (int i = 0; i < kChunk; ++i) words[column + i] = word_at(column + i);
    }
#pragma GCC unroll 1
    for (; column < extent.columns; ++column) words[column] = word_at(column);
  }
}

}  // namespace fusemm::cpu::simd
