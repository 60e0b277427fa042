// Reductions of one strip, in vector registers.
#pragma once

#include <limits>

#include "cpu/simd/math.hpp"
#include "cpu/simd/vector.hpp"

namespace fusemm::cpu::simd {

template <class Isa, class T>
class FoldLoops {
  using V = Vectors<Isa, T>;
  using Vector = typename V::Vector;
  using Values = StripOf<Isa, T>;
  using Positions = StripOf<Isa, std::int64_t>;
  using Limits = std::numeric_limits<T>;
  using Op = ir::Op;

  static constexpr std::int64_t kNowhere = std::numeric_limits<std::int64_t>::max();

  struct Sum {
    static constexpr T kIdentity = 0;
    template <class X>
    X operator()(X a, X b) const {
      return a + b;
    }
  };
  struct Largest : MinOrMax<Isa, true> {
    static constexpr T kIdentity = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  };
  struct Smallest : MinOrMax<Isa, false> {
    static constexpr T kIdentity = Limits::has_infinity ? Limits::infinity() : Limits::max();
  };

  /// What is kept beside the sum or the extreme.
  enum class Extra : std::uint8_t { none, position, exponentials };

 public:
  static Folders find(Op op) {
    switch (op) {
      case Op::sum:
      case Op::mean: return folders<Sum, Extra::none>();
      case Op::amax: return folders<Largest, Extra::none>();
      case Op::amin: return folders<Smallest, Extra::none>();
      case Op::argmax: return folders<Largest, Extra::position>();
      case Op::argmin: return folders<Smallest, Extra::position>();
      default: break;
    }
    if constexpr (std::is_floating_point_v<T>) return folders<Largest, Extra::exponentials>();
    return {};
  }

 private:
  template <class Combine, Extra kExtra>
  static Folders folders() {
    return {.along = along<Combine, kExtra>, .across = across<Combine, kExtra>};
  }

  /// Whether `value` is the extreme, given that the extreme is NaN if any value is.
  static bool attains(T value, T extreme) {
    return (value == extreme) | (value != value);  // NOLINT(misc-redundant-expression)
  }

  /// exp(x - extreme), where equal infinities have no difference.
  static Vector weight(Vector x, Vector extreme) {
    return Exponential<Isa, T>::term(x == extreme ? Vector{} : x - extreme);
  }

  /// Combines term(x) over a row, in several chains so that none waits for its last result.
  template <class Combine, class Term>
  static T fold_row(const Values& values, std::int64_t row, std::int64_t columns, Term term) {
    const Combine combine;
    const Vector identity = V::splat(Combine::kIdentity);
    const auto term_at = [&](std::int64_t column) { return term(V::load(values.at(row, column))); };
    constexpr int kChains = 4;
    Vector chains[kChains] = {identity, identity, identity, identity};
    std::int64_t column = 0;
    for (; column + kChains * V::kLanes <= columns; column += kChains * V::kLanes) {
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i) chains[i] = combine(term_at(column + i * V::kLanes), chains[i]);
    }
    Vector folded = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
#pragma GCC unroll 1
    for (; column < columns; column += V::kLanes) {
      folded = combine(V::keep_first(columns - column, term_at(column), identity), folded);
    }
    return V::fold(folded, combine);
  }

  template <class Combine, Extra kExtra>
  [[gnu::flatten]] static void along(const Strip& value_strip, const Strip& position_strip, Extent extent,
                                     const Summaries& summaries) {
    const Values values(value_strip);
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      const T folded = fold_row<Combine>(values, row, extent.columns, [](Vector x) { return x; });
      static_cast<T*>(summaries.values)[row] = folded;
      if constexpr (kExtra == Extra::position) {
        summaries.positions[row] =
            first_position(values, Positions(position_strip), row, extent.columns, folded);
      } else if constexpr (kExtra == Extra::exponentials) {
        // Beside an infinite or NaN extreme, only the sign of the sum matters.
        const auto term = [&](Vector x) { return Exponential<Isa, T>::term(x - folded); };
        static_cast<T*>(summaries.exponentials)[row] =
            std::isfinite(folded) ? fold_row<Sum>(values, row, extent.columns, term) : 1;
      }
    }
  }

  static std::int64_t first_position(const Values& values, const Positions& positions, std::int64_t row,
                                     std::int64_t columns, T extreme) {
    std::int64_t first = kNowhere;
    for (std::int64_t column = 0; column < columns; column += kChunk) {
      const T* chunk = values.at(row, column);
      int matches = 0;
#pragma omp simd reduction(| : matches)
      for (int i = 0; i < kChunk; ++i) matches |= attains(chunk[i], extreme) ? 1 : 0;
      if (matches == 0) continue;
      for (std::int64_t i = 0; i < kChunk && column + i < columns; ++i) {
        const std::int64_t position = positions.at(row, column)[i];
        if (attains(chunk[i], extreme) && position < first) first = position;
      }
    }
    return first;
  }

  template <class Combine, Extra kExtra>
  [[gnu::flatten]] static void across(const Strip& value_strip, const Strip& position_strip, Extent extent,
                                      const Summaries& summaries, bool accumulate) {
    const Values values(value_strip);
    const Combine combine;
    const Vector identity = V::splat(Combine::kIdentity);
    for (std::int64_t column = 0; column < extent.columns; column += V::kLanes) {
      T* const summary = static_cast<T*>(summaries.values) + column;
      const Vector before = accumulate ? V::load(summary) : identity;
      Vector folded = identity;
      for (std::int64_t row = 0; row < extent.rows; ++row)
        folded = combine(V::load(values.at(row, column)), folded);
      folded = combine(folded, before);
      V::store(summary, folded);
      if constexpr (kExtra == Extra::position) {
        std::int64_t* const first = summaries.positions + column;
        for (int i = 0; i < V::kLanes; ++i) {
          if (!accumulate || !attains(before[i], folded[i])) first[i] = kNowhere;
        }
        for (std::int64_t row = 0; row < extent.rows; ++row) {
          lower_positions(values.at(row, column), Positions(position_strip).at(row, column), summary, first);
        }
      } else if constexpr (kExtra == Extra::exponentials) {
        T* const exponentials = static_cast<T*>(summaries.exponentials) + column;
        Vector sum = accumulate ? V::load(exponentials) * weight(before, folded) : Vector{};
        for (std::int64_t row = 0; row < extent.rows; ++row)
          sum += weight(V::load(values.at(row, column)), folded);
        V::store(exponentials, sum);
      }
    }
  }

  static void lower_positions(const T* values, const std::int64_t* positions, const T* extremes,
                              std::int64_t* first) {
#pragma omp simd
    for (int i = 0; i < V::kLanes; ++i) {
      const std::int64_t position = positions[i];
      const std::int64_t candidate = attains(values[i], extremes[i]) ? position : kNowhere;
      first[i] = candidate < first[i] ? candidate : first[i];
    }
  }
};

}  // namespace fusemm::cpu::simd
