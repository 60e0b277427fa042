// Which block computes what. Split-K and stream-K are two settings of one rule.
#pragma once

#include "gpu/tile/divisor.hpp"
#include "gpu/tile/shape.hpp"
#include "gpu/tile/work_item.hpp"

namespace fusemm::tile {

/// Tiles are numbered through batches, then raster groups of rows, then the columns of a group. A cluster of
/// blocks counts as one worker, and its tiles as one tile. Batches that are `interleaved` count as one, and
/// take its rows of tiles in turn.
///
/// The K steps of the first `split_tiles` tiles, laid end to end, are cut into `shares` even runs. Workers
/// take the shares in turn, and then the remaining tiles whole.
struct TileSchedule {
  int workers = 1;
  int tiles = 1;
  int tile_columns = 1;
  int full_groups = 0;
  int split_tiles = 0;
  int shares = 0;
  Divisor k_steps;
  Divisor tiles_per_batch;
  Divisor tiles_per_group;
  Divisor group_height;
  Divisor last_group_height;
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
  /// What the workers take in turn: the shares, and the tiles that stay whole.
  [[nodiscard]] constexpr i64 turns() const { return i64{shares} + tiles - split_tiles; }
  /// Whether some shares run on from one tile into the next.
  [[nodiscard]] constexpr bool streams() const { return split_tiles > 0 && shares % split_tiles != 0; }
  /// Partial sums of tile t from share s go to slot s + t.
  [[nodiscard]] constexpr int slots() const { return shares + split_tiles; }
};

/// Where a tile leaves what it has reduced of its rows. The tiles of a sweep that one consumer takes share a
/// slot, so each but the first goes on from what lies there.
struct SweepSlot {
  int index = 0;
  bool goes_on = false;

  constexpr SweepSlot(const Shape& shape, const TileSchedule& schedule, int tile)
      : index(shape.sweeps ? tile % period(shape, schedule) : tile), goes_on(index != tile) {}

  static constexpr int period(const Shape& shape, const TileSchedule& schedule) {
    return schedule.tile_columns * shape.cluster_columns * shape.consumers;
  }
};

inline constexpr int kMostSegments = 8;
inline constexpr int kStepsBetweenMeetings = 256;

struct GroupGrid {
  int count = 0;
  int tiles_across = 1;  ///< Along the axis that the groups do not split.
};

struct Grid {
  i64 rows = 1;
  i64 columns = 1;
  /// With groups, its counts of tiles and steps are only what the planner expects.
  TileSchedule schedule;
  GroupGrid groups;
  int meetings = 0;     ///< Of a kernel that paces.
  int first_block = 0;  ///< In a kernel that siblings share.

  KSegment segments[kMostSegments];  ///< For a kernel that adds the parts of a split, K is their number.
};

/// One block's items, in order.
template <class Index>
class Scheduler {
 public:
  /// The shape is known at compile time, so a kernel spends no code or registers on a case that it cannot
  /// meet.
  constexpr Scheduler(const Shape& shape, const Grid& grid, u32 block)
      : shape_(shape),
        schedule_(grid.schedule),
        rows_(static_cast<Index>(grid.rows)),
        columns_(static_cast<Index>(grid.columns)),
        rank_(static_cast<int>(block % shape.cluster_size())),
        turn_(static_cast<int>(block / shape.cluster_size())) {}

  constexpr bool next(WorkItem<Index>& item) {
    if (is_done_) return false;
    is_done_ = !shape_.persists;
    const bool splits = shape_.split != Split::none;
    item = {};
    if (splits && turn_ < schedule_.shares) {
      take_from_share(item);
    } else {
      item.tile = splits ? turn_ - schedule_.shares + schedule_.split_tiles : turn_;
      if (item.tile >= schedule_.tiles) return false;
      item.end_step = static_cast<int>(schedule_.k_steps.value);
      if (!shape_.sweeps) turn_ += schedule_.workers;
    }
    locate(item);
    if (shape_.sweeps) sweep_on(item);
    return true;
  }

 private:
  constexpr void take_from_share(WorkItem<Index>& item) {
    const int steps = static_cast<int>(schedule_.k_steps.value);
    const int begin = larger(step_, schedule_.share_start(turn_));
    const int share_end = schedule_.share_start(turn_ + 1);
    item.tile = schedule_.k_steps.quotient(begin);
    const int tile_start = item.tile * steps;
    step_ = smaller(share_end, tile_start + steps);
    item.first_step = begin - tile_start;
    item.end_step = step_ - tile_start;

    const int first_share = schedule_.share_of(tile_start);
    item.part = turn_ - first_share;
    item.parts = schedule_.share_of(tile_start + steps - 1) - first_share + 1;
    item.first_slot = first_share + item.tile;
    if (step_ == share_end) turn_ += schedule_.workers;
  }

  /// Moves the item from the first tile of its sweep to the one that is due.
  constexpr void sweep_on(WorkItem<Index>& item) {
    const int stride = schedule_.tile_columns * shape_.cluster_columns;
    const int tile = item.columns.tile + step_++ * stride;
    item.columns = {tile, Index{tile} * shape_.map.columns.extent(), columns_};
    const int next_of_cluster = tile - rank_ / shape_.cluster_rows + stride;
    if (i64{next_of_cluster} * shape_.map.columns.extent() < columns_) return;
    step_ = 0;
    turn_ += schedule_.workers;
  }

  constexpr void locate(WorkItem<Index>& item) const {
    item.batch = schedule_.tiles_per_batch.quotient(item.tile);
    const int in_batch = schedule_.tiles_per_batch.remainder(item.tile);
    const int group = schedule_.tiles_per_group.quotient(in_batch);
    const int in_group = schedule_.tiles_per_group.remainder(in_batch);
    const Divisor height =
        group < schedule_.full_groups ? schedule_.group_height : schedule_.last_group_height;
    int column = height.quotient(in_group);
    int row = group * static_cast<int>(schedule_.group_height.value) + height.remainder(in_group);
    // Odd groups run backwards, and start on the columns that are still in the cache.
    if (group % 2 != 0) column = schedule_.tile_columns - 1 - column;
    if (shape_.interleaves) {
      const Divisor batches = schedule_.interleaved;
      item.batch = item.batch * static_cast<int>(batches.value) + batches.remainder(row);
      row = batches.quotient(row);
    }
    // A cluster may reach past the last tile.
    row = row * shape_.cluster_rows + rank_ % shape_.cluster_rows;
    column = column * shape_.cluster_columns + rank_ / shape_.cluster_rows;
    item.rows = {row, Index{row} * shape_.map.rows.extent(), rows_};
    item.columns = {column, Index{column} * shape_.map.columns.extent(), columns_};
  }

  const Shape& shape_;
  const TileSchedule& schedule_;
  Index rows_;
  Index columns_;
  int rank_;  ///< In its cluster.
  int turn_;
  int step_ = 0;
  bool is_done_ = false;
};

}  // namespace fusemm::tile
