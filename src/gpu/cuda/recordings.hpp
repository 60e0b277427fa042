// Calls that come again with the same addresses, as CUDA graphs: the host then launches once for all their
// kernels.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "gpu/cuda/driver.hpp"
#include "target/kernel.hpp"

namespace fusemm::cuda {

/// The graphs of one plan, by the addresses and scalars of a call. Safe to use from several threads at once.
class Recordings {
 public:
  using Enqueue = std::function<void(const target::Arguments&)>;

  /// False if the caller must enqueue the kernels itself. The device is current.
  bool launch(int device, const target::Arguments& arguments, const Enqueue& enqueue);

 private:
  struct Recording {
    int calls = 0;
    std::shared_ptr<void> graph;
  };

  /// Null if there is no room for a new one.
  Recording* find(const target::Arguments& arguments);

  std::mutex mutex_;
  std::vector<std::uint64_t> key_;
  std::map<std::vector<std::uint64_t>, Recording> recordings_;
  int misses_ = 0;  ///< Since there has been no room.
};

/// The device is current.
bool can_take_graph(int device, Handle stream);

/// What `enqueue` launches, as an executable graph.
std::shared_ptr<void> record(target::Arguments arguments, const Recordings::Enqueue& enqueue);

}  // namespace fusemm::cuda
