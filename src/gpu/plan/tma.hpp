// Which tensors TMA can move, and their tensor maps.
#pragma once

#include <string_view>

#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {

struct BoxShape {
  int rows = 1;
  int columns = 1;
};

/// What keeps TMA from loading the tensor by such boxes. Empty if nothing does.
std::string_view tma_obstacle(Panels panels, const Memory& memory, BoxShape box, RaggedAxis ragged);

/// Stores write whole 16-byte chunks, so a line must end with one.
bool ends_on_a_chunk(const lower::Access& access);

/// For a tensor with no obstacle. With `stops`, its boxes stop at the end of a group.
tile::TensorRef add_tma_tensor(Tables& tables, Panels panels, BoxShape box, bool stops);

}  // namespace fusemm::gpu
