// What a benchmark's arguments hold.
#pragma once

#include <cstdint>
#include <map>

#include "ir/graph.hpp"
#include "tune/rig.hpp"

namespace fusemm::cli {

/// Zeros would draw less power than real data, and a chip would run faster on them. Indices are in range, and
/// groups are even.
class RandomInputs {
 public:
  RandomInputs(const ir::Graph& graph, tune::Rig& rig);

  /// Of the argument at `position`, which is dense.
  void fill(std::size_t position, const TensorView& tensor);

 private:
  /// From -1 up to 1.
  double uniform();

  tune::Rig& rig_;
  std::map<std::size_t, std::int64_t> places_;   ///< By position: the shortest axis that it indexes.
  std::map<std::size_t, std::int64_t> extents_;  ///< By position: the shortest axis whose groups it ends.
  std::uint64_t state_ = 1;
};

}  // namespace fusemm::cli
