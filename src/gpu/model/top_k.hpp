// Top-k of each row: the port that keeps each warp's lists, and the kernel that merges them.
#pragma once

#include <unordered_map>
#include <vector>

#include "gpu/model/warp.hpp"
#include "lower/ranking.hpp"
#include "target/model/interpreter.hpp"

namespace fusemm::model {

class TopKPort {
 public:
  TopKPort(const Parameters& parameters, const Interpreter& program, std::size_t index);

  /// Takes the values that the program has just given.
  void update_lists(const Warp& warp);
  /// Replays this reduction's blocks of the fold kernel.
  void merge_lists() const;

 private:
  struct KeptList {
    std::vector<lower::RankedElement> entries;
    WarpName warp;          ///< The only one that may touch it.
    std::int64_t seen = 0;  ///< Elements.
    std::int64_t last_column = -1;
  };

  KeptList& list_for(const Warp& warp, std::int64_t row, int column_warp);

  Parameters parameters_;
  const Interpreter& program_;
  std::size_t index_;
  lower::TopK top_;
  const gpu::FoldPlan& plan_;
  CheckedTensor memory_;
  std::unordered_map<std::int64_t, KeptList> lists_;  ///< By their offsets on the GPU.
};

}  // namespace fusemm::model
