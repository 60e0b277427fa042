// Products of 8-bit codes that the function itself makes.
#pragma once

#include "lower/lower.hpp"

namespace fusemm::lower {

/// Has products multiply 8-bit codes, where `quantize` makes their operands or
/// Capabilities::quantizes_operands asks for fp8. True if the second applies to any.
bool narrow_products(Problem& problem, const Capabilities& capabilities);

}  // namespace fusemm::lower
