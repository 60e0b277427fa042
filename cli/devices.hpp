#pragma once

#include <optional>
#include <string_view>

#include "fusemm/options.hpp"
#include "fusemm/tensor.hpp"
#include "gpu/plan/gpu.hpp"

namespace fusemm::cli {

/// The one that is named. With no name: the first GPU, unless there is none or the options name a platform.
Device choose_device(std::string_view name, const Options& options);

/// The GPU that a call is planned for, real or not.
std::optional<gpu::Gpu> gpu_of(Device device, const Options& options);

/// In the Python environment that the program was installed into.
void search_for_nvrtc_beside_program();

}  // namespace fusemm::cli
