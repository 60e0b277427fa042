#include "gpu/loops/wgmma/tiles.hpp"

#include <cmath>

#include "core/integers.hpp"
#include "gpu/plan/cost.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"

namespace fusemm::gpu {
namespace {

// clang-format off
constexpr TileChoice kWgmmaTiles[] = {
    {128, 256, false, true}, {128, 128, true, true}, {128, 128, false, true}, {64, 64, false, true},
    {64, 16, false, true}, {256, 128}, {192, 192}, {256, 192}, {128, 192}, {128, 192, true, true},
    {192, 128, true}, {64, 256, true}, {64, 128, true}, {128, 64}, {64, 128}, {64, 256}, {128, 32}, {64, 32},
    {128, 16}, {256, 64}, {256, 16}, {64, 128, false, false, 4}};
constexpr TileChoice kDecodingTiles[] = {
    {128, 128, false, true}, {128, 16, false, true}, {128, 64, false, true}, {256, 16}, {256, 8}, {64, 16},
    {192, 16}, {256, 32}, {128, 32}, {256, 64}, {192, 64}, {64, 64}, {192, 96}, {128, 160}, {128, 192},
    {192, 192}, {256, 128}, {128, 256}};
// clang-format on

/// Tiles of one height, whose width is chosen for each problem.
struct TileFamily {
  int rows;
  int widest;
  bool pingpong = false;
};
constexpr TileFamily kTileFamilies[] = {{64, 256}, {128, 256}, {128, 208, true}, {192, 192}, {256, 208}};

using Cluster = std::array<int, 2>;
constexpr Cluster kAlone{1, 1};
constexpr Cluster kClusters[] = {{2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

/// Offers tiles whose last wave leaves few SMs idle.
class FillingTiles {
 public:
  FillingTiles(TileList& list, int k, bool swaps)
      : list_(list),
        k_(k),
        swaps_(swaps),
        extents_(list.extents(swaps)),
        is_transposed_(is_transposed((swaps ? list.work.first().left : list.work.first().right).map())) {}

  void offer(TileFamily family) const {
    if (family.rows >= 2 * extents_[0]) return;
    // Narrow slabs load slowly, and narrow subtiles store slowly.
    for (const int unit : {16, 32, 64}) offer(filling_tile(family, unit, kAlone), kAlone);
    for (const Cluster cluster : kClusters)
      offer(filling_tile(family, is_transposed_ ? 32 : std::max(16, 8 * cluster[0]), cluster), cluster);
  }

 private:
  [[nodiscard]] double waves(TileChoice tile, Cluster cluster) const {
    const int size = cluster[0] * cluster[1];
    const double clusters = real(list_.work.step.batches * ceil_div(extents_[0], tile.rows * cluster[0])) *
                            real(ceil_div(extents_[1], tile.columns * cluster[1]));
    return std::ceil(clusters / std::max(usable_sms(list_.setting.sms(), size) / size, 1));
  }

  /// Of the widths that `unit` divides, the one that wastes least.
  [[nodiscard]] TileChoice filling_tile(TileFamily family, int unit, Cluster cluster) const {
    constexpr int kTileOverhead = 48;
    const auto time = [&](int columns) {
      return waves({family.rows, columns}, cluster) * (columns + kTileOverhead);
    };
    const std::int64_t narrowest = std::clamp<std::int64_t>(extents_[1], 1, family.rows / 4);
    TileChoice best{family.rows, family.widest / unit * unit, family.pingpong};
    for (int columns = best.columns; columns >= narrowest; columns -= unit) {
      if (time(columns) < time(best.columns)) best.columns = columns;
    }
    return best;
  }

  /// Clusters of four leave SMs idle, which only a single wave can afford. Ping-pong needs a second wave.
  [[nodiscard]] bool suits(TileChoice tile, Cluster cluster) const {
    if (extents_[0] <= (cluster[0] - 1) * tile.rows || extents_[1] <= (cluster[1] - 1) * tile.columns)
      return false;
    return waves(tile, cluster) > 1 ? cluster[0] * cluster[1] <= 2 : !tile.pingpong;
  }

  void offer(TileChoice tile, Cluster cluster) const {
    constexpr int kLinesInHalf = 768;
    constexpr int kMostStages = 16;
    if (!suits(tile, cluster)) return;
    tile.cluster = cluster;
    list_.offer(tile, k_, swaps_);
    if (tile.rows > kWarpgroupRows || tile.columns > 2 * kWarpgroupRows) return;
    // In decoding, the next kernel is another layer's, and its early start is worth more than stages.
    if (tile.columns <= kWarpgroupRows && std::min(extents_[0], extents_[1]) <= kWarpgroupRows) return;
    // A small tile may take all of the shared memory, or half, so that the next kernel can start beside it.
    const int stages_in_half = kLinesInHalf / (tile.rows + tile.columns);
    tile.stages = tile.columns > kWarpgroupRows ? stages_in_half : std::min(2 * stages_in_half, kMostStages);
    list_.offer(tile, k_, swaps_);
  }

  TileList& list_;
  int k_;
  bool swaps_;
  std::array<std::int64_t, 2> extents_;
  bool is_transposed_;  ///< The kernel's right operand.
};

/// Whether the epilogue loses next to nothing by a swap of the operands.
bool transposes_cheaply(const lower::Step& step) {
  const auto is_vector = [](const lower::Access& load) {
    return lower::is_broadcast(load.map.row) || lower::is_broadcast(load.map.column);
  };
  const auto suits = [](const lower::Store& store) {
    return bytes_of(store.target.dtype) == 2 || is_transposed(store.target.map);
  };
  return std::ranges::all_of(step.loads, is_vector) && std::ranges::all_of(step.stores, suits);
}

}  // namespace

void list_wgmma_tiles(TileList& list) {
  constexpr std::int64_t kFewRows = 256;
  if (list.decodes()) return list.offer(kDecodingTiles, kDecodedK, list.swaps_codes());
  const int k = line_k(list.work.dtype());
  if (!list.setting.gpu.has_wgmma() || !allows_tensor_cores(list.work, list.setting) ||
      list.work.dtype() == DType::f64)
    return list.offer(kWgmmaTiles[0], k, false);
  const std::optional<bool>& pinned = list.pinned.swap_operands;
  for (const bool swaps : {false, true}) {
    if (pinned.value_or(swaps) != swaps) continue;
    const bool is_natural = !swaps || list.extents(false)[0] <= kFewRows || pinned;
    if (is_natural) list.offer(kWgmmaTiles, k, swaps);
    if (list.work.ragged() != RaggedAxis::none || !(is_natural || transposes_cheaply(list.work.step)))
      continue;
    const FillingTiles filling(list, k, swaps);
    for (const TileFamily& family : kTileFamilies) filling.offer(family);
  }
}

}  // namespace fusemm::gpu
