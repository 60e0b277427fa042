#pragma once

#include <span>

namespace fusemm::device {

struct EmbeddedSource {
  const char* name;  ///< As it is included.
  const char* text;
};

/// The headers of this folder, of the main loops and of `tile`, embedded in the library for NVRTC.
std::span<const EmbeddedSource> sources();

}  // namespace fusemm::device
