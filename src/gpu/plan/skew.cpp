#include "gpu/plan/skew.hpp"

#include <algorithm>
#include <numeric>

#include "core/dtype.hpp"
#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/operands.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"
#include "lower/problem.hpp"

namespace fusemm::gpu {
namespace {

/// Calls visit(rows, columns, map) for each index map. The first two are its axes along the step's rows and
/// columns, or null where it has none.
template <class SomeWork, class Visit>
void for_each_axis_pair(SomeWork& work, Visit visit) {
  const decltype(&work.step.indices[0].row) none = nullptr;
  for_each_access(*work.step.product, [&](auto& operand, bool is_left) {
    visit(is_left ? &operand.map.row : none, is_left ? none : &operand.map.row, operand.map);
  });
  for (auto& load : work.step.loads) visit(&load.map.row, &load.map.column, load.map);
  for (auto& index : work.step.indices) visit(&index.row, &index.column, index);
  for (auto& store : work.step.stores) {
    visit(&store.target.map.row, &store.target.map.column, store.target.map);
  }
}

/// Why the work cannot be skewed, or nothing.
std::string_view skew_obstacle(const Work& work) {
  const lower::Step& step = work.step;
  if (has_reductions(step)) return "skew takes no reductions";
  if (step.product->groups || !lookups_of(step).empty()) return "skew takes no groups or indices";
  if (!is_plain(work.first().left) || !is_plain(work.first().right)) return "skew takes no scales along K";
  // Some columns are computed twice, which is wrong if a full side input is updated in place.
  const auto is_vector = [](const lower::Access& load) {
    return lower::is_broadcast(load.map.row) || lower::is_broadcast(load.map.column);
  };
  if (!std::all_of(step.loads.begin(), step.loads.end(), is_vector)) return "skew takes no full side input";
  bool is_strided = true;
  for_each_axis_pair(work, [&](const auto* rows, const auto* columns, const lower::IndexMap&) {
    for (const lower::Digits* axis : {rows, columns}) is_strided &= axis == nullptr || axis->size() == 1;
  });
  if (!is_strided) return "skew needs one stride along each axis";
  const bool has_rows = !step.stores.empty() && is_contiguous(step.stores.front().target.map.column);
  return has_rows ? "" : "skew needs a first output whose rows are contiguous";
}

std::int64_t pitch_bytes(const lower::Access& target) {
  return target.map.row.front().stride * bytes_of(target.dtype);
}

/// Keeps `count` columns from `first` on, and makes `extent` batches of each. One starts each[0] rows and
/// each[1] columns after the one before.
Work with_inner_batch(Work work, std::int64_t extent, std::array<std::int64_t, 2> each, std::int64_t first,
                      std::int64_t count) {
  for_each_axis_pair(work, [&](lower::Digits* rows, lower::Digits* columns, lower::IndexMap& map) {
    lower::Digit digit{extent, rows != nullptr ? each[0] * rows->front().stride : 0};
    if (columns != nullptr) {
      digit.stride += each[1] * columns->front().stride;
      map.offset += first * columns->front().stride;
      columns->front().extent = count;
    }
    map.batch = lower::joined(map.batch, {digit});
  });
  work.step.batches *= extent;
  work.step.columns = count;
  return work;
}

}  // namespace

std::vector<int> skew_choices(const Work& work) {
  constexpr std::int64_t kFewestRows = 128;
  constexpr std::int64_t kFewestColumns = 2048;
  std::vector<int> choices;
  if (!skew_obstacle(work).empty() || work.step.columns < kFewestColumns) return choices;
  const std::int64_t pitch = pitch_bytes(work.step.stores.front().target);
  if (pitch % lower::kMaxAlignment == 0) return choices;
  for (std::int64_t alignment = lower::kMaxAlignment; alignment <= tile::kLineBytes; alignment *= 2) {
    const std::int64_t classes = alignment / std::gcd(alignment, pitch);
    if (work.step.rows % classes == 0 && work.step.rows / classes >= kFewestRows)
      choices.push_back(static_cast<int>(classes));
  }
  return choices;
}

Skewed skewed(const Work& work, int classes) {
  const std::string_view obstacle = skew_obstacle(work);
  require(obstacle.empty(), "{}", obstacle);
  const lower::Step& step = work.step;
  const lower::Access& target = step.stores.front().target;
  const std::int64_t alignment = std::gcd(classes * pitch_bytes(target), std::int64_t{tile::kLineBytes});
  require(step.rows % classes == 0, "skew does not divide the {} rows", step.rows);
  require(alignment >= lower::kMaxAlignment, "rows that are `skew` apart are not aligned alike");

  // Each class starts `shift` columns after the one before. It may be negative.
  const std::int64_t unit = alignment / bytes_of(target.dtype);
  const auto to_aligned = [&](std::int64_t offset) { return -offset & (unit - 1); };
  const std::int64_t shift = to_aligned(target.map.row.front().stride - unit / 2) - unit / 2;
  const std::int64_t least = std::min<std::int64_t>(shift * (classes - 1), 0);
  const std::int64_t most = std::max<std::int64_t>(shift * (classes - 1), 0);
  const std::int64_t first = -least + to_aligned(target.map.offset - least);
  const std::int64_t chunk = lower::kMaxAlignment / bytes_of(target.dtype);
  const std::int64_t count = (step.columns - first - most) / chunk * chunk;
  const std::int64_t edge = std::max({first + most, step.columns - (first + least + count), chunk});
  require(2 * edge <= step.columns, "skew leaves nothing of {} columns", step.columns);

  Skewed parts{with_inner_batch(work, classes, {1, shift}, first, count),
               with_inner_batch(work, 2, {0, step.columns - edge}, 0, edge)};
  for_each_axis_pair(parts.body, [&](lower::Digits* rows, lower::Digits*, lower::IndexMap&) {
    if (rows != nullptr) *rows = {{step.rows / classes, rows->front().stride * classes}};
  });
  parts.body.step.rows /= classes;
  parts.body.classes = classes;
  parts.edges.overwrites = true;
  return parts;
}

}  // namespace fusemm::gpu
