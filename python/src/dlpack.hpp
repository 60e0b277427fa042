// Tensors from other libraries.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>

#include "bindings.hpp"
#include "fusemm/tensor.hpp"

namespace fusemm::python {

struct Imported {
  TensorView view;
  bool is_read_only = false;
  bool is_copy = false;
};

/// Whether tensors of this type can be read through DLPack's C exchange API.
bool can_exchange(nb::handle type);

/// That API, found once for a type.
class Exchange {
 public:
  explicit Exchange(nb::handle type);

  /// Nothing if the type lacks the API, or if import_tensor() would refuse the tensor.
  [[nodiscard]] std::optional<TensorView> try_view(nb::handle tensor) const;

 private:
  int (*view_of_object_)(void* object, DLTensor* view) = nullptr;
};

/// Reads a DLPack capsule, or a tensor that can be exchanged. The view is valid while `exported` lives.
/// Errors start with `label`.
Imported import_tensor(nb::handle exported, nb::handle label);

}  // namespace fusemm::python
