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

/// Whether its lines are a multiple of 16 bytes long. A TMA store would write past the end of any other.
bool ends_on_a_chunk(const lower::Access& access);

/// Adds the tensor maps of a tensor that has no obstacle. With `stops`, boxes are clipped at the end of a
/// group: see tile::TensorRef::tma_stops.
tile::TensorRef add_tma_tensor(Tables& tables, Panels panels, BoxShape box, bool stops);

}  // namespace fusemm::gpu
