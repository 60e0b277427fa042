// DLPack's tensors and types, as ours.
#pragma once

#include <dlpack/dlpack.h>

#include "fusemm/tensor.hpp"

namespace fusemm::api {

// The message of an error from these three lacks its subject, as in "has rank 9, past the limit of 8".
TensorView view_of(const DLTensor& tensor);
DType dtype_of(DLDataType type);
Device device_of(const DLDevice& device);

DLDataType to_dlpack(DType dtype);
DLDevice to_dlpack(Device device);

}  // namespace fusemm::api
