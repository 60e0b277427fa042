#pragma once

#include <vector>

#include "core/config_fields.hpp"
#include "gpu/plan/main_loop.hpp"

namespace fusemm::gpu {

struct Candidate {
  Config config;
  /// One of the few that serve most problems. Preferring them spares a compile at each new size.
  bool is_common = false;
};

/// Rows and columns are the kernel's.
struct TileChoice {
  int rows;
  int columns;
  bool pingpong = false;
  bool is_common = false;
  int stages = 0;                    ///< 0: as many as fit.
  std::array<int, 2> cluster{1, 1};  ///< 1 x 1: it is also tried in pairs.
};

/// Makes candidates of the tiles that a main loop offers: with packs, clusters, skews and splits of K.
class TileList {
 public:
  const Work& work;
  const Config& pinned;
  const Setting& setting;
  const MainLoop* loop = nullptr;
  std::vector<Candidate> candidates;
  std::vector<Config> offered;

  /// Along the kernel's rows and columns, over all panels, and of one typical group.
  [[nodiscard]] std::array<std::int64_t, 2> extents(bool swaps) const;
  [[nodiscard]] bool decodes() const { return is_decoded(work.first().left) || swaps_codes(); }
  /// Codes are decoded on the left.
  [[nodiscard]] bool swaps_codes() const { return is_decoded(work.first().right); }

  void offer(TileChoice tile, int k, bool swaps);
  /// Leaves out those that are twice as large as the problem, or far too small for it.
  void offer(std::span<const TileChoice> tiles, int k, bool swaps);
};

/// The choices that may suit the product, with the fields of `pinned` in each. Never empty.
std::vector<Candidate> list_candidates(const Work& work, const Config& pinned, const Setting& setting);

}  // namespace fusemm::gpu
