#include "gpu/cuda/lease.hpp"

#include <algorithm>
#include <utility>

namespace fusemm::cuda {
namespace {

Stream identify(int device, Handle stream) {
  const DeviceScope scope(device);
  return {device, stream};
}

}  // namespace

Lease::Lease(std::shared_ptr<void> memory, int device, Handle home)
    : memory_(std::move(memory)), home_(identify(device, home)), ready_(device) {
  const DeviceScope scope(device);
  ready_.record(home_);
  reclaim();
}

Lease::~Lease() {
  std::vector<Event> ends;
  ends.reserve(visits_.size());
  for (Visit& visit : visits_) ends.push_back(std::move(visit.end));
  release_after(std::move(memory_), std::move(ends));
}

bool Lease::enter(const Stream& stream) {
  if (stream.is_same_as(home_)) return false;
  if (stream.capture) {
    enter_graph(stream, *stream.capture);
    return false;
  }
  const std::lock_guard lock(mutex_);
  // Memory that a graph fills is ready once the graph has run, which the user must wait for.
  if (visit_of(stream) == visits_.end() && !home_.capture) ready_.hold_back(stream);
  return true;
}

void Lease::leave(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  auto visit = visit_of(stream);
  if (visit == visits_.end()) {
    std::erase_if(visits_, [](const Visit& each) { return each.end.has_passed(); });
    visit = visits_.insert(visits_.end(), {stream.id, Event(stream.device)});
  }
  visit->end.record(stream);
}

void Lease::enter_graph(const Stream& stream, const Capture& capture) {
  // A graph can only wait for its own events, so the host waits for any other.
  if (!home_.capture) {
    ready_.wait();
  } else if (home_.capture->id == capture.id) {
    ready_.hold_back(stream);
  }
  const std::lock_guard lock(mutex_);
  if (latest_capture_ != capture.id) keep_for_graph(memory_, capture);
  latest_capture_ = capture.id;
}

std::vector<Lease::Visit>::iterator Lease::visit_of(const Stream& stream) {
  return std::ranges::find(visits_, stream.id, &Visit::stream_id);
}

}  // namespace fusemm::cuda
