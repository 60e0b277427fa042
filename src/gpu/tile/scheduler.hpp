// Which block computes what. Split-K and stream-K are two settings of one rule.
#pragma once

#include "gpu/tile/divisor.hpp"

namespace fusemm::tile {

/// Tiles are numbered through batches, then bands, then the columns of a band. A cluster of blocks counts as
/// one worker, and its tiles as one tile. Batches that are `interleaved` count as one, and take its rows of
/// tiles in turn.
///
/// The K steps of the first `split_tiles` tiles, laid end to end, are cut into `shares` even runs. Workers
/// take the shares in turn, and then the remaining tiles whole.
struct Schedule {
  int workers = 1;
  int tiles = 1;
  int tile_columns = 1;
  int full_bands = 0;
  int split_tiles = 0;
  int shares = 0;
  Divisor k_steps;
  Divisor tiles_per_batch;
  Divisor tiles_per_band;
  Divisor band_height;
  Divisor last_band_height;
  Divisor interleaved;
  /// A share is share_numerator / share_denominator steps long: at least 1.
  Divisor share_numerator;
  Divisor share_denominator;

  [[nodiscard]] constexpr int share_start(int share) const {
    return share_denominator.quotient(share * static_cast<int>(share_numerator.value));
  }
  [[nodiscard]] constexpr int share_of(int step) const {
    return share_numerator.quotient((step + 1) * static_cast<int>(share_denominator.value) - 1);
  }
  /// Partial sums of tile t from share s go to slot s + t.
  [[nodiscard]] constexpr int slots() const { return shares + split_tiles; }
};

struct WorkItem {
  int tile = 0;
  int batch = 0;
  int tile_row = 0;
  int tile_column = 0;
  int k_begin = 0;  ///< In steps.
  int k_end = 0;
  int part = 0;  ///< Among the items that share the tile, in the order of K.
  int parts = 1;
  int first_slot = 0;  ///< Part p's partial sums are in slot first_slot + p.
};

/// One worker's items, in order.
class Scheduler {
 public:
  /// The flags are known at compile time, so that a kernel spends no code or registers on a case that it
  /// cannot meet.
  constexpr Scheduler(const Schedule& schedule, int worker, bool splits, bool persists, bool interleaves)
      : schedule_(schedule), turn_(worker), splits_(splits), persists_(persists), interleaves_(interleaves) {}

  constexpr bool next(WorkItem& item) {
    if (is_done_) return false;
    is_done_ = !persists_;
    item = {};
    if (splits_ && turn_ < schedule_.shares) {
      take_from_share(item);
    } else {
      item.tile = splits_ ? turn_ - schedule_.shares + schedule_.split_tiles : turn_;
      if (item.tile >= schedule_.tiles) return false;
      item.k_end = static_cast<int>(schedule_.k_steps.value);
      turn_ += schedule_.workers;
    }
    locate(item);
    return true;
  }

 private:
  constexpr void take_from_share(WorkItem& item) {
    const int steps = static_cast<int>(schedule_.k_steps.value);
    const int begin = larger(step_, schedule_.share_start(turn_));
    const int share_end = schedule_.share_start(turn_ + 1);
    item.tile = schedule_.k_steps.quotient(begin);
    const int tile_start = item.tile * steps;
    step_ = smaller(share_end, tile_start + steps);
    item.k_begin = begin - tile_start;
    item.k_end = step_ - tile_start;

    const int first_share = schedule_.share_of(tile_start);
    item.part = turn_ - first_share;
    item.parts = schedule_.share_of(tile_start + steps - 1) - first_share + 1;
    item.first_slot = first_share + item.tile;
    if (step_ == share_end) turn_ += schedule_.workers;
  }

  constexpr void locate(WorkItem& item) const {
    item.batch = schedule_.tiles_per_batch.quotient(item.tile);
    const int in_batch = schedule_.tiles_per_batch.remainder(item.tile);
    const int band = schedule_.tiles_per_band.quotient(in_batch);
    const int in_band = schedule_.tiles_per_band.remainder(in_batch);
    const Divisor height = band < schedule_.full_bands ? schedule_.band_height : schedule_.last_band_height;
    const int column = height.quotient(in_band);
    item.tile_row = band * static_cast<int>(schedule_.band_height.value) + height.remainder(in_band);
    // Odd bands run backwards, and start on the columns that are still in the cache.
    item.tile_column = band % 2 == 0 ? column : schedule_.tile_columns - 1 - column;
    if (!interleaves_) return;
    const Divisor batches = schedule_.interleaved;
    item.batch = item.batch * static_cast<int>(batches.value) + batches.remainder(item.tile_row);
    item.tile_row = batches.quotient(item.tile_row);
  }

  const Schedule& schedule_;
  int turn_;
  int step_ = 0;
  bool splits_;
  bool persists_;
  bool interleaves_;
  bool is_done_ = false;
};

}  // namespace fusemm::tile
