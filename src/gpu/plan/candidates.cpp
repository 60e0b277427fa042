#include "gpu/plan/candidates.hpp"

#include <bit>
#include <cmath>
#include <span>

#include "core/config_fields.hpp"
#include "core/integers.hpp"
#include "gpu/plan/decoding.hpp"
#include "gpu/plan/derive.hpp"
#include "gpu/plan/schedule.hpp"
#include "gpu/plan/skew.hpp"
#include "gpu/plan/tma.hpp"
#include "gpu/plan/work.hpp"

namespace fusemm::gpu {
namespace {

/// Rows and columns are the kernel's.
struct TileChoice {
  int rows;
  int columns;
  bool pingpong = false;
  bool is_common = false;
  int stages = 0;  ///< 0: as many as fit.
};

constexpr TileChoice kWgmmaTiles[] = {{128, 256, false, true},
                                      {128, 128, true, true},
                                      {128, 128, false, true},
                                      {64, 64, false, true},
                                      {64, 16, false, true},
                                      {256, 128},
                                      {192, 192},
                                      {256, 192},
                                      {128, 192},
                                      {128, 192, true, true},
                                      {192, 128, true},
                                      {64, 256, true},
                                      {64, 128, true},
                                      {128, 64},
                                      {64, 128},
                                      {64, 256},
                                      {128, 32},
                                      {64, 32},
                                      {128, 16},
                                      {256, 64},
                                      {256, 16},
                                      {64, 128, false, false, 4}};
constexpr TileChoice kDecodingTiles[] = {{128, 128, false, true},
                                         {128, 16, false, true},
                                         {128, 64, false, true},
                                         {256, 16},
                                         {256, 8},
                                         {64, 16},
                                         {192, 16},
                                         {256, 32},
                                         {128, 32},
                                         {256, 64},
                                         {192, 64},
                                         {64, 64},
                                         {192, 96},
                                         {128, 160},
                                         {128, 192},
                                         {192, 192},
                                         {256, 128},
                                         {128, 256}};
constexpr TileChoice kDecodingMmaTiles[] = {{128, 16, false, true}, {64, 16}, {128, 64}, {128, 128}};
constexpr TileChoice kF64Tiles[] = {{128, 64}, {128, 128}, {64, 64, false, true}, {32, 32}};
constexpr TileChoice kInt8Tiles[] = {{128, 256}, {128, 128}, {64, 64, false, true}, {16, 64}, {64, 256}};
constexpr TileChoice kSimtTiles[] = {{128, 256}, {128, 128}, {64, 64, false, true}, {32, 64}, {64, 128},
                                     {16, 64},   {16, 256}};

class Lister {
 public:
  Lister(const Work& work, const Config& pinned, const Setting& setting)
      : work_(work), pinned_(pinned), setting_(setting), dtype_(work.dtype()) {
    for (const Codes* codes : {&work.left_codes, &work.right_codes}) {
      if (codes->is_decoded()) decoded_ = codes;
    }
  }

  std::vector<Candidate> list() {
    for (const Mainloop loop : {Mainloop::wgmma, Mainloop::mma, Mainloop::gemv, Mainloop::simt}) {
      if (pinned_.mainloop.value_or(loop) != loop) continue;
      if (loop == Mainloop::gemv) {
        add_gemv_tile();
      } else if (loop == Mainloop::simt) {
        // The largest tile's loop would otherwise outgrow the instruction cache.
        add_tiles(loop, std::span(kSimtTiles).first(1), 8, false);
        add_tiles(loop, std::span(kSimtTiles).subspan(1), dtype_ == DType::f64 ? 8 : 16, false);
      } else if (decoded_ != nullptr) {
        add_tiles(loop,
                  loop == Mainloop::wgmma ? std::span<const TileChoice>(kDecodingTiles) : kDecodingMmaTiles,
                  kDecodedDepth, decoded_ == &work_.right_codes);
      } else if (loop == Mainloop::wgmma) {
        add_wgmma_tiles();
      } else {
        add_mma_tiles();
      }
    }
    // A pinned main loop that has no tiles here is still owed a reason.
    if (listed_.empty()) add_tile(Mainloop::simt, kSimtTiles[0], 16, false);
    return std::move(listed_);
  }

