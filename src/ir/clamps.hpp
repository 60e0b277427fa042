// Maxima, minima and clamps, which compute alike and differ in their gradients.
#pragma once

#include <cstdint>
#include <optional>

#include "fusemm/value.hpp"
#include "ir/graph.hpp"

namespace fusemm::ir {

/// What a clamp's input gets at a bound. PyTorch has each rule, in one release or another.
enum class Bounds : std::uint8_t {
  closed,  ///< The whole gradient.
  open,    ///< Nothing if the bound is a number, and half if it is a tensor.
};

/// `maximum` or `minimum`, with a rule for its gradient.
Value extreme_of(Op op, const Value& a, const Value& b, Tie tie);

Value clamp(const Value& x, const std::optional<Value>& low, const std::optional<Value>& high, Bounds bounds);

/// A clamp that gives no gradient at its bounds. An integer stays one.
Value hardtanh(const Value& x, const Value& low, const Value& high);

}  // namespace fusemm::ir
