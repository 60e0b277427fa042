// The main loops: each fills the accumulators of one work item, as its kernel in src/device does.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "gpu/model/parameters.hpp"
#include "target/model/dense.hpp"

namespace fusemm::model {

/// One block of the cluster that is running.
struct ThreadBlock {
  Region shared;
  Place place;
  std::vector<Matrix> sums;  ///< For each panel, of the part of the tile that is inside the problem.
};

class MainLoop {
 public:
  virtual ~MainLoop() = default;
  /// Adds to the sums of each block.
  virtual void run(const tile::WorkItem& item, std::span<ThreadBlock> cluster) = 0;
};

/// Each fails if the launch breaks a rule of its kernel.
std::unique_ptr<MainLoop> make_wgmma_loop(const Parameters& parameters);
std::unique_ptr<MainLoop> make_mma_loop(const Parameters& parameters);
std::unique_ptr<MainLoop> make_simt_loop(const Parameters& parameters);
std::unique_ptr<MainLoop> make_gemv_loop(const Parameters& parameters);
std::unique_ptr<MainLoop> make_naive_loop(const Parameters& parameters);
std::unique_ptr<MainLoop> make_sum_of_parts_loop(const Parameters& parameters);

}  // namespace fusemm::model