 private:
  /// Along the kernel's rows and columns, over all panels.
  [[nodiscard]] std::array<std::int64_t, 2> extents(bool swaps) const {
    const std::int64_t columns = work_.step.columns * panels_of(work_);
    return swaps ? std::array{columns, work_.step.rows} : std::array{work_.step.rows, columns};
  }

  [[nodiscard]] bool uses_tensor_cores() const {
    return dtype_ != DType::f32 || setting_.precision == Precision::tf32;
  }

  void add_wgmma_tiles() {
    constexpr std::int64_t kFewRows = 256;
    const auto depth = static_cast<int>(tile::kLineBytes / bytes_of(dtype_));
    if (!setting_.gpu.has_wgmma() || !uses_tensor_cores() || dtype_ == DType::f64) {
      return add_tile(Mainloop::wgmma, kWgmmaTiles[0], depth, false);
    }
    for (const bool swaps : {false, true}) {
      if (pinned_.swap_operands.value_or(swaps) != swaps) continue;
      if (!swaps || work_.step.rows <= kFewRows || pinned_.swap_operands)
        add_tiles(Mainloop::wgmma, kWgmmaTiles, depth, swaps);
      for (const int rows : {128, 192, 256})
        add_tile(Mainloop::wgmma, filling_tile(rows, swaps), depth, swaps);
    }
  }

  /// The width at which the last wave of tiles wastes least.
  [[nodiscard]] TileChoice filling_tile(int rows, bool swaps) const {
    constexpr int kTileOverhead = 48;
    const auto [height, width] = extents(swaps);
    const auto time = [&, row_tiles = ceil_div(height, rows), all = width](int columns) {
      const double tiles =
          static_cast<double>(work_.step.batches * row_tiles) * static_cast<double>(ceil_div(all, columns));
      return std::ceil(tiles / setting_.sms()) * (columns + kTileOverhead);
    };
    TileChoice best{rows, rows == 128 ? 256 : 192};
    for (int columns = best.columns; columns >= 64; columns -= 16) {
      if (time(columns) < time(best.columns)) best.columns = columns;
    }
    return best;
  }

  void add_mma_tiles() {
    if (dtype_ == DType::f64) return add_tiles(Mainloop::mma, kF64Tiles, 16, false);
    if (dtype_ == DType::i8) return add_tiles(Mainloop::mma, kInt8Tiles, 128, false);
    if (bytes_of(dtype_) == 1 || !uses_tensor_cores())
      return add_tile(Mainloop::mma, kF64Tiles[0], 32, false);
    const int depth = dtype_ == DType::f32 ? 32 : 64;
    const TileChoice tiles[] = {{128, 256}, {256, 128}, {128, 128}, {64, 128}, {64, 64, false, true},
                                {32, 64},   {16, 64},   {64, 256},  {128, 32}};
    add_tiles(Mainloop::mma, tiles, depth, false);
    add_tiles(Mainloop::mma, std::span(tiles).first(3), depth / 2, false);
  }

  void add_gemv_tile() {
    constexpr std::int64_t kMostColumns = 8;
    const bool swaps = pinned_.swap_operands.value_or(
        decoded_ != nullptr ? decoded_ == &work_.right_codes
                            : work_.step.rows < work_.step.columns || panels_of(work_) > 1);
    const std::int64_t columns = extents(swaps)[1];
    if (columns > 2 * kMostColumns && !pinned_.mainloop) return;
    const Panels streamed = swaps ? work_.right : work_.left;
    const int codes_in_a_byte = decoded_ != nullptr ? 8 / tile::Decoding{decoded_->code}.code_bits() : 1;
    const int vector = operand_vector(streamed, setting_.memory, Tail::whole) * codes_in_a_byte;
    const auto width = static_cast<int>(
        std::bit_ceil<std::uint64_t>(std::min(columns, decoded_ != nullptr ? 2 : kMostColumns)));
    const TileChoice tile{tile::kWarpSize * static_cast<int>(streamed.size()), width, false,
                          columns == 1 && decoded_ == nullptr};
    add_tile(Mainloop::gemv, tile, tile::kWarpSize * vector, swaps);
  }

