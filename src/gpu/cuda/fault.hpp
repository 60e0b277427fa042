// The error message of a kernel that has met a bad index, or a bad end of a group.
#pragma once

#include <cstdint>
#include <string>

namespace fusemm::cuda {

/// Where kernels leave a tile::FaultRecord: host memory that every device can reach. A device is current.
std::uint64_t fault_address();

/// The tag for a bad value in the tensor that messages call `name`.
std::uint64_t fault_tag(const std::string& name, bool is_end, std::int64_t extent);

/// Empty unless a kernel has left a record. The process prints it on its way out, too, since the error that
/// CUDA gives to others does not name the cause.
std::string describe_fault();

}  // namespace fusemm::cuda
