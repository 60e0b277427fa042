// Plain and quantized tensors, as C sees them. The message of an error from here lacks its subject.
#pragma once

#include "fusemm/checkpoint.hpp"
#include "fusemm/fusemm.h"

namespace fusemm::c {

/// The caller owns it.
DLManagedTensor* to_managed(const CheckpointTensor& tensor);

/// Null for a plain tensor. It lives as long as the DLManagedTensor does.
const Quantized* quantized_in(const DLTensor& tensor);

/// Refuses a quantized one.
TensorView plain_view_of(const DLTensor& tensor);

fusemm_result_type to_c(const TensorType& type);
TensorType from_c(const fusemm_result_type& type);

}  // namespace fusemm::c