  /// Leaves out tiles that are twice as large as the problem, or far too small for it.
  void add_tiles(Mainloop loop, std::span<const TileChoice> tiles, int depth, bool swaps) {
    const auto [rows, columns] = extents(swaps);
    const bool is_pinned = pinned_ != Config{};
    for (const TileChoice& tile : tiles) {
      const bool is_large = tile.rows >= 2 * std::max<std::int64_t>(rows, 128) ||
                            tile.columns >= 2 * std::max<std::int64_t>(columns, 128);
      const bool is_small =
          (tile.rows < 64 && rows > 8 * tile.rows) || (tile.columns < 64 && columns > 8 * tile.columns);
      if (is_pinned || !(is_large || is_small)) add_tile(loop, tile, depth, swaps);
    }
  }

  void add_tile(Mainloop loop, TileChoice tile, int depth, bool swaps) {
    Config config{.mainloop = loop,
                  .tile = std::array{tile.rows, tile.columns, depth},
                  .cluster = std::array{1, 1},
                  .split_k = 1,
                  .stream_k = false,
                  .pingpong = tile.pingpong,
                  .swap_operands = swaps,
                  .pack_a = false,
                  .pack_b = false,
                  .skew = 1};
    if (tile.stages > 0) config.stages = tile.stages;
    config = overridden(swaps ? with_axes_swapped(config) : config, pinned_);
    if (std::find(tiles_.begin(), tiles_.end(), config) != tiles_.end()) return;
    tiles_.push_back(config);

    const bool packs_a = decoded_ != &work_.left_codes && wants_pack(work_.left, work_.step.rows, loop);
    const bool packs_b = decoded_ != &work_.right_codes && wants_pack(work_.right, work_.step.columns, loop);
    if (loop == Mainloop::wgmma && (packs_a || packs_b)) {
      add({config, tile.is_common});
    } else {
      add_clusters({config, tile.is_common});
    }
    config.pack_a = packs_a;
    config.pack_b = packs_b;
    if (packs_a || packs_b) add_clusters({config, tile.is_common});
    if (loop != Mainloop::wgmma || swaps || pinned_.skew || tile.rows * tile.columns < 128 * 128) return;
    for (const int classes : skew_choices(work_)) {
      config.skew = classes;
      add_clusters({config, tile.is_common});
    }
  }

  [[nodiscard]] bool wants_pack(Panels operand, std::int64_t rows, Mainloop loop) const {
    if (loop == Mainloop::gemv || loop == Mainloop::simt || !uses_tensor_cores()) return false;
    const bool transposed = is_transposed(operand.front().map);
    if (loop == Mainloop::mma) {
      return (transposed && dtype_ == DType::i8) ||
             operand_vector(operand, setting_.memory, Tail::partial) * bytes_of(dtype_) < 8;
    }
    const Box box{transposed ? tile::BoxCut::kSlabRows : 8,
                  static_cast<int>(tile::kLineBytes / bytes_of(dtype_))};
    const bool suits_transposed = bytes_of(dtype_) == 2 && rows >= tile::BoxCut::kSlabRows;
    return (transposed && !suits_transposed) || !tma_obstacle(operand, setting_.memory, box).empty();
  }

  [[nodiscard]] std::array<std::int64_t, 2> tile_counts(const Config& config) const {
    const auto [rows, columns] = extents(false);
    return {ceil_div(ceil_div(rows, *config.skew), (*config.tile)[0]), ceil_div(columns, (*config.tile)[1])};
  }

