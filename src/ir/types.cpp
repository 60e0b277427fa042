#include "ir/types.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"

namespace fusemm::ir {
namespace {

enum class TypeKind : std::uint8_t { boolean, integer, floating };

TypeKind kind_of(DType dtype) {
  if (dtype == DType::boolean) return TypeKind::boolean;
  return is_floating(dtype) ? TypeKind::floating : TypeKind::integer;
}

DType settled_type(const Value& x) { return is_weak(x) && is_floating(x.dtype()) ? DType::f32 : x.dtype(); }

int precedence_of(const Value& x) {
  if (is_weak(x)) return 0;
  return x.rank() == 0 ? 1 : 2;
}

Literal promoted_literal(Literal literal, DType from, DType to) {
  if (register_type(to) == DType::f64)
    return {.real = is_floating(from) ? literal.real : static_cast<double>(literal.integer)};
  if (register_type(to) == DType::f32) {
    return {.real =
                is_floating(from) ? static_cast<float>(literal.real) : static_cast<float>(literal.integer)};
  }
  return {.integer = convert({.integer = literal.integer}, from, to).integer};
}

}  // namespace

bool holds(DType wide, DType narrow) {
  if (wide == narrow || narrow == DType::boolean) return true;
  // Each type's range and precision are within those of every later type that has more bits.
  return wide > narrow && bits_of(wide) > bits_of(narrow);
}

DType common_type(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (kind_of(low) != kind_of(high) || holds(high, low)) return high;
  if (high == DType::i8) return DType::i16;
  return high == DType::e5m2 ? DType::f16 : DType::f32;
}

DType result_type(std::initializer_list<Value> values) {
  std::array<std::optional<DType>, 3> by_precedence;
  for (const Value& x : values) {
    std::optional<DType>& common = by_precedence.at(precedence_of(x));
    common = common_type(common.value_or(x.dtype()), x.dtype());
  }
  auto [found, without_axes, with_axes] = by_precedence;
  if ((without_axes || with_axes) && found == DType::f64) found = DType::f32;
  for (const std::optional<DType> major : {without_axes, with_axes}) {
    if (major && (!found || kind_of(*major) >= kind_of(*found))) found = major;
  }
  return found.value();
}

bool is_weak(const Value& x) { return inside(x).weak; }

Value settled(const Value& x) { return promote(x, settled_type(x)); }

Value floating(const Value& x) {
  if (is_floating(x.dtype())) return x;
  return is_weak(x) ? with_weakness(promote(x, DType::f64), true) : promote(x, DType::f32);
}

Value widened_for(const Value& x, DType dtype) {
  return is_floating(x.dtype()) || is_weak(x) ? x : promote(x, dtype);
}

Value converted(const Value& x, DType dtype) {
  return kind_of(dtype) < kind_of(x.dtype()) ? cast(x, dtype) : promote(x, dtype);
}

Value promote(const Value& x, DType dtype) {
  const Expression& source = inside(x);
  const DType from = x.dtype();
  if (from == dtype) return with_weakness(x, false);
  if (kind_of(dtype) < kind_of(from)) {
    throw InvalidArgument(
        text("promote cannot go from {} down to {}: use cast", to_string(from), to_string(dtype)));
  }
  if (const auto literal = literal_of(x))
    return filled(x.shape(), dtype, promoted_literal(*literal, from, dtype));
  if (source.node.op == Op::scalar && (from == DType::f64 || dtype != DType::f64)) {
    // Read in the type that it meets, a scalar keeps f64 out of the kernel.
    Expression scalar = source;
    scalar.node.dtype = dtype;
    scalar.exact = register_type(dtype);
    scalar.weak = false;
    return scalar.to_value();
  }
  if (source.node.op == Op::promote) {
    const DType first = source.operand(0).dtype();
    const bool wraps = is_integer(from) && !holds(from, first);
    if (register_type(first) == register_type(from) && !wraps) return promote(source.operand(0), dtype);
  }
  return make({.op = Op::promote, .dtype = dtype, .shape = x.shape()}, {x});
}

}  // namespace fusemm::ir

namespace fusemm {

Value cast(const Value& x, DType dtype) {
  const ir::Expression& source = ir::inside(x);
  if (dtype == DType::boolean) return ir::promote(x.dtype() == dtype ? x : x != 0, dtype);
  // Giving these a type of their own registers is all the rounding that a cast would do.
  const bool uniform = source.node.op == ir::Op::scalar || ir::literal_of(x).has_value();
  const bool exact = ir::holds(dtype, source.exact) || (uniform && dtype >= DType::f32);
  if (exact && ir::kind_of(dtype) >= ir::kind_of(x.dtype())) return ir::promote(x, dtype);
  return ir::make({.op = ir::Op::cast, .dtype = dtype, .shape = x.shape()}, {x});
}

}  // namespace fusemm
