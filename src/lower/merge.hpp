#pragma once

#include <optional>
#include <vector>

#include "lower/step.hpp"

namespace fusemm::lower {

/// The product with just that one of its right panels.
Product panel_of(Product product, int slot);

/// Adds the right panel of `other`, which is otherwise the same product.
void add_panel(Product& product, const Product& other);

/// One step that does all of `parts`, with no load, index or instruction twice, and with `may_approximate`
/// set. The parts have the same extents, and `product` has all their panels.
Step merge(const std::vector<Step>& parts, const std::optional<Product>& product);

}  // namespace fusemm::lower
