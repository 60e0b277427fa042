#pragma once

#include <string>
#include <vector>

#include "api/operands.hpp"
#include "lower/problem.hpp"

namespace fusemm::api {

/// All that a plan assumes of a call's operands. It holds none of their memory.
class CallSignature {
 public:
  explicit CallSignature(const Operands& operands);

  /// Names the operands. Throws InvalidArgument, with the first difference, unless the plan suits them.
  [[nodiscard]] Operands match(std::span<const Argument> arguments,
                               std::span<const TensorView> results) const;

  [[nodiscard]] Device device() const { return device_; }

 private:
  struct PlannedOperand {
    bool is_scalar = false;
    TensorType type;
    int split_axis = -1;
    lower::Layout layout;
  };

  static PlannedOperand planned_from(const Operands& operands, std::size_t index);
  static std::string describe(const PlannedOperand& operand);
  void check(const Operands& operands, std::size_t index) const;

  std::vector<std::string> argument_names_;
  std::vector<PlannedOperand> operands_;
  Device device_;
};

}  // namespace fusemm::api
