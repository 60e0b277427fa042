// NVRTC, found and loaded at first use. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace fusemm::cuda {

/// Folders to try before the system's. FUSEMM_NVRTC, which names the file, goes before all.
void search_for_nvrtc_in(const std::vector<std::string>& directories);

struct NvrtcInfo {
  std::string path;
  int major = 0;
  int minor = 0;
  std::vector<int> capabilities;  ///< Those that it compiles for, as in 90.
};

/// Throws Unsupported, saying what to install, if none is found that the driver is new enough for.
const NvrtcInfo& nvrtc_info();

/// What to compile for, as in "sm_90a". It is "compute_90" or the like for a GPU so much newer than the
/// compiler that the driver must assemble the code. Throws Unsupported if the GPU is too old.
std::string target_for(int capability, const NvrtcInfo& compiler);

struct Compiled {
  std::string binary;  ///< A cubin, or PTX.
  std::string log;     ///< With the assembler's account of registers, stack and spills.
};

/// `source` may include the embedded headers. Throws a LaunchError with the log if it does not compile.
Compiled compile(const std::string& source, int capability);

/// All that the binary depends on.
std::string binary_key(const std::string& source, int capability);

}  // namespace fusemm::cuda
