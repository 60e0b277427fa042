// Products of 8-bit codes that the function itself makes.
#pragma once

#include "lower/lower.hpp"

namespace fusemm::lower {

/// Gives a product codes for operands where `quantize` makes them, or where the limits ask for fp8. True if
/// the limits have.
bool narrow_products(Problem& problem, const Limits& limits);

}  // namespace fusemm::lower
