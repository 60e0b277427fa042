#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace fusemm::lower {

/// Its vertices are numbered from 0.
class FlowNetwork {
 public:
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  explicit FlowNetwork(std::size_t vertices) : edges_at_(vertices) {}

  void add_edge(int from, int to, double capacity = kUnbounded);

  /// By vertex: whether it is on the sink's side of the minimum cut that lies nearest the sink. Every path
  /// from the source must have a bounded edge.
  std::vector<bool> cut(int source, int sink) &&;

 private:
  struct Edge {
    int to;
    double room;
  };

  /// By vertex: the first edge of a shortest path to the sink with room on it, or -1.
  [[nodiscard]] std::vector<int> paths_to(int sink) const;

  std::vector<Edge> edges_;  ///< Each is followed by its reverse.
  std::vector<std::vector<int>> edges_at_;
};

}  // namespace fusemm::lower
