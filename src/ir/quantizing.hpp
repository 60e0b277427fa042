// The nodes of quantize() inside a function.
#pragma once

#include <cstdint>

#include "core/quantized_form.hpp"
#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::ir {

/// What a `quantize` node gives.
enum class QuantizedAs : std::uint8_t {
  tensor,  ///< What the Quantized acts as, in its operand's type.
  values,  ///< What dequantize() gives, in f32.
  memory,  ///< The Quantized itself, as a vector of bytes. Only a result has this role.
};

inline QuantizedAs role_of(const Node& quantize) { return static_cast<QuantizedAs>(quantize.attributes[0]); }
inline bool is_quantized_as(const Node& node, QuantizedAs role) {
  return node.op == Op::quantize && role_of(node) == role;
}

/// `shape` is that of its operand.
QuantizedForm form_of(const Node& quantize, const Dims& shape);

/// The memory of what quantize() has given, and any other value as it is.
Value as_result(const Value& x);

}  // namespace fusemm::ir
