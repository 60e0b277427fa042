// Holds memory that has been dropped for as long as a GPU may use it. Nothing here waits.
#pragma once

#include <memory>
#include <vector>

#include "gpu/cuda/stream.hpp"

namespace fusemm::cuda {

/// Lets go of `memory` now if all the events have passed, and else in a later reclaim().
void release_after(std::shared_ptr<void> memory, std::vector<Event> events);

/// Holds `memory` until the first reclaim() after the graph, and all that was made from it, is gone.
void keep_for_graph(std::shared_ptr<void> memory, const Capture& capture);
/// The same if the stream is capturing, and else nothing.
void keep_if_captured(std::shared_ptr<void> memory, int device, Handle stream);

/// Runs the memory's deleters, so no lock may be held. With nothing held, it costs one load.
void reclaim();

}  // namespace fusemm::cuda
