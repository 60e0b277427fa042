// GPU memory that the user cannot see, and so cannot keep in step with streams and graphs.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "gpu/cuda/reclaim.hpp"
#include "gpu/cuda/stream.hpp"

namespace fusemm::cuda {

/// Makes memory that belongs to one stream, its home, safe on all. Another stream first waits for what the
/// home had queued when the lease began, and the memory is held until every other stream and every captured
/// graph is done with it. The home needs neither, since allocators reuse memory in the order of its work.
///
/// It keeps no stream, since the user may destroy one at any time. Safe to share among threads.
class Lease {
 public:
  Lease(std::shared_ptr<void> memory, int device, Handle home);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  /// Precedes work on the memory. True if leave() must follow that work.
  [[nodiscard]] bool enter(const Stream& stream);
  void leave(const Stream& stream);

 private:
  struct Visit {
    std::uint64_t stream_id;
    Event end;
  };

  void enter_graph(const Stream& stream, const Capture& capture);
  std::vector<Visit>::iterator visit_of(const Stream& stream);

  std::shared_ptr<void> memory_;
  Stream home_;
  Event ready_;
  std::mutex mutex_;
  std::vector<Visit> visits_;
  std::optional<std::uint64_t> latest_capture_;
};

/// Enters each lease, calls work(), and leaves them, also if it throws with some of its kernels queued.
template <class Leases, class Work>
void with_leases(const Leases& leases, int device, Handle handle, Work work) {
  const DeviceScope scope(device);
  const Stream stream(device, handle);
  std::vector<Lease*> entered;
  const auto leave = [&] {
    for (Lease* lease : entered) lease->leave(stream);
  };
  try {
    for (const auto& lease : leases) {
      if (lease->enter(stream)) entered.push_back(&*lease);
    }
    work();
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

}  // namespace fusemm::cuda
