// PyTorch's rules for result types.
#pragma once

#include <initializer_list>

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// Whether every value of `narrow` is one of `wide`.
bool holds(DType wide, DType narrow);

/// The type of arithmetic between two tensors that both have axes.
DType common_type(DType a, DType b);

/// The type of arithmetic between any values. Within one kind, a tensor with axes outranks one without,
/// and that outranks a weak value.
DType result_type(std::initializer_list<Value> values);
inline DType result_type(const Value& a, const Value& b) { return result_type({a, b}); }

/// `x` as a tensor: a weak value takes PyTorch's default type of its kind.
Value settled(const Value& x);

/// `x` as the operand of a function of reals. A weak value stays weak.
Value floating(const Value& x);

/// `x` as a term of a result of `dtype`. An integer takes that type first, so as not to wrap in its own.
Value widened_for(const Value& x, DType dtype);

/// `x` in `dtype`: truncated if the kind falls, and otherwise not rounded.
Value converted(const Value& x, DType dtype);

}  // namespace fusemm::ir
