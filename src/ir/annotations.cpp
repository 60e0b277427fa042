#include "ir/annotations.hpp"

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/types.hpp"

namespace fusemm::ir {
namespace {

Value annotated(Op op, const Value& value, const Value& source) {
  const bool may_have_gradient = is_floating(source.dtype()) && !is_weak(source) && inside(source).trace;
  if (!may_have_gradient || !is_floating(value.dtype())) return value;
  const Value tensor = settled(value);
  return make({.op = op, .dtype = tensor.dtype(), .shape = tensor.shape()}, {tensor, source});
}

}  // namespace

Value with_gradient(const Value& value, const Value& model) {
  if (value.dtype() != model.dtype() || value.shape() != model.shape()) {
    throw InvalidArgument(text("with_gradient: {} {} and {} {} must have one type and shape",
                               to_string(value.dtype()), to_string(value.shape()), to_string(model.dtype()),
                               to_string(model.shape())));
  }
  return annotated(Op::with_gradient, value, model);
}

Value with_zero_gradient(const Value& value, const Value& origin) {
  return annotated(Op::with_zero_gradient, value, origin);
}

}  // namespace fusemm::ir
