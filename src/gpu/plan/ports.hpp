// Connects a step's tensors to its program.
#pragma once

#include "gpu/plan/launch.hpp"
#include "gpu/plan/memory.hpp"

namespace fusemm::gpu {

/// The most elements that one plain store can write to `target`.
int store_vector(const Work& work, const lower::Access& target, const Memory& memory);

/// The ports that any loop can use, given the launch's fragment map.
Port direct_load(Launch& launch, const lower::Access& load, const Memory& memory);
Port direct_store(Launch& launch, const lower::Access& target, const Memory& memory);
void add_direct_ports(Launch& launch, const Memory& memory);
bool has_direct_loads(const Launch& launch);

/// What every loop connects alike: indices, scalars and the condition.
void add_common_ports(Launch& launch);

}  // namespace fusemm::gpu
