#include "gpu/cuda/reclaim.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <utility>

#include "core/fork_safe_mutex.hpp"

namespace fusemm::cuda {
namespace {

struct Dropped {
  std::shared_ptr<void> memory;
  std::vector<Event> events;
};

using DroppedList = std::list<Dropped>;

ForkSafeMutex dropped_mutex;
std::atomic<bool> is_any_dropped = false;

DroppedList& dropped() {
  // Never destroyed: at exit, the driver and the memory's allocator may be gone.
  static auto& list = *new DroppedList;
  return list;
}

void put_aside(DroppedList& more) {
  if (more.empty()) return;
  const std::lock_guard lock(dropped_mutex);
  dropped().splice(dropped().end(), more);
  is_any_dropped = true;
}

/// Frees what the GPU is done with, among `candidates` and all that was put aside.
void release_finished(DroppedList candidates) {
  if (is_any_dropped) {
    const std::lock_guard lock(dropped_mutex);
    candidates.splice(candidates.end(), dropped());
    is_any_dropped = false;
  }
  candidates.remove_if(
      [](const Dropped& each) { return std::ranges::all_of(each.events, &Event::has_passed); });
  put_aside(candidates);
}

}  // namespace

void release_after(std::shared_ptr<void> memory, std::vector<Event> events) {
  DroppedList one;
  one.push_back({std::move(memory), std::move(events)});
  release_finished(std::move(one));
}

void keep_for_graph(std::shared_ptr<void> memory, const Capture& capture) {
  constexpr unsigned kNoDestructorSync = 1;
  constexpr unsigned kMoveReference = 1;
  // The driver calls this on a thread of its own, which may neither free memory nor wait.
  const auto on_graph_gone = [](void* kept) {
    put_aside(*std::unique_ptr<DroppedList>(static_cast<DroppedList*>(kept)));
  };
  auto kept = std::make_unique<DroppedList>(1, Dropped{std::move(memory), {}});
  const RelaxedCapture relaxed;
  Handle object = nullptr;
  check(driver().create_user_object(&object, kept.get(), on_graph_gone, 1, kNoDestructorSync),
        "give memory to a graph");
  static_cast<void>(kept.release());
  check(driver().retain_user_object(capture.graph, object, 1, kMoveReference), "give memory to a graph");
}

void keep_if_captured(std::shared_ptr<void> memory, int device, Handle stream) {
  const DeviceScope scope(device);
  if (const auto capture = Stream(device, stream).capture) keep_for_graph(std::move(memory), *capture);
}

void reclaim() {
  if (is_any_dropped.load(std::memory_order_relaxed)) release_finished({});
}

}  // namespace fusemm::cuda
