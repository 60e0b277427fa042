// How the operands of a call lie in memory, as far as a plan depends on it.
#pragma once

#include <cstddef>

#include "api/operands.hpp"
#include "fusemm/error.hpp"
#include "ir/graph.hpp"
#include "lower/problem.hpp"

namespace fusemm::api {

bool is_empty(const TensorView& view);

/// `name()` is what the error calls the tensor.
template <class Name>
void check_stride_count(const TensorView& view, Name name) {
  if (view.strides.size() == view.shape.size()) return;
  throw InvalidArgument(text("{} has shape {} and strides {}: each axis needs one stride", name(),
                             to_string(view.shape), to_string(view.strides)));
}

// These two ignore what cannot matter: the stride of an axis of size 1, and how an empty tensor lies.
int alignment_of(const TensorView& view);
Dims strides_of(const TensorView& view);

lower::Layout layout_of(const Operands& operands, std::size_t index);
lower::Problem problem_of(const ir::Graph& graph, const Operands& operands);

/// operands.size() if all are scalars.
std::size_t first_tensor(const Operands& operands);
/// Where the first tensor lives.
Device device_of(const Operands& operands);

}  // namespace fusemm::api
