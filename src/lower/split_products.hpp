// f32 products as sums of f16 products.
#pragma once

#include "lower/assembly.hpp"
#include "lower/lower.hpp"

namespace fusemm::lower {

/// Replaces each f32 product that Capabilities::splits chooses with steps that split its operands and check
/// them, the product of their parts, and the step as it was. The check lets one of those last two run.
void split_products(Draft& draft, const Capabilities& capabilities, const Drafter& drafter);

}  // namespace fusemm::lower
