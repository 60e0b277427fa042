// Which block computes what, when only the device knows the sizes of the groups.
#pragma once

#include "gpu/tile/scheduler.hpp"

namespace fusemm::tile {

/// How far a block has come among the groups.
template <class Index>
struct GroupCursor {
  int turn;  ///< The next tile, counted from the group's first.
  int group = -1;
  Index start = 0;
  Index end = 0;
};

/// Groups of rows or of columns. Their tiles are numbered group after group, so uneven groups share out
/// evenly and an empty one has none. A block takes its tiles in rising order, so it never turns back. What
/// lies past the last end is one more group, with no steps.
///
/// ends(group, least) gives a group's end, which it has checked to lie from `least` to the extent.
/// ends.skip() may move the cursor past groups faster than the loop in next() would.
template <class Index, class Ends>
class GroupScheduler {
 public:
  constexpr GroupScheduler(const Shape& shape, const Grid& grid, u32 block, Ends ends)
      : shape_(shape),
        grid_(grid),
        ends_(ends),
        rank_(static_cast<int>(block % shape.cluster_size())),
        at_{static_cast<int>(block / shape.cluster_size())} {}

  constexpr bool next(WorkItem<Index>& item) {
    const bool splits_rows = shape_.groups == GroupAxis::rows;
    const int across = grid_.groups.tiles_across;
    for (; at_.turn >= tiles_along() * across; open(splits_rows ? grid_.rows : grid_.columns)) {
      if (at_.group == grid_.groups.count) return false;
      at_.turn -= tiles_along() * across;
      ends_.skip(at_, tile_length(), across);
    }
    // Within a group, raster groups run as in Scheduler.
    const int most = static_cast<int>(grid_.schedule.group_height.value);
    const int raster = grid_.schedule.tiles_per_group.quotient(at_.turn);
    const u32 within = grid_.schedule.tiles_per_group.remainder(at_.turn);
    const u32 height = smaller(most, tiles_along() - raster * most);
    const int along = raster * most + static_cast<int>(within % height);
    const int other = static_cast<int>(within / height);
    const int row = (splits_rows ? along : other) * shape_.cluster_rows + rank_ % shape_.cluster_rows;
    const int column = (splits_rows ? other : along) * shape_.cluster_columns + rank_ / shape_.cluster_rows;
    item = {};
    item.batch = at_.group;
    item.rows = {row, Index{row} * shape_.map.rows.extent(), static_cast<Index>(grid_.rows)};
    item.columns = {column, Index{column} * shape_.map.columns.extent(), static_cast<Index>(grid_.columns)};
    Span<Index>& ragged = splits_rows ? item.rows : item.columns;
    ragged = {ragged.tile, at_.start + ragged.first, at_.end};
    item.end_step = at_.group < grid_.groups.count ? static_cast<int>(grid_.schedule.k_steps.value) : 0;
    at_.turn += grid_.schedule.workers;
    return true;
  }

 private:
  [[nodiscard]] constexpr Index tile_length() const {
    return shape_.groups == GroupAxis::rows ? shape_.map.rows.extent() * shape_.cluster_rows
                                            : shape_.map.columns.extent() * shape_.cluster_columns;
  }

  [[nodiscard]] constexpr int tiles_along() const {
    return static_cast<int>((at_.end - at_.start + tile_length() - 1) / tile_length());
  }

  constexpr void open(i64 extent) {
    at_.start = at_.end;
    at_.end = static_cast<Index>(++at_.group < grid_.groups.count ? ends_(at_.group, at_.start) : extent);
  }

  const Shape& shape_;
  const Grid& grid_;
  Ends ends_;
  int rank_;
  GroupCursor<Index> at_;
};

/// Groups of K. Each group is a batch, and its items get that group's range of K.
template <class Index, class Ends>
class RangeScheduler {
 public:
  constexpr RangeScheduler(const Shape& shape, const Grid& grid, u32 block, Ends ends)
      : tiles_(shape, grid, block), tile_k_(shape.tile_k), ends_(ends) {}

  constexpr bool next(WorkItem<Index>& item) {
    if (!tiles_.next(item)) return false;
    item.first_k = item.batch > 0 ? static_cast<Index>(ends_(item.batch - 1, 0)) : 0;
    item.k = static_cast<Index>(ends_(item.batch, item.first_k)) - item.first_k;
    item.end_step = static_cast<int>((item.k + tile_k_ - 1) / tile_k_);
    return true;
  }

 private:
  Scheduler<Index> tiles_;
  int tile_k_;
  Ends ends_;
};

}  // namespace fusemm::tile
