// All that follows a main loop, a warp at a time.
#pragma once

#include <optional>
#include <vector>

#include "gpu/model/fix_up.hpp"
#include "gpu/model/ports.hpp"
#include "gpu/model/reduction.hpp"
#include "gpu/model/top_k.hpp"

namespace fusemm::model {

class EpilogueReplay {
 public:
  /// Fails if the launch's ports cannot serve its step.
  explicit EpilogueReplay(const Parameters& parameters);
  EpilogueReplay(const EpilogueReplay&) = delete;
  EpilogueReplay& operator=(const EpilogueReplay&) = delete;

  /// Runs the warps of one consumer on the block's accumulators.
  void run(ThreadBlock& block, int cluster, int rank, int consumer);
  /// Replays the fold kernel.
  void fold() const;

 private:
  /// False if another part's warp will finish the work.
  bool collect_accumulators(const HostItem& item);
  void run_warp();

  Parameters parameters_;
  const lower::Step& step_;
  Interpreter program_;
  std::optional<FixUpReplay> fix_up_;
  std::optional<ClusterSumReplay> cluster_sum_;
  std::vector<TensorPort> loads_;
  std::vector<TensorPort> stores_;
  std::vector<ReductionPort> reductions_;
  std::vector<TopKPort> selections_;
  Warp warp_;
  std::vector<double> accumulators_;
};

}  // namespace fusemm::model
