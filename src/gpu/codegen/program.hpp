#pragma once

#include <string>

#include "gpu/plan/launch.hpp"

namespace fusemm::gpu {

/// The struct `Program`: the launch's ports, and the arithmetic between them for one element.
std::string program_of(const Launch& launch);

/// The device's class that folds reduction number `index`.
std::string reducer_of(const Launch& launch, std::size_t index);

}  // namespace fusemm::gpu
