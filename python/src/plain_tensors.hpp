// PyTorch's usual tensors, read without running any Python code of ours.
#pragma once

#include <optional>

#include "api/cache.hpp"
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

  /// The functions take no arguments. Those in `settings` return small integers or lasting objects. They
  /// tell all that a trace depends on, unless one of `modes` returns true.
  PlainTensors(const nb::module_& torch, nb::tuple settings, nb::tuple modes);

  /// Adds the thread's settings. False if some mode is on, so that there is more to know.
  bool add_settings(api::Key& key) const;
  /// Whether tensors may carry forward-mode gradients just now. None is plain then.
  [[nodiscard]] bool has_tangents() const;

  /// Nothing, unless the tensor is strided memory that means just what it holds, and needs no gradient now.
  [[nodiscard]] std::optional<PlainTensor> read(nb::handle tensor) const;
  /// The same of a tensor that was just allocated, and so has no history to look for.
  [[nodiscard]] std::optional<TensorView> read_new(nb::handle tensor) const;

 private:
  [[nodiscard]] bool is_view_of_null(nb::handle tensor, const TensorView& view) const;

  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object is_grad_enabled_;
  nb::dict forward_ad_;  ///< The module's globals.
  // Descriptors, which take less time to call than to find.
  nb::object requires_grad_;
  nb::object is_neg_;
  nb::object storage_offset_;
  nb::tuple settings_;
  nb::tuple modes_;
  Exchange exchange_;
};

}  // namespace fusemm::python
