#include "lower/axes.hpp"

#include <algorithm>
#include <functional>

#include "lower/digits.hpp"

namespace fusemm::lower {
namespace {

/// With fewer rows than this, emptier tiles cost more than a further digit in a map does.
constexpr std::int64_t kFewRows = 64;

using MapChange = std::function<bool(IndexMap&)>;

/// An operand has K in place of one axis of the step, so `change` sees it as a broadcast along that axis.
/// Transposed codes must keep their other axis as it is, since that is a whole row of codes.
bool change_operands(Step& step, const MapChange& change) {
  bool changed = true;
  const Segment& first = step.product->segments.front();
  for_each_access(*step.product, [&](Access& access, bool is_left) {
    const bool is_fixed = has_transposed_codes(is_left ? first.left : first.right);
    for_each_map(access, [&](IndexMap& map) {
      IndexMap seen{map.offset, map.batch, broadcast_digits(step.rows), broadcast_digits(step.columns)};
      Digits& own = is_left ? seen.row : seen.column;
      if (!is_fixed) own = map.row;
      changed =
          changed && change(seen) && (!is_fixed || extent_of(own) == (is_left ? step.rows : step.columns));
      map = {map.offset, seen.batch, is_fixed ? map.row : own, map.column};
    });
  });
  return changed;
}

std::optional<Step> remapped(const Step& original, std::int64_t rows, std::int64_t columns,
                             const MapChange& change) {
  if (columns != original.columns && (reduces_in_program(original) || selects(original))) return std::nullopt;
  if (groups_of(original) != nullptr)
    return rows == original.rows && columns == original.columns ? std::optional(original) : std::nullopt;
  Step step = original;
  bool changed = !step.product || change_operands(step, change);
  const auto apply = [&](IndexMap& map) { changed = changed && change(map); };
  for (Access& load : step.loads) for_each_map(load, apply);
  for (IndexMap& index : step.indices) apply(index);
  for (Store& store : step.stores) for_each_map(store.target, apply);
  for (Reduction& reduction : step.reductions) apply(reduction.target.map);
  step.batches = elements_of(original) / (rows * columns);
  step.rows = rows;
  step.columns = columns;
  if (!changed || !classify_reductions(step)) return std::nullopt;
  return step;
}

bool is_partly_broadcast(const Digits& digits) {
  return digits.size() > 1 &&
         std::any_of(digits.begin(), digits.end(), [](const Digit& digit) { return digit.stride == 0; });
}

}  // namespace

bool classify_reductions(Step& step) {
  for (Reduction& reduction : step.reductions) {
    const IndexMap& map = reduction.target.map;
    if (is_partly_broadcast(map.row) || is_partly_broadcast(map.column)) return false;
    // An axis of extent 1 counts as folded only when no other does.
    reduction.over_rows = step.rows > 1 && is_broadcast(map.row);
    reduction.over_columns = is_broadcast(map.column) && (step.columns > 1 || !reduction.over_rows);
    if (reduction.over_rows || reduction.over_columns) continue;
    if (step.rows > 1) return false;
    reduction.over_rows = true;
  }
  return true;
}

std::optional<Step> narrowed(const Step& step, std::int64_t rows, std::int64_t columns) {
  return remapped(step, rows, columns, [&](IndexMap& map) {
    const auto row = split_digits(map.row, rows);
    const auto column = split_digits(map.column, columns);
    if (!row || !column) return false;
    map = {map.offset, joined(joined(map.batch, row->outer), column->outer), row->inner, column->inner};
    return true;
  });
}

std::optional<Step> regrouped(const Step& step, std::int64_t rows, std::int64_t columns) {
  return remapped(step, rows, columns, [&](IndexMap& map) {
    const auto column = split_digits(joined(joined(map.batch, map.row), map.column), columns);
    const auto row = column ? split_digits(column->outer, rows) : std::nullopt;
    if (!row) return false;
    map = {map.offset, row->outer, row->inner, column->inner};
    return true;
  });
}

std::optional<Step> with_batches_as_rows(const Step& step) {
  if (!step.product || step.batches == 1 || step.product->groups) return std::nullopt;
  std::int64_t sharing = step.batches;
  for_each_access(*step.product, [&](const Access& access, bool is_left) {
    for_each_map(access, [&](const IndexMap& map) {
      const Digit& innermost = map.batch.back();
      if (!is_left) sharing = std::min(sharing, innermost.stride == 0 ? innermost.extent : 1);
    });
  });
  if (sharing == 1) return std::nullopt;
  return remapped(step, step.rows * sharing, step.columns, [&](IndexMap& map) {
    const auto batch = split_digits(map.batch, sharing);
    if (!batch) return false;
    const std::size_t digits_before = map.row.size();
    map = {map.offset, batch->outer, joined(batch->inner, map.row), map.column};
    return step.rows < kFewRows || map.row.size() == digits_before;
  });
}

}  // namespace fusemm::lower