  void add_clusters(Candidate candidate) {
    Config& config = candidate.config;
    add_splits(candidate);
    if (config.mainloop != Mainloop::wgmma || pinned_.cluster || setting_.sms() < 2) return;
    const auto [rows, columns] = tile_counts(config);
    // Clusters of four leave some SMs idle, which only a few tiles with a long K can afford.
    constexpr std::int64_t kFewTiles = 32;
    if (rows % 2 == 0 && columns % 2 == 0 && rows * columns <= kFewTiles / work_.step.batches &&
        work_.depth > kLongestTensorSum / 2) {
      config.cluster = {2, 2};
      add_splits(candidate);
    }
    // Neighbours down the rows share the right operand, which is worth more the wider the tile is.
    const auto [height, width, depth] = *config.tile;
    const bool goes_down =
        rows > 1 && (columns == 1 || (width == height ? rows % 2 == 0 || columns % 2 != 0 : width > height));
    for (const bool is_down : {goes_down, !goes_down}) {
      const std::int64_t along = is_down ? rows : columns;
      if (along < 2 || (is_down ? width : height) < 64) continue;
      config.cluster = is_down ? std::array{2, 1} : std::array{1, 2};
      add_splits(candidate);
      if (along % 2 == 0) return;
    }
  }

  void add_splits(Candidate candidate) {
    constexpr std::int64_t kFewWaves = 8;
    Config& config = candidate.config;
    add(candidate);
    if (pinned_.split_k || pinned_.stream_k == true || *config.skew > 1) return;
    const auto [rows, columns] = tile_counts(config);
    const auto [down, across] = *config.cluster;
    const double blocks = static_cast<double>(work_.step.batches * round_up(rows, down)) *
                          static_cast<double>(round_up(columns, across));
    const std::int64_t most = ceil_div(work_.depth, (*config.tile)[2]) / kFewestStepsInAPart;
    const auto filling = static_cast<std::int64_t>(usable_sms(setting_.sms(), down * across) / blocks);
    const std::int64_t area = std::int64_t{(*config.tile)[0]} * (*config.tile)[1];
    const bool shares_sms = config.mainloop != Mainloop::wgmma || area <= 64 * 64;
    const auto twice = static_cast<std::int64_t>(shares_sms ? 2 * setting_.sms() / blocks : 0);
    const std::int64_t accurate =
        config.mainloop <= Mainloop::mma ? ceil_div(work_.depth, kLongestTensorSum) : 1;
    for (const std::int64_t parts :
         {filling, filling / 2, twice, blocks < kFewWaves * setting_.sms() ? accurate : 1}) {
      config.split_k = static_cast<int>(std::min({parts, most, std::int64_t{1024}}));
      if (config.split_k > 1) add(candidate);
    }
    // Beside the sums of a large tile, the mma loop has no registers left for its place in the stream.
    if (config.mainloop == Mainloop::mma && area >= 128 * 128) return;
    config.split_k = 1;
    config.stream_k = true;
    const double waves = blocks / setting_.sms();
    if (most >= 4 && filling < 2 && waves < kFewWaves && std::ceil(waves) > 1.08 * waves) add({config});
  }

  void add(Candidate candidate) {
    candidate.config = overridden(candidate.config, pinned_);
    const auto is_same = [&](const Candidate& other) { return other.config == candidate.config; };
    if (std::none_of(listed_.begin(), listed_.end(), is_same)) listed_.push_back(candidate);
  }

  const Work& work_;
  const Config& pinned_;
  const Setting& setting_;
  DType dtype_;
  const Codes* decoded_ = nullptr;
  std::vector<Config> tiles_;
  std::vector<Candidate> listed_;
};

}  // namespace

Config overridden(Config config, const Config& pinned) {
  for_each_config_field([&](std::string_view, auto member) {
    if (pinned.*member) config.*member = pinned.*member;
  });
  return config;
}

std::vector<Candidate> list_candidates(const Work& work, const Config& pinned, const Setting& setting) {
  return Lister(work, pinned, setting).list();
}

}  // namespace fusemm::gpu
