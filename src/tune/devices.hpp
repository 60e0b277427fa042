// What rig.hpp's functions choose between.
#pragma once

#include "tune/rig.hpp"

namespace fusemm::tune {

std::unique_ptr<Planner> cpu_planner();
std::unique_ptr<Rig> cpu_rig();
std::unique_ptr<Planner> cuda_planner(int device, cuda::Partition partition);
std::unique_ptr<Rig> cuda_rig(int device, void* stream);

}  // namespace fusemm::tune
