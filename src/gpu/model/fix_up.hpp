// Adds the parts of a tile that was split along K, through the slots and counters in the workspace.
#pragma once

#include <map>
#include <span>
#include <unordered_map>

#include "gpu/model/parameters.hpp"
#include "gpu/tile/shared.hpp"

namespace fusemm::model {

class FixUpReplay {
 public:
  explicit FixUpReplay(const Parameters& parameters);

  /// Leaves a warp's accumulators in its slot. True for the last part to arrive, whose `accumulators` are
  /// then the whole.
  bool gather(const HostItem& item, int rank, int warp, std::span<double> accumulators);

 private:
  bool arrive_last(const HostItem& item, int rank, int warp);

  const tile::Shape& shape_;
  DType accumulator_;
  Address counters_;
  Address slots_;
  std::unordered_map<std::int64_t, int> arrivals_;  ///< By counter, while it is in use.
};

/// The same, through the shared memory of a cluster whose blocks are replayed one after the other.
class ClusterSumReplay {
 public:
  explicit ClusterSumReplay(const gpu::Launch& launch);

  bool gather(const HostItem& item, int warp, std::span<double> accumulators);

 private:
  tile::ClusterSlots slots_;
  DType accumulator_;
  /// By block and offset.
  std::map<std::pair<int, int>, std::vector<double>> filled_;
};

}  // namespace fusemm::model
