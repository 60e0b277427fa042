#include "tune/rig.hpp"

#include "cpu/backend.hpp"
#include "gpu/cuda/backend.hpp"

namespace fusemm::tune {

std::unique_ptr<Planner> planner_for(Device device, cuda::Partition partition) {
  return device.kind == Device::Kind::cpu ? cpu::make_planner() : cuda::make_planner(device.index, partition);
}

std::unique_ptr<Rig> rig_for(Device device, void* stream) {
  return device.kind == Device::Kind::cpu ? cpu::make_rig() : cuda::make_rig(device.index, stream);
}

bool is_capturing(Device device, void* stream) {
  return device.kind == Device::Kind::cuda && cuda::is_capturing(device.index, stream);
}

}  // namespace fusemm::tune
