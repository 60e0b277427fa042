#include "gpu/cuda/recordings.hpp"

#include <bit>

#include "gpu/cuda/device.hpp"

namespace fusemm::cuda {
namespace {

/// Making a graph costs as much as several calls save.
constexpr int kCallsBeforeRecording = 8;
/// Equal layers share a plan, and each has its own addresses.
constexpr std::size_t kMostRecordings = 256;
constexpr int kMissesBeforeForgetting = 4096;

}  // namespace

// A graph belongs to a context, and only the primary one is never destroyed. Before CUDA 12.3, a graph's
// kernels cannot start early.
bool can_take_graph(int device, Handle stream) {
  static const bool kKeepsOverlap = driver_version() >= 12'030;
  Handle current = nullptr;
  Handle own = nullptr;
  return kKeepsOverlap && !is_capturing(device, stream) && driver().current_context(&current) == 0 &&
         driver().stream_context(stream, &own) == 0 && own == current && own == primary_context(device);
}

std::shared_ptr<void> record(target::Arguments arguments, const Recordings::Enqueue& enqueue) {
  constexpr unsigned kNonBlocking = 1;
  constexpr int kRelaxed = 2;
  const RelaxedCapture relaxed;
  check(driver().create_stream(&arguments.stream, kNonBlocking), "make a stream");
  const std::shared_ptr<void> stream(arguments.stream, driver().destroy_stream);
  check(driver().begin_capture(stream.get(), kRelaxed), "record a call");
  enqueue(arguments);
  Handle graph = nullptr;
  check(driver().end_capture(stream.get(), &graph), "record a call");
  const std::shared_ptr<void> recorded(graph, driver().destroy_graph);
  Handle executable = nullptr;
  check(driver().instantiate_graph(&executable, graph, 0), "record a call");
  return {executable, driver().destroy_executable};
}

bool Recordings::launch(int device, const target::Arguments& arguments, const Enqueue& enqueue) {
  const std::lock_guard lock(mutex_);
  Recording* const recording = find(arguments);
  if (recording == nullptr) return false;
  if (recording->calls < kCallsBeforeRecording) {
    ++recording->calls;
    return false;
  }
  if (!can_take_graph(device, arguments.stream)) return false;
  if (!recording->graph) recording->graph = record(arguments, enqueue);
  check(driver().launch_graph(recording->graph.get(), arguments.stream), "launch a call's kernels");
  return true;
}

Recordings::Recording* Recordings::find(const target::Arguments& arguments) {
  // The launches of one graph run in order, so each stream has its own.
  key_.assign(
      {std::bit_cast<std::uint64_t>(arguments.stream), std::bit_cast<std::uint64_t>(arguments.workspace)});
  for (const auto addresses : {arguments.tensors, arguments.results}) {
    for (void* const address : addresses) key_.push_back(std::bit_cast<std::uint64_t>(address));
  }
  for (const double scalar : arguments.scalars) key_.push_back(std::bit_cast<std::uint64_t>(scalar));

  if (const auto found = recordings_.find(key_); found != recordings_.end()) return &found->second;
  if (recordings_.size() == kMostRecordings) {
    if (++misses_ < kMissesBeforeForgetting) return nullptr;
    recordings_.clear();
    misses_ = 0;
  }
  return &recordings_[key_];
}

}  // namespace fusemm::cuda
