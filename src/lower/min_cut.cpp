#include "lower/min_cut.hpp"

#include <algorithm>

namespace fusemm::lower {

void FlowNetwork::add_edge(int from, int to, double capacity) {
  edges_at_[from].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({to, capacity});
  edges_at_[to].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({from, 0});
}

std::vector<int> FlowNetwork::paths_to(int sink) const {
  std::vector<int> first_edges(edges_at_.size(), -1);
  std::vector<int> queue{sink};
  for (std::size_t next = 0; next < queue.size(); ++next) {
    for (const int outward : edges_at_[queue[next]]) {
      const int neighbour = edges_[outward].to;
      if (edges_[outward ^ 1].room <= 0 || first_edges[neighbour] >= 0 || neighbour == sink) continue;
      first_edges[neighbour] = outward ^ 1;
      queue.push_back(neighbour);
    }
  }
  return first_edges;
}

// Edmonds and Karp's augmenting paths.
std::vector<bool> FlowNetwork::cut(int source, int sink) && {
  std::vector<int> paths = paths_to(sink);
  for (; paths[source] >= 0; paths = paths_to(sink)) {
    double flow = kUnbounded;
    for (int at = source; at != sink; at = edges_[paths[at]].to)
      flow = std::min(flow, edges_[paths[at]].room);
    for (int at = source; at != sink; at = edges_[paths[at]].to) {
      edges_[paths[at]].room -= flow;
      edges_[paths[at] ^ 1].room += flow;
    }
  }
  std::vector<bool> reaches_sink;
  for (const int edge : paths) reaches_sink.push_back(edge >= 0 || std::ssize(reaches_sink) == sink);
  return reaches_sink;
}

}  // namespace fusemm::lower
