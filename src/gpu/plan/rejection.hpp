#pragma once

#include "core/text.hpp"
#include "target/kernel.hpp"

namespace fusemm::gpu {

/// Thrown while a candidate is derived, and caught by the planner.
using target::Rejection;

template <class... Args>
void require(bool holds, fmt::format_string<const Args&...> reason, const Args&... arguments) {
  if (!holds) throw Rejection{text(reason, arguments...)};
}

}  // namespace fusemm::gpu
