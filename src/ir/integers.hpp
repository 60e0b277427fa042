// The primitives that take only integers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ir/op.hpp"

namespace fusemm::ir {

/// Python's // and %, and the bit operations. All wrap, and none is undefined.
template <class T>
[[gnu::always_inline]] constexpr T integer_primitive(Op op, T a, T b) {
  using Bits = std::make_unsigned_t<T>;
  constexpr Bits kWidth = 8 * sizeof(T);
  switch (op) {
    case Op::bitwise_and: return a & b;
    case Op::bitwise_or: return a | b;
    case Op::bitwise_xor: return a ^ b;
    case Op::bitwise_left_shift:
      return static_cast<Bits>(b) < kWidth ? static_cast<T>(static_cast<Bits>(a) << b) : 0;
    case Op::bitwise_right_shift: return a >> (static_cast<Bits>(b) < kWidth ? b : kWidth - 1);
    default: break;
  }
  if (b == 0 || b == -1) return op == Op::remainder || b == 0 ? 0 : static_cast<T>(-static_cast<Bits>(a));
  const T rest = a % b;
  const bool is_rounded_up = rest != 0 && (rest < 0) != (b < 0);
  if (op == Op::remainder) return is_rounded_up ? rest + b : rest;
  return a / b - (is_rounded_up ? 1 : 0);
}

}  // namespace fusemm::ir
