#include "cpu/sum_order.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cpu/operand.hpp"

namespace fusemm::cpu {

std::array<bool, 3> ordered_axes(const lower::Step& step, SumOrder order) {
  std::array<bool, 3> ordered{};
  if (order == SumOrder::any) return ordered;
  for (const lower::Reduction& reduction : step.reductions) {
    ordered[0] |= std::ranges::count(reduction.target.map.batch, 0, &lower::Digit::stride) > 0;
    ordered[1] |= reduction.over_rows;
    ordered[2] |= reduction.over_columns;
  }
  return ordered;
}

std::int64_t ordered_shares(int axis, std::int64_t count) {
  // Each share keeps a state for every output. Batches are not shared,
  // since the cuts would move with their number.
  constexpr std::int64_t kMostShares = 16;
  return axis == 0 ? 1 : std::min(count, kMostShares);
}

std::optional<Rejection> find_reordering(const lower::Step& step, const Schedule& schedule) {
  if (schedule.order == SumOrder::any) return std::nullopt;
  if (schedule.splits > 1) {
    return Rejection{
        text("split_k={} changes the order of sums, which batch_invariant fixes", schedule.splits)};
  }
  if (schedule.block_k % kSpan != 0 && schedule.block_k < longest_segment(*step.product).k) {
    return Rejection{
        text("the tile's k is {}, but batch_invariant needs a multiple of {}", schedule.block_k, kSpan)};
  }
  const auto refuse = [](std::string_view side, std::int64_t size) {
    return Rejection{
        text("the tile's {} is {}, but batch_invariant reduces in spans of {}", side, size, kSpan)};
  };
  const std::array<bool, 3> ordered = ordered_axes(step, schedule.order);
  if (ordered[1] && schedule.tile_rows != std::min(step.rows, kSpan)) return refuse("m", schedule.tile_rows);
  if (ordered[2] && schedule.tile_columns != std::min(step.columns, kSpan))
    return refuse("n", schedule.tile_columns);
  return std::nullopt;
}

}  // namespace fusemm::cpu
