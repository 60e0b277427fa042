// One element of each row of a product, taken in its epilogue, so that the product need not be stored.
#pragma once

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// Whether a product's epilogue could make `x`, given the reductions of its rows.
bool follows_product(const Value& x);

/// Whether `x` is arithmetic on a reduction of its rows, as log-probabilities are.
bool follows_row_reduction(const Value& x);

/// Of each row of `x`, the element at which `mask` holds. The last axis stays, at size 1. Arithmetic on the
/// reductions of a row is done for that element alone, so it needs no second pass over the row.
Value picked(const Value& x, const Value& mask);

}  // namespace fusemm::ir
