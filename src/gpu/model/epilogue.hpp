// All that follows a main loop, a warp at a time.
#pragma once

#include <optional>
#include <vector>

#include "gpu/model/fix_up.hpp"
#include "gpu/model/ports.hpp"
#include "gpu/model/reduction.hpp"

namespace fusemm::model {

class Epilogue {
 public:
  /// Fails if the launch's ports cannot serve its step.
  explicit Epilogue(const Parameters& parameters);
  Epilogue(const Epilogue&) = delete;
  Epilogue& operator=(const Epilogue&) = delete;

  /// Runs the warps of one team on the block's sums.
  void run(const tile::WorkItem& item, ThreadBlock& block, int rank, int team);
  /// The second kernel.
  void fold() const;

 private:
  /// False if another part's warp will finish the work.
  bool collect_sums(const tile::WorkItem& item);
  void run_warp();

  Parameters parameters_;
  const lower::Step& step_;
  Program program_;
  std::optional<FixUp> fix_up_;
  std::vector<TensorPort> loads_;
  std::vector<TensorPort> stores_;
  std::vector<ReductionPort> reductions_;
  Warp warp_;
  std::vector<double> sums_;
};

}  // namespace fusemm::model
