#include "gpu/plan/candidates.hpp"

#include <bit>
#include <cmath>

#include "core/config_fields.hpp"
#include "core/integers.hpp"
#include "gpu/plan/derive.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/invariance.hpp"
#include "gpu/plan/schedule.hpp"
#include "gpu/plan/skew.hpp"

namespace fusemm::gpu {
namespace {

std::array<std::int64_t, 2> tile_counts(const TileList& list, const Config& config) {
  const auto [rows, columns] = list.extents(false);
  return {ceil_div(ceil_div(rows, *config.skew), (*config.tile)[0]), ceil_div(columns, (*config.tile)[1])};
}

void add(TileList& list, Candidate candidate) {
  candidate.config = overridden(candidate.config, list.pinned);
  if (std::ranges::find(list.candidates, candidate.config, &Candidate::config) == list.candidates.end())
    list.candidates.push_back(candidate);
}

void add_splits(TileList& list, Candidate candidate) {
  constexpr std::int64_t kFewWaves = 8;
  Config& config = candidate.config;
  const int sms = list.setting.sms();
  add(list, candidate);
  if (list.pinned.split_k || list.pinned.stream_k == true || *config.skew > 1 ||
      list.work.step.product->groups)
    return;
  if (list.setting.is_batch_invariant) {
    config.split_k = invariant_split(list.work, *list.loop);
    return add(list, candidate);
  }

  const auto [rows, columns] = tile_counts(list, config);
  const auto [down, across] = *config.cluster;
  const double blocks = static_cast<double>(list.work.step.batches * round_up(rows, down)) *
                        static_cast<double>(round_up(columns, across));
  const std::int64_t most = steps_of(list.work, (*config.tile)[2]) / kFewestStepsInAPart;
  const auto filling = static_cast<std::int64_t>(usable_sms(sms, down * across) / blocks);
  const std::int64_t area = std::int64_t{(*config.tile)[0]} * (*config.tile)[1];
  const bool shares_sms = !list.loop->uses_tma || area <= 64 * 64;
  const auto twice = static_cast<std::int64_t>(shares_sms ? 2 * sms / blocks : 0);
  const std::int64_t accurate =
      list.loop->uses_tensor_cores ? ceil_div(list.work.k(), longest_tensor_sum(list.work, list.setting)) : 1;
  for (const std::int64_t parts : {filling, filling / 2, twice, blocks < kFewWaves * sms ? accurate : 1}) {
    config.split_k = static_cast<int>(std::min({parts, most, std::int64_t{1024}}));
    if (config.split_k > 1) add(list, candidate);
  }
  if (list.loop->uses_tma && down * across == 1 && area <= 128 * 128 && !*config.pingpong) {
    const std::int64_t parts = std::min({filling, most, std::int64_t{tile::ClusterSlots::kMostParts}});
    // Clusters of other sizes may not fit into the groups of SMs.
    Candidate inside = candidate;
    inside.config.split_k = static_cast<int>(std::bit_floor<std::uint64_t>(parts));
    inside.config.split_in_cluster = true;
    if (parts > 1) add(list, inside);
  }
  if (area > list.loop->largest_streamed_tile || down * across > 2) return;
  config.split_k = 1;
  config.stream_k = true;
  const double waves = blocks / sms;
  if (most >= 4 && filling < 2 && waves < kFewWaves && std::ceil(waves) > 1.08 * waves) add(list, {config});
}

void add_clusters(TileList& list, Candidate candidate) {
  Config& config = candidate.config;
  add_splits(list, candidate);
  if (!list.loop->uses_tma || list.pinned.cluster || config.cluster != std::array{1, 1} ||
      list.setting.sms() < 2)
    return;
  const auto [rows, columns] = tile_counts(list, config);
  // Clusters of four leave some SMs idle, which only a few tiles with a long K can afford.
  constexpr std::int64_t kFewTiles = 32;
  if (rows % 2 == 0 && columns % 2 == 0 && rows * columns <= kFewTiles / list.work.step.batches &&
      list.work.k() > kLongestTensorSum / 2) {
    config.cluster = {2, 2};
    add_splits(list, candidate);
  }
  // Neighbours down the rows share the right operand, which is worth more the wider the tile is.
  const auto [height, width, k] = *config.tile;
  const bool goes_down =
      rows > 1 && (columns == 1 || (width == height ? rows % 2 == 0 || columns % 2 != 0 : width > height));
  for (const bool is_down : {goes_down, !goes_down}) {
    const std::int64_t along = is_down ? rows : columns;
    if (along < 2 || (is_down ? width : height) < 64) continue;
    config.cluster = is_down ? std::array{2, 1} : std::array{1, 2};
    add_splits(list, candidate);
    if (along % 2 == 0) return;
  }
}

}  // namespace

std::array<std::int64_t, 2> TileList::extents(bool swaps) const {
  const std::int64_t columns = work.step.columns * work.step.product->panels();
  const std::int64_t rows = work.typical(tile::GroupAxis::rows, work.step.rows);
  return swaps ? std::array{columns, rows} : std::array{rows, columns};
}

void TileList::offer(std::span<const TileChoice> tiles, int k, bool swaps) {
  const auto [rows, columns] = extents(swaps);
  for (const TileChoice& tile : tiles) {
    const bool is_large = tile.rows >= 2 * std::max<std::int64_t>(rows, 128) ||
                          tile.columns >= 2 * std::max<std::int64_t>(columns, 128);
    const bool is_small =
        (tile.rows < 64 && rows > 8 * tile.rows) || (tile.columns < 64 && columns > 8 * tile.columns);
    if (pinned != Config{} || !(is_large || is_small)) offer(tile, k, swaps);
  }
}

void TileList::offer(TileChoice tile, int k, bool swaps) {
  Config config{.mainloop = loop->choice,
                .tile = std::array{tile.rows, tile.columns, k},
                .cluster = tile.cluster,
                .split_k = 1,
                .stream_k = false,
                .pingpong = tile.pingpong,
                .swap_operands = swaps,
                .pack_a = false,
                .pack_b = false,
                .skew = 1,
                .split_in_cluster = false};
  if (tile.stages > 0 && !pinned.tile) config.stages = tile.stages;
  config = overridden(swaps ? with_axes_swapped(config) : config, pinned);
  if (std::ranges::find(offered, config) != offered.end()) return;
  offered.push_back(config);

  const bool packs_a = wants_pack(work, true, *loop, setting);
  const bool packs_b = wants_pack(work, false, *loop, setting);
  // Without its pack TMA rejects this tile, so it is listed once, for the report.
  (loop->uses_tma && (packs_a || packs_b) ? add : add_clusters)(*this, {config, tile.is_common});
  config.pack_a = packs_a;
  config.pack_b = packs_b;
  if (packs_a || packs_b) add_clusters(*this, {config, tile.is_common});
  if (!loop->uses_tma || swaps || pinned.skew || tile.rows * tile.columns < 128 * 128) return;
  for (const int classes : skew_choices(work)) {
    config.skew = classes;
    add_clusters(*this, {config, tile.is_common});
  }
}

std::vector<Candidate> list_candidates(const Work& work, const Config& pinned, const Setting& setting) {
  TileList list{work, pinned, setting};
  for (const MainLoop* loop : main_loops()) {
    list.loop = loop;
    if (!pinned.mainloop || pinned.mainloop == loop->choice) loop->list_tiles(list);
  }
  // Offer a tile anyway, so that a pinned loop is rejected with a reason.
  if (list.candidates.empty()) list.offer({128, 256}, 16, false);
  return std::move(list.candidates);
}

}  // namespace fusemm::gpu
