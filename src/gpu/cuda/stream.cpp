#include "gpu/cuda/stream.hpp"

namespace fusemm::cuda {

Stream::Stream(int gpu, Handle stream) : device(gpu), handle(stream) {
  constexpr int kActive = 1;
  int status = 0;
  Capture found;
  check(driver().capture_info(stream, &status, &found.id, &found.graph, nullptr, nullptr), "query a stream");
  if (status == kActive) {
    capture = found;
  } else {
    check(driver().stream_id(stream, &id), "query a stream");
  }
}

bool Stream::is_same_as(const Stream& other) const {
  if (capture && other.capture) return capture->id == other.capture->id && handle == other.handle;
  return !capture && !other.capture && id == other.id;
}

Event::Event(int device) {
  constexpr unsigned kNoTiming = 2;
  const DeviceScope scope(device, DeviceScope::Context::primary);
  Handle event = nullptr;
  check(driver().create_event(&event, kNoTiming), "make an event");
  handle_ = {event, driver().destroy_event};
}

void Event::record(const Stream& stream) {
  constexpr Status kInvalidHandle = 400;
  const Status status = driver().record_event(handle_.get(), stream.handle);
  if (status != kInvalidHandle) return check(status, "record an event");
  // The event cannot be recorded in a context that the user made. Waiting for the stream does as well.
  if (stream.capture) return;
  const RelaxedCapture relaxed;
  check(driver().synchronize(stream.handle), "finish the work on a stream");
}

void Event::hold_back(const Stream& stream) const {
  check(driver().wait_for_event(stream.handle, handle_.get(), 0), "order two streams");
}

void Event::wait() const {
  const RelaxedCapture relaxed;
  check(driver().synchronize_event(handle_.get()), "wait for an event");
}

bool Event::has_passed() const {
  constexpr Status kNotReady = 600;
  const RelaxedCapture relaxed;
  return driver().query_event(handle_.get()) != kNotReady;
}

}  // namespace fusemm::cuda
