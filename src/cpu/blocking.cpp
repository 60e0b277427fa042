#include "cpu/blocking.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/integers.hpp"
#include "core/quantized_form.hpp"
#include "cpu/sum_order.hpp"

namespace fusemm::cpu {
namespace {

constexpr std::int64_t kLongestTile = 1 << 20;
constexpr std::int64_t kLongestBlockK = 4096;
/// With no more streamed lines than this, reading the resident operand takes longer than multiplying.
constexpr std::int64_t kFewStreamedLines = 16;

/// Sizes that cut `extent` into nearly equal parts of at most `limit`, and into more of them, for threads.
std::vector<std::int64_t> even_sizes(std::int64_t extent, std::int64_t limit, std::int64_t granule,
                                     int threads) {
  const std::int64_t fewest = ceil_div(extent, std::max(limit / granule, std::int64_t{1}) * granule);
  std::vector<std::int64_t> sizes;
  const auto cut_into = [&](std::int64_t parts) {
    const std::int64_t size = std::min(round_up(ceil_div(extent, parts), granule), extent);
    if (std::find(sizes.begin(), sizes.end(), size) == sizes.end()) sizes.push_back(size);
  };
  cut_into(fewest);
  cut_into(round_up(fewest, threads));
  for (std::int64_t parts = 2; parts < threads; parts *= 2) cut_into(round_up(fewest, parts));
  return sizes;
}

}  // namespace

Blocking::Blocking(const lower::Step& step, const Machine& machine, bool swapped, bool packs_resident,
                   SumOrder order)
    : step_(step),
      machine_(machine),
      roles_(step, swapped, *micro_kernels_for(step, machine, swapped, order).front()),
      swapped_(swapped),
      order_(order),
      limits_(find_limits(packs_resident)) {}

Blocking::BlockLimits Blocking::find_limits(bool packs_resident) const {
  const lower::IndexMap& map = roles_.resident.map();
  const std::int64_t streamed = swapped_ ? step_.columns : step_.rows;
  const std::int64_t l2_elements =
      machine_.l2_bytes / roles_.resident_bytes / std::ssize(roles_.resident.panels);
  // The accumulators of one streamed panel take at most three quarters of L1.
  const std::int64_t widest = machine_.l1_bytes * 3 / 4 / std::min(streamed, simd::kPanelLines) /
                              roles_.accumulator_bytes / step_.product->panels();
  // Few long K blocks beat wide ones, up to where a streamed panel of f32 takes half of L1.
  const std::int64_t usual_k = machine_.l1_bytes / 2 / simd::kPanelLines / 4;

  if (order_ == SumOrder::fixed) {
    return {l2_elements / (streamed <= kFewStreamedLines ? 4 : 2), widest / 2, kSpan, kLongestBlockK};
  }
  if (!packs_resident && roles_.has_panels()) {
    // With few streamed lines, the block is smaller, so that L2 has room to prefetch the next.
    return {l2_elements / (streamed <= usual_k / 2 ? 4 : 2), widest / 2, usual_k, kLongestBlockK};
  }
  const bool is_side_by_side = inner_stride(map.row) == 1;
  const bool is_far = std::abs(inner_stride(map.column)) * roles_.resident_bytes > kNearBytes;
  const bool is_bound_by_decoding = has_transposed_codes(roles_.resident) && streamed <= simd::kPanelLines;
  if (is_bound_by_decoding ||
      (is_side_by_side && is_far && (!packs_resident || streamed <= kFewStreamedLines))) {
    // Rows that lie far apart are read a few at a time, each from end to end.
    const std::int64_t k = std::max(streamed <= 2 ? kShortK / 2 : kShortK, roles_.kernel.k_step);
    return {l2_elements / (packs_resident ? 16 : 4), widest, k, k};
  }
  if (is_side_by_side && !packs_resident) return {l2_elements / 16, widest, simd::kChunk, kLongestBlockK};
  // Streamed lines that need transposing are transposed again for each resident block, so it is wider.
  return {l2_elements / 2, widest / 2, runs_along_k(roles_.streamed) ? usual_k : usual_k / 2, kLongestBlockK};
}

std::vector<std::int64_t> Blocking::resident_sizes(std::int64_t k, int threads) const {
  const std::int64_t width = has_transposed_codes(roles_.resident) ? kCodeRun : roles_.kernel.width;
  const auto sizes_for = [&](std::int64_t block_k) {
    return sizes(!swapped_, std::min(limits_.lines, limits_.elements / block_k), width, threads);
  };
  std::vector<std::int64_t> found = sizes_for(std::min(k, limits_.usual_k));
  // A narrower block takes K in fewer parts. But with too few panels, streamed lines are fetched too often.
  constexpr std::int64_t kFewestPanels = 4;
  const std::int64_t longer_k = std::min({k, limits_.usual_k * 3 / 2, limits_.longest_k});
  if (order_ == SumOrder::fixed || limits_.elements / longer_k < kFewestPanels * width) return found;
  for (const std::int64_t size : sizes_for(longer_k)) {
    if (std::ranges::count(found, size) == 0) found.push_back(size);
  }
  return found;
}

std::vector<std::array<int, 3>> Blocking::tiles(std::int64_t k, int threads) const {
  std::vector<std::array<int, 3>> found;
  for (const std::int64_t resident : resident_sizes(k, threads)) {
    const std::int64_t granule = k_granule();
    const std::int64_t longest_k =
        std::max(std::min(limits_.elements / resident, limits_.longest_k) / granule * granule, granule);
    const std::int64_t block = std::min(round_up(ceil_div(k, ceil_div(k, longest_k)), granule), k);
    const bool is_one_block = block == k && step_.product->segments.size() == 1;
    const std::int64_t limit = is_one_block ? kLongestTile : streamed_limit(resident);
    // With all of K in one block, the streamed lines are shared out later, at no cost.
    const int sharing = is_one_block && block == step_.product->k() ? 1 : threads;
    for (const std::int64_t streamed : sizes(swapped_, limit, roles_.kernel.lines, sharing)) {
      found.push_back({static_cast<int>(swapped_ ? resident : streamed),
                       static_cast<int>(swapped_ ? streamed : resident), static_cast<int>(block)});
    }
  }
  return found;
}

std::int64_t Blocking::k_granule() const {
  if (order_ == SumOrder::fixed) return kSpan;
  const auto has_runs = [](const lower::Operand& operand) {
    return operand.decoding && !has_transposed_codes(operand);
  };
  if (has_runs(roles_.streamed) || has_runs(roles_.resident)) return kCodeRun;
  return std::max(std::min(simd::kChunk, limits_.longest_k), roles_.kernel.k_step);
}

std::vector<std::int64_t> Blocking::sizes(bool of_columns, std::int64_t limit, std::int64_t granule,
                                          int threads) const {
  if (of_columns && lower::reduces_in_program(step_)) return {step_.columns};
  const std::array<bool, 3> ordered = ordered_axes(step_, order_);
  if (ordered[of_columns ? 2 : 1]) return {kSpan};
  // A reduction over rows then keeps a copy of the whole tile.
  if (ordered[1]) limit = std::min(limit, kSpan);
  return even_sizes(of_columns ? step_.columns : step_.rows, limit, granule, threads);
}

/// Accumulators that wait for the next K block take about half the size of L2. More of them miss in the TLB.
std::int64_t Blocking::streamed_limit(std::int64_t resident) const {
  const std::int64_t line =
      round_up(resident, simd::kChunk) * roles_.accumulator_bytes * step_.product->panels();
  return round_up(std::max(machine_.l2_bytes / 2 / line, 2 * kLineGroup), roles_.kernel.lines);
}

}  // namespace fusemm::cpu
