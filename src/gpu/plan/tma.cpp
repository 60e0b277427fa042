#include "gpu/plan/tma.hpp"

#include <cstdlib>
#include <limits>
#include <utility>

namespace fusemm::gpu {
namespace {

constexpr int kChunkBytes = 16;
constexpr std::int64_t kStrideLimitBytes = std::int64_t{1} << 40;
constexpr std::int64_t kWrappingStrideBytes = std::int64_t{1} << 34;  ///< Times kTmaWindow, it is 2^64.

const lower::Digits& inner_axis(const lower::IndexMap& map) {
  return is_transposed(map) ? map.row : map.column;
}
const lower::Digits& outer_axis(const lower::IndexMap& map) {
  return is_transposed(map) ? map.column : map.row;
}

bool holds_boxes(const lower::Digits& axis, int length) {
  return axis.size() == 1 || axis.back().extent % length == 0;
}

}  // namespace

std::string_view tma_obstacle(Panels panels, const Memory& memory, BoxShape box, RaggedAxis ragged) {
  const auto& [buffer, dtype, map, lookup, is_decoded] = panels.front();
  if (lookup) return "it has an index";
  if (is_decoded) return "it must be decoded";
  const lower::Digits& inner = inner_axis(map);
  const lower::Digits& outer = outer_axis(map);
  if (!is_contiguous(inner)) return "neither of its axes is contiguous";
  if (outer.empty() || outer.back().stride == 0) return "it is a broadcast";
  if (memory.alignment(panels) < kChunkBytes) return "its address is not a multiple of 16 bytes";
  if (!holds_boxes(map.row, box.rows) || !holds_boxes(map.column, box.columns)) {
    return "a box would straddle a break in its layout";
  }

  if (ragged != RaggedAxis::none &&
      (&outer != (ragged == RaggedAxis::rows ? &map.row : &map.column) || outer.size() > 1))
    return "a group might start within a line, or at a break in its layout";
  int rank = ragged != RaggedAxis::none ? 2 : 0;
  int digits = 0;
  for (const lower::Digits* axis : {&map.batch, &map.row, &map.column}) {
    for (const lower::Digit& digit : *axis) {
      const std::int64_t stride = digit.stride * bytes_of(dtype);
      ++digits;
      rank += stride != 0 ? 1 : 0;
      if (digit.extent > std::numeric_limits<int>::max()) return "an axis has 2^31 elements or more";
      if (stride < 0 && axis != &map.batch) return "a stride is negative";
      if (std::abs(stride) >= (ragged != RaggedAxis::none ? kWrappingStrideBytes : kStrideLimitBytes))
        return "a stride is too large";
      if (&digit != &inner.back() && stride % kChunkBytes != 0)
        return "a stride is not a multiple of 16 bytes";
    }
  }
  return rank > tile::kMaxTmaRank || digits > tile::kMaxTmaDigits ? "it has more than five strides" : "";
}

bool ends_on_a_chunk(const lower::Access& access) {
  return inner_axis(access.map).back().extent * bytes_of(access.dtype) % kChunkBytes == 0;
}

tile::TensorRef add_tma_tensor(Tables& tables, Panels panels, BoxShape box, bool stops) {
  const auto& [buffer, dtype, map, lookup, is_decoded] = panels.front();
  tile::TensorRef ref = add_digits(tables, map);
  TensorMapPlan plan{.box = {box.columns, box.rows}};
  if (ref.transposed()) std::swap(plan.box[0], plan.box[1]);

  const int inner = (ref.transposed() ? ref.rows : ref.columns).first;
  const int outer = (ref.transposed() ? ref.columns : ref.rows).first;
  std::int64_t lowest = 0;
  for (int index = ref.batch.first; index < static_cast<int>(tables.digits.size()); ++index) {
    const tile::FastDigit& digit = tables.digits[index];
    const int dimension = index == inner      ? 0
                          : index == outer    ? 1
                          : digit.stride == 0 ? tile::kMaxTmaRank
                                              : plan.rank++;
    ref.tma_dimensions |= dimension << 4 * (index - ref.batch.first);
    if (digit.stride == 0) continue;
    plan.extents[dimension] = digit.extent.value;
    plan.stride_bytes[dimension] = std::abs(digit.stride) * bytes_of(dtype);
    if (digit.stride > 0) continue;
    ref.tma_reversed |= 1 << dimension;
    lowest += (plan.extents[dimension] - 1) * digit.stride;
  }
  if (stops) {
    ref.tma_stops = true;
    plan.extents[plan.rank] = std::exchange(plan.extents[1], tile::kTmaWindow) + 1;
    plan.stride_bytes[plan.rank++] = plan.stride_bytes[1];
    plan.extents[plan.rank] = tile::kTmaWindow + 1;
    plan.stride_bytes[plan.rank++] = kWrappingStrideBytes - plan.stride_bytes[1];
  }
  ref.tma_rank = plan.rank;
  ref.slot = static_cast<int>(tables.maps.size());
  for (const lower::Access& panel : panels) {
    plan.buffer = panel.buffer;
    plan.dtype = panel.dtype;
    plan.offset_bytes = (panel.map.offset + lowest) * bytes_of(dtype);
    tables.maps.push_back(plan);
  }
  return ref;
}

}  // namespace fusemm::gpu
