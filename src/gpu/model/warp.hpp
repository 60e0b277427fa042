// The elements of a tile that one warp owns, which are the unit of the epilogue.
#pragma once

#include <array>
#include <vector>

#include "gpu/model/parameters.hpp"

namespace fusemm::model {

/// A warp's rows or columns, subtile after subtile, as far as they are inside the problem.
class WarpAxis {
 public:
  void reset(const tile::AxisMap& map, int warp, std::int64_t first, std::int64_t inside) {
    first_ = first;
    starts_.clear();
    for (int block = 0; block < map.blocks; ++block) starts_.push_back(map.span_start(warp, block));
    positions_.assign(static_cast<std::size_t>(map.blocks) * map.span(), 0);
    std::size_t count = 0;
    for (int lane = 0; lane < map.lanes; ++lane) {
      for (int index = 0; index < map.per_thread(); ++index) {
        const int position = map.position({warp, lane}, index);
        positions_[index / map.per_block() * map.span() + map.within_span(lane, index % map.per_block())] =
            position;
        count += position < inside ? 1 : 0;
      }
    }
    positions_.resize(count);
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(positions_); }
  [[nodiscard]] int in_tile(std::int64_t index) const { return positions_[index]; }
  /// In the problem.
  [[nodiscard]] std::int64_t operator[](std::int64_t index) const { return first_ + positions_[index]; }
  [[nodiscard]] std::int64_t block_start(int block) const { return first_ + starts_[block]; }

 private:
  std::int64_t first_ = 0;
  std::vector<int> starts_;
  std::vector<int> positions_;
};

/// Its cluster, its block's rank and its index.
using WarpName = std::array<int, 3>;

/// A Plane holds one value for each crossing of its rows and columns.
struct Warp {
  ThreadBlock* block = nullptr;
  int cluster = 0;
  int rank = 0;
  int index = 0;   ///< Among all the block's warps that run epilogues.
  int across = 1;  ///< How many warps, side by side, are replayed as this one.
  tile::ThreadCoord coord;
  int batch = 0;
  WarpAxis rows;
  WarpAxis columns;

  [[nodiscard]] WarpName name() const { return {cluster, rank, index}; }
};

}  // namespace fusemm::model
