// A program and its arguments from the command line, checked and traced.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "api/specialization.hpp"
#include "commands.hpp"
#include "fusemm/quantized.hpp"

namespace fusemm::cli {

using InputTensor = std::variant<TensorView, Quantized>;

/// Gives the tensor that the text after "NAME=" stands for. Its device is not read.
using TensorReader = std::function<InputTensor(const std::string& name, std::string_view value)>;

/// From SIZES[:TYPE[:CODES:BLOCK]][:t], with no memory.
InputTensor describe_tensor(std::string_view value, std::string_view default_dtype = {});

/// As in "bf16 [3, 4]".
std::string describe_type(const TensorView& tensor);

class ProgramCall {
 public:
  /// An argument such as 0.5 is a run-time scalar, and one such as 8 or true is part of the program.
  ProgramCall(const ProgramRequest& request, const TensorReader& read_tensor);

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const api::Specialization& traced() const { return *traced_; }
  [[nodiscard]] api::Operands operands() const { return traced_->operands(arguments_, results_); }

  /// Points each tensor at the address that `place` gives it. Arguments come first, with the address that
  /// they were read with, and then the row-major results, which have no position.
  void place(
      const std::function<void*(const TensorView& tensor, std::optional<std::size_t> position)>& place);
  /// Replaces each quantized argument by what `place` makes of it. `place` gets it as it was read.
  void place_quantized(const std::function<Quantized(const Quantized&, std::size_t)>& place);

 private:
  Options options_;
  Device device_;
  std::vector<Argument> arguments_;
  std::map<std::size_t, Quantized> quantized_;  ///< By position, as they were read.
  std::vector<TensorView> results_;
  std::unique_ptr<api::Specialization> traced_;
};

}  // namespace fusemm::cli
