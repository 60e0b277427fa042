#include "api/signature.hpp"

#include "api/layouts.hpp"

namespace fusemm::api {
namespace {

std::string describe_form(const QuantizedForm& form) {
  const char* zero_points = form.has_wide_zero_points ? ", f32 zero points" : ", zero points";
  return text("{} codes, {} scales, block {}{}{}{}", to_string(form.type), to_string(form.scale_type),
              to_string(form.block), form.has_zero_points ? zero_points : "",
              form.has_column_order ? ", a column order" : "", form.transposed ? ", transposed" : "");
}

}  // namespace

CallSignature::CallSignature(const Operands& operands)
    : argument_names_(operands.argument_names.begin(), operands.argument_names.end()),
      device_(device_of(operands)) {
  for (std::size_t index = 0; index < operands.size(); ++index)
    operands_.push_back(planned_from(operands, index));
}

Operands CallSignature::match(std::span<const Argument> arguments,
                              std::span<const TensorView> results) const {
  const Operands operands{argument_names_, arguments, results};
  if (arguments.size() != argument_names_.size() || operands.size() != operands_.size()) {
    throw InvalidArgument(text("the launch takes {} arguments ({}) and {} outputs, but {} and {} were given",
                               argument_names_.size(), join(argument_names_, ", "),
                               operands_.size() - argument_names_.size(), arguments.size(), results.size()));
  }
  for (std::size_t index = 0; index < operands.size(); ++index) check(operands, index);
  return operands;
}

CallSignature::PlannedOperand CallSignature::planned_from(const Operands& operands, std::size_t index) {
  const TensorView* view = operands.tensor(index);
  if (view == nullptr) return {.is_scalar = true};
  check_stride_count(*view, [&] { return operands.name(index); });
  return {.type = {view->dtype, view->shape},
          .split_axis = index < operands.arguments.size() ? operands.arguments[index].split_axis() : -1,
          .layout = layout_of(operands, index)};
}

std::string CallSignature::describe(const PlannedOperand& operand) {
  if (operand.is_scalar) return "a scalar";
  const std::string type = text("{} {}", to_string(operand.type.dtype), to_string(operand.type.shape));
  if (operand.layout.quantized) return text("{} ({})", type, describe_form(*operand.layout.quantized));
  return operand.split_axis < 0 ? type : text("packed as {}", type);
}

void CallSignature::check(const Operands& operands, std::size_t index) const {
  const auto refuse = [&](const std::string& given, const std::string& wanted) {
    throw InvalidArgument(text("{} {}, but the launch was prepared for {}: prepare another",
                               operands.name(index), given, wanted));
  };
  const PlannedOperand given = planned_from(operands, index);
  const PlannedOperand& wanted = operands_[index];
  if (given.is_scalar != wanted.is_scalar || given.type != wanted.type ||
      given.split_axis != wanted.split_axis || given.layout.quantized != wanted.layout.quantized) {
    refuse("is " + describe(given), describe(wanted));
  }
  if (given.is_scalar) return;
  const TensorView& view = *operands.tensor(index);
  if (view.device != device_) refuse("is on " + to_string(view.device), to_string(device_));
  if (given.layout.strides != wanted.layout.strides)
    refuse("has strides " + to_string(given.layout.strides), to_string(wanted.layout.strides));
  if (given.layout.alignment < wanted.layout.alignment) {
    refuse(text("is at address {}, which is aligned to {} bytes", view.data, given.layout.alignment),
           text("{}", wanted.layout.alignment));
  }
}

}  // namespace fusemm::api
