// The tile catalogue of the mma loop.
#include <span>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/options.hpp"

namespace fusemm {
namespace {

struct CatalogEntry {
  std::array<int, 3> tile;
  int warp_rows;
  int warp_columns;
  int stages;
  int level;
};

constexpr CatalogEntry kHalfCatalog[] = {
    {{16, 128, 64}, 16, 32, 2, 2},   {{32, 128, 64}, 32, 32, 2, 2},   {{64, 128, 64}, 64, 64, 2, 2},
    {{128, 128, 64}, 64, 64, 2, 2},  {{128, 128, 64}, 128, 32, 2, 2}, {{128, 256, 64}, 64, 64, 2, 2},
    {{256, 128, 64}, 64, 64, 2, 1},  {{16, 128, 64}, 16, 32, 3, 3},   {{32, 128, 64}, 32, 32, 3, 2},
    {{64, 128, 64}, 32, 64, 3, 1},   {{64, 128, 64}, 64, 64, 3, 1},   {{64, 256, 64}, 64, 64, 3, 3},
    {{128, 64, 64}, 64, 32, 3, 1},   {{128, 128, 32}, 64, 64, 3, 1},  {{128, 128, 64}, 64, 64, 3, 1},
    {{128, 128, 64}, 128, 32, 3, 2}, {{128, 256, 32}, 64, 64, 3, 2},  {{128, 256, 64}, 64, 64, 3, 2},
    {{256, 64, 32}, 64, 64, 3, 1},   {{256, 64, 64}, 64, 64, 3, 1},   {{256, 128, 32}, 64, 64, 3, 1},
    {{256, 128, 64}, 64, 64, 3, 1},  {{16, 128, 64}, 16, 32, 4, 3},   {{32, 128, 64}, 32, 32, 4, 2},
    {{64, 128, 64}, 64, 64, 4, 2},   {{64, 256, 32}, 64, 64, 4, 2},   {{64, 256, 64}, 64, 64, 4, 3},
    {{128, 32, 64}, 32, 32, 4, 1},   {{128, 128, 32}, 64, 64, 4, 1},  {{128, 128, 64}, 64, 64, 4, 1},
    {{128, 128, 64}, 128, 32, 4, 2}, {{256, 64, 64}, 64, 64, 4, 1},   {{256, 64, 32}, 64, 64, 4, 1},
    {{16, 64, 64}, 16, 32, 5, 2},    {{16, 128, 64}, 16, 32, 5, 3},   {{32, 64, 64}, 16, 32, 5, 1},
    {{32, 128, 64}, 32, 32, 5, 3},   {{64, 64, 64}, 32, 32, 5, 1},    {{64, 128, 64}, 64, 64, 5, 3},
    {{128, 128, 32}, 64, 64, 5, 1},  {{128, 128, 64}, 64, 64, 5, 1},  {{128, 128, 64}, 128, 32, 5, 2},
    {{64, 128, 32}, 32, 64, 6, 1},   {{128, 64, 32}, 64, 32, 6, 1},   {{128, 32, 32}, 32, 32, 7, 1},
    {{64, 64, 32}, 32, 32, 10, 1},
};

constexpr CatalogEntry kTf32Catalog[] = {
    {{64, 64, 16}, 32, 32, 3, 1},   {{64, 64, 32}, 32, 32, 3, 1},   {{64, 128, 32}, 32, 64, 3, 1},
    {{64, 256, 16}, 32, 64, 3, 1},  {{64, 256, 32}, 32, 64, 3, 1},  {{128, 64, 32}, 64, 32, 3, 1},
    {{128, 128, 16}, 32, 64, 3, 1}, {{128, 128, 32}, 32, 64, 3, 1}, {{256, 64, 16}, 64, 32, 3, 1},
    {{256, 64, 32}, 64, 32, 3, 1},  {{64, 128, 16}, 32, 64, 4, 1},  {{128, 64, 16}, 64, 32, 4, 1},
    {{128, 128, 16}, 32, 64, 4, 1},
};

std::span<const CatalogEntry> catalog_of(DType dtype) {
  if (dtype == DType::f16 || dtype == DType::bf16) return kHalfCatalog;
  if (dtype == DType::f32) return kTf32Catalog;
  throw InvalidArgument(
      text("there is no catalogue for {}: the known types are f16, bf16, f32", to_string(dtype)));
}

}  // namespace

std::vector<Config> configs(DType dtype, int level) {
  if (level < 1 || level > 3)
    throw InvalidArgument(text("unknown level {}: the known ones are 1, 2, 3", level));
  std::vector<Config> listed;
  for (const CatalogEntry& entry : catalog_of(dtype)) {
    if (entry.level > level) continue;
    listed.push_back(
        {.mainloop = Mainloop::mma,
         .tile = entry.tile,
         .warps = std::array{entry.tile[0] / entry.warp_rows, entry.tile[1] / entry.warp_columns, 1},
         .stages = entry.stages});
  }
  return listed;
}

}  // namespace fusemm
