// Picks the CPU's or the GPU's planner and rig for a device.
#pragma once

#include "gpu/cuda/device.hpp"
#include "target/rig.hpp"

namespace fusemm::tune {

using target::Choices;
using target::Planner;
using target::Rig;

std::unique_ptr<Planner> planner_for(Device device, cuda::Partition partition = {});
std::unique_ptr<Rig> rig_for(Device device, void* stream);

/// Whether the stream is recording a graph, so that nothing on it can be timed.
bool is_capturing(Device device, void* stream);

}  // namespace fusemm::tune
