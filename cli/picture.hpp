// The SVG that `explain` draws.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"

namespace fusemm::cli {

/// Who computes each tile of one step's first batch.
struct TileMap {
  struct Portion {
    std::int64_t row = 0;
    std::int64_t column = 0;
    int core = 0;
    int part = 0;  ///< Among those that split the tile's K.
    int parts = 1;
  };

  /// Tiles past this many rows or columns are left out.
  static constexpr std::int64_t kMostTiles = 64;

  std::string title;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<Portion> portions;

  void add(const Portion& portion) {
    if (portion.row < std::min(rows, kMostTiles) && portion.column < std::min(columns, kMostTiles))
      portions.push_back(portion);
  }
};

std::string draw(const ir::Graph& graph, const std::vector<TileMap>& maps);

/// Whether draw() made these contents.
bool is_drawn(std::string_view contents);

}  // namespace fusemm::cli
