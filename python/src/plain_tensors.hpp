// PyTorch's usual tensors, read without running any Python code of ours.
#pragma once

#include <optional>

#include "bindings.hpp"
#include "dlpack.hpp"
#include "fusemm/tensor.hpp"

namespace fusemm::python {

/// It only ever accepts or passes: what it passes on takes the long way, which has the error messages.
class PlainTensors {
 public:
  struct PlainTensor {
    TensorView view;
    bool requires_grad;
  };

  explicit PlainTensors(const nb::module_& torch);

  /// Nothing, unless the tensor is strided memory that means just what it holds, and needs no gradient now.
  [[nodiscard]] std::optional<PlainTensor> read(nb::handle tensor) const;
  /// The same of a tensor that was just allocated, and so has no history to look for.
  [[nodiscard]] std::optional<TensorView> read_new(nb::handle tensor) const;

 private:
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object is_grad_enabled_;
  nb::object forward_ad_;
  Exchange exchange_;
};

}  // namespace fusemm::python
