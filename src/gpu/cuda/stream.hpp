// Streams, and the events that order them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "gpu/cuda/device.hpp"

namespace fusemm::cuda {

/// A graph that is being recorded.
struct Capture {
  std::uint64_t id = 0;
  Handle graph = nullptr;
};

/// What a handle means just now. The driver gives handles out again, and the default streams' handles stand
/// for another stream in each context or thread.
struct Stream {
  /// The device must be current.
  Stream(int gpu, Handle stream);

  [[nodiscard]] bool is_same_as(const Stream& other) const;

  int device;
  Handle handle;
  std::optional<Capture> capture;
  std::uint64_t id = 0;  ///< Never used twice. The driver does not tell it during a capture.
};

/// A point in a stream's work. It may outlive the stream, and the stream's context.
class Event {
 public:
  explicit Event(int device);

  /// The stream's device must be current for these two.
  void record(const Stream& stream);
  /// Makes the stream's later work wait for this point.
  void hold_back(const Stream& stream) const;

  // These two may be called while a graph is captured.
  void wait() const;
  /// Also true if the work has failed.
  [[nodiscard]] bool has_passed() const;

 private:
  std::shared_ptr<void> handle_;
};

}  // namespace fusemm::cuda
