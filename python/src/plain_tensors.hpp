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
  /// Each of `modes` is a function that says whether some mode of PyTorch must see or change calls now.
  PlainTensors(const nb::module_& torch, nb::tuple modes);

  [[nodiscard]] bool is_any_mode_on() const;
  /// Nothing, unless the tensor is strided memory that means just what it holds, and needs no gradient.
  [[nodiscard]] std::optional<TensorView> read(nb::handle tensor) const;
  /// The same of a tensor that was just allocated, and so has no history to look for.
  [[nodiscard]] std::optional<TensorView> read_new(nb::handle tensor) const;

 private:
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object is_grad_enabled_;
  nb::object forward_ad_;
  nb::tuple modes_;
  Exchange exchange_;
};

}  // namespace fusemm::python
