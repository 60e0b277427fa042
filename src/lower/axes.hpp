// Moves digits between the axes of a step. The result is nothing if some map or reduction forbids the move.
#pragma once

#include <cstdint>
#include <optional>

#include "lower/step.hpp"

namespace fusemm::lower {

inline std::int64_t elements_of(const Step& step) { return step.batches * step.rows * step.columns; }

/// Sets each Reduction's over_rows and over_columns from its target. False if a target is broadcast along
/// only part of an axis, or along neither.
bool classify_reductions(Step& step);

/// Keeps the innermost `rows` and `columns`, and moves the other digits into the batch.
std::optional<Step> narrowed(const Step& step, std::int64_t rows, std::int64_t columns);

/// The same elements in the same order, divided into axes anew. The step has no product.
std::optional<Step> regrouped(const Step& step, std::int64_t rows, std::int64_t columns);

/// Turns batches that have the same right operand into further rows. Nothing, if that would not pay.
std::optional<Step> with_batches_as_rows(const Step& step);

}  // namespace fusemm::lower
