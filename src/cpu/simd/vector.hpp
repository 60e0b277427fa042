// The compiler's own vectors, at the width of an instruction set.
//
// The linker keeps one copy of each inline function, and it must not be one that was compiled for
// instructions that the processor lacks. So every template in this folder takes an `Isa` from an anonymous
// namespace, and so is private to its file, and every routine is flattened, and so calls no one else's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/simd/routines.hpp"

namespace fusemm::cpu::simd {

template <class Isa, class T, int kBytes = Isa::kVectorBytes>
struct Vectors {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Vector __attribute__((vector_size(kBytes)));
  using Integer = std::conditional_t<std::is_integral_v<T>, T,
                                     std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>;
  // NOLINTNEXTLINE(modernize-use-using)
  typedef Integer Integers __attribute__((vector_size(kBytes)));

  static constexpr std::int64_t kLanes = kBytes / sizeof(T);

  static Vector load(const void* address) {
    Vector vector;
    std::memcpy(&vector, address, sizeof vector);
    return vector;
  }

  static void store(void* address, Vector vector) { std::memcpy(address, &vector, sizeof vector); }

  static Vector splat(T value) { return value - Vector{}; }

  static Integers lane_numbers() {
    return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Integers{kLane...}; }
    (std::make_integer_sequence<int, kLanes>());
  }

  /// `vector` with `filler` in all but its first `count` lanes.
  static Vector keep_first(std::int64_t count, Vector vector, Vector filler) {
    return lane_numbers() < static_cast<Integer>(count) ? vector : filler;
  }

  /// Combines the lanes pairwise. `combine` takes scalars and vectors of any width.
  template <class Combine>
  static T fold(Vector vector, Combine combine) {
    if constexpr (kLanes == 2) {
      return combine(T{vector[0]}, T{vector[1]});
    } else {
      using Half = Vectors<Isa, T, kBytes / 2>;
      typename Half::Vector halves[2];
      std::memcpy(halves, &vector, sizeof vector);
      return Half::fold(combine(halves[0], halves[1]), combine);
    }
  }

  static T sum(Vector vector) {
    return fold(vector, [](auto a, auto b) { return a + b; });
  }
};

/// A strip of T.
template <class Isa, class T>
struct StripOf {
  explicit StripOf(const Strip& strip)
      : data(static_cast<const T*>(strip.data)), pitch(strip.pitch), step(strip.step) {}

  /// `column` is a multiple of the number of elements that will be read.
  [[nodiscard]] const T* at(std::int64_t row, std::int64_t column) const {
    return data + row * pitch + column * step;
  }

  const T* data;
  std::int64_t pitch;
  std::int64_t step;
};

/// The larger or the smaller of two scalars or vectors; NaN if either is.
template <class Isa, bool kLargest>
struct MinOrMax {
  template <class V>
  V operator()(V a, V b) const {
    const V beyond = (kLargest ? a > b : a < b) ? a : b;
    return a != a ? a : beyond;  // NOLINT(misc-redundant-expression)
  }
};

}  // namespace fusemm::cpu::simd
