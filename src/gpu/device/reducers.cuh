// A reducer folds Inputs into a State, combines States in any grouping, and finishes a State into a value.
#pragma once

#include "gpu/device/math.cuh"

namespace fusemm::device::reducer {

template <class T>
FUSEMM_INLINE T highest() {
  if constexpr (kReal<T>) {
    return infinity();
  } else {
    return static_cast<T>(~u64{0} >> (65 - 8 * sizeof(T)));
  }
}

template <class T>
FUSEMM_INLINE T lowest() {
  return kReal<T> ? -highest<T>() : -highest<T>() - 1;
}

/// For reducers whose inputs are states already.
template <class Derived, class Value>
struct Plain {
  using Input = Value;
  using State = Value;

  static FUSEMM_INLINE Input padding() { return Derived::identity(); }
  static FUSEMM_INLINE State finish(State state, i64) { return state; }

  /// Pairwise, so that the steps do not wait for one another.
  template <int kCount>
  static FUSEMM_INLINE State fold(Input (&inputs)[kCount]) {
#pragma unroll
    for (int gap = 1; gap < kCount; gap *= 2) {
#pragma unroll
      for (int index = 0; index + gap < kCount; index += 2 * gap) {
        inputs[index] = Derived::combine(inputs[index], inputs[index + gap]);
      }
    }
    return inputs[0];
  }

  template <int kCount>
  static FUSEMM_INLINE State fold(State state, Input (&inputs)[kCount]) {
    return Derived::combine(state, fold(inputs));
  }
};

template <class T>
struct sum : Plain<sum<T>, T> {
  static FUSEMM_INLINE T identity() { return 0; }
  static FUSEMM_INLINE T combine(T a, T b) { return op::add(a, b); }
};

template <class T>
struct mean : sum<T> {
  static FUSEMM_INLINE T finish(T state, i64 count) { return state / static_cast<T>(count); }
};

template <class T>
struct amax : Plain<amax<T>, T> {
  static FUSEMM_INLINE T identity() { return lowest<T>(); }
  static FUSEMM_INLINE T combine(T a, T b) { return op::maximum(a, b); }
};

template <class T>
struct amin : Plain<amin<T>, T> {
  static FUSEMM_INLINE T identity() { return highest<T>(); }
  static FUSEMM_INLINE T combine(T a, T b) { return op::minimum(a, b); }
};

template <class T, class Position>
struct alignas(2 * tile::larger(sizeof(T), sizeof(Position))) Located {
  T value;
  Position position;

  Located() = default;
  FUSEMM_INLINE Located(T what, i64 where) : value(what), position(static_cast<Position>(where)) {}
};

template <class T, class Position, bool kLargest>
struct Extreme : Plain<Extreme<T, Position, kLargest>, Located<T, Position>> {
  using State = Located<T, Position>;

  static FUSEMM_INLINE State identity() {
    return {kLargest ? lowest<T>() : highest<T>(), highest<Position>()};
  }
  static FUSEMM_INLINE i64 finish(State state, i64) { return state.position; }
  static FUSEMM_INLINE State combine(State a, State b) {
    const bool b_wins = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.position < a.position));
    return {b_wins ? b.value : a.value, b_wins ? b.position : a.position};
  }

 private:
  /// NaN beats every number.
  static FUSEMM_INLINE bool beats(T a, T b) { return !(kLargest ? a <= b : a >= b) & (b == b); }
};

template <class T, class Position>
using argmax = Extreme<T, Position, true>;
template <class T, class Position>
using argmin = Extreme<T, Position, false>;

/// Keeps the largest input, and the sum of exp(input - largest).
template <class T>
struct sumexp {
  using Input = T;
  struct alignas(2 * sizeof(T)) State {
    T largest;
    T sum;
  };

  static FUSEMM_INLINE Input padding() { return lowest<T>(); }
  static FUSEMM_INLINE State identity() { return {lowest<T>(), 0}; }
  static FUSEMM_INLINE T finish(State state, i64) {
    return infinite(state.largest) ? T{not_a_number()} : state.sum;
  }

  static FUSEMM_INLINE State combine(State a, State b) {
    const T largest = op::maximum(a.largest, b.largest);
    const T shift = shift_for(largest);
    return {largest, a.sum * weight(a.largest - shift) + b.sum * weight(b.largest - shift)};
  }

  template <int kCount>
  static FUSEMM_INLINE State fold(State state, Input (&inputs)[kCount]) {
    // In the order of `amax`, so that a softmax's two reductions share the work.
    T copies[kCount];
#pragma unroll
    for (int index = 0; index < kCount; ++index) copies[index] = inputs[index];
    const T largest = amax<T>::fold(state.largest, copies);
    const T shift = shift_for(largest);
    T sum = state.sum * weight(state.largest - shift);
#pragma unroll
    for (int index = 0; index < kCount; ++index) sum += weight(inputs[index] - shift);
    return {largest, sum};
  }

  template <int kCount>
  static FUSEMM_INLINE State fold(Input (&inputs)[kCount]) {
    return fold(identity(), inputs);
  }

 protected:
  static FUSEMM_INLINE bool infinite(T x) { return op::abs(x) == highest<T>(); }
  static FUSEMM_INLINE T shift_for(T largest) { return infinite(largest) ? 0 : largest; }

  /// exp(x) for x <= 0, to go into a sum that is at least 1. exp2 is good to 2 ulps, and the rounding of its
  /// argument adds less than an ulp of the sum.
  static FUSEMM_INLINE T weight(T x) {
    if constexpr (kSame<T, f32>) {
      return fast::exp(x);
    } else {
      return op::exp(x);
    }
  }
};

template <class T>
struct logsumexp : sumexp<T> {
  static FUSEMM_INLINE T finish(typename sumexp<T>::State state, i64) {
    return op::log(state.sum) + sumexp<T>::shift_for(state.largest);
  }
};

}  // namespace fusemm::device::reducer
