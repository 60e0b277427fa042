// PyTorch's usual tensors, read without running any Python code of ours.
#pragma once

#include <optional>
#include <vector>

#include "api/cache.hpp"
#include "bindings.hpp"
#include "dlpack.hpp"
#include "fusemm/tensor.hpp"

namespace fusemm::python {

/// It never refuses a tensor. One that it cannot read goes to Torch.export, which has the error messages.
class PlainTensors {
 public:
  struct PlainTensor {
    TensorView view;
    bool requires_grad;
  };

  /// Together, `settings` and `modes` tell all of PyTorch's state on which a trace depends. A setting is a
  /// function that returns a small integer or a lasting object. A mode is a pair of functions: one says
  /// whether it is on, and the other describes it for a GPU's index, or for None.
  PlainTensors(const nb::module_& torch, const nb::tuple& settings, const nb::tuple& modes);

  /// Each setting's value, and then each mode's description, or None if it is off.
  [[nodiscard]] nb::tuple settings(nb::handle gpu) const;
  /// The same, as part of a key. False if some mode is on, since a key cannot hold its description.
  bool add_settings(api::Key& key) const;
  /// Whether tensors may carry forward-mode gradients just now. None is plain then.
  [[nodiscard]] bool has_tangents() const;

  /// Nothing, unless the tensor is strided memory that means just what it holds, and needs no gradient now.
  [[nodiscard]] std::optional<PlainTensor> read(nb::handle tensor) const;
  /// The same of a tensor that was just allocated, and so has no history to look for.
  [[nodiscard]] std::optional<TensorView> read_new(nb::handle tensor) const;

 private:
  struct Mode {
    nb::object is_on;
    nb::object describe;
  };

  [[nodiscard]] bool is_view_of_null(nb::handle tensor, const TensorView& view) const;

  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object is_grad_enabled_;
  nb::dict forward_ad_;  ///< The module's globals.
  NativeField requires_grad_;
  // Methods, found once.
  nb::object is_neg_;
  nb::object storage_offset_;
  std::vector<nb::object> settings_;
  std::vector<Mode> modes_;
  Exchange exchange_;
};

}  // namespace fusemm::python
