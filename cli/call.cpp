#include "call.hpp"

#include <algorithm>
#include <map>

#include "api/backends.hpp"
#include "core/config_text.hpp"
#include "core/files.hpp"
#include "core/naming.hpp"
#include "core/words.hpp"
#include "devices.hpp"
#include "ir/parse.hpp"
#include "ir/quantizing.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::cli {
namespace {

Options read_options(const ProgramRequest& request) {
  Options options;
  for (const auto& [name, value] : request.options) {
    if (name == "config" && value.starts_with('@')) {
      const std::string json = read_file(value.substr(1));
      options.config.tiling = naming([path = value.substr(1)] { return text("'{}': ", path); },
                                     [&] { return parse_tiling(json); });
    } else {
      set_option(options, name, value);
    }
  }
  return api::resolve(options);
}

/// What follows each "NAME=", in the order of the program's arguments.
std::vector<std::string> values_for(const std::vector<std::string>& names,
                                    const std::vector<std::string>& given) {
  std::map<std::string, std::string> by_name;
  for (const std::string& argument : given) {
    const std::size_t equals = argument.find('=');
    if (equals == std::string::npos)
      throw InvalidArgument(text("argument '{}' is not of the form NAME=VALUE", argument));
    const std::string name = argument.substr(0, equals);
    if (std::find(names.begin(), names.end(), name) == names.end()) {
      throw InvalidArgument(text("the program has no argument '{}': it takes {}", name, join(names, ", ")));
    }
    if (!by_name.emplace(name, argument.substr(equals + 1)).second) {
      throw InvalidArgument(text("argument '{}' is given twice", name));
    }
  }
  std::vector<std::string> values;
  for (const std::string& name : names) {
    if (!by_name.contains(name)) {
      throw InvalidArgument(text("argument '{}' is missing: the program takes {}", name, join(names, ", ")));
    }
    values.push_back(by_name[name]);
  }
  return values;
}

std::optional<ir::Term> to_constant(std::string_view value) {
  if (value == "true" || value == "false") return value == "true";
  if (const std::optional<std::int64_t> integer = to_number<std::int64_t>(value)) return *integer;
  return std::nullopt;
}

Quantized without_memory(const QuantizedForm& form, DType dtype, Device device) {
  quantization::check_form(form, dtype);
  return Quantized(std::make_shared<const Quantized::State>(Quantized::State{form, dtype, device}));
}

}  // namespace

InputTensor describe_tensor(std::string_view value, std::string_view default_dtype) {
  std::vector<std::string_view> parts = split(value, ":");
  const bool is_transposed = parts.size() > 1 && parts.back() == "t";
  if (is_transposed) parts.pop_back();
  if (parts.size() == 1 && !default_dtype.empty()) parts.push_back(default_dtype);
  if (parts.size() != 2 && parts.size() != 4) {
    throw InvalidArgument(
        text("'{}' is not of the form SIZES:TYPE, as in 64x32:bf16, or SIZES:TYPE:CODES:BLOCK, as in "
             "64x32:bf16:int4:row",
             value));
  }

  Dims shape;
  for (const std::string_view word :
       parts[0].empty() ? std::vector<std::string_view>() : split(parts[0], "x")) {
    const std::optional<std::int64_t> size = to_number<std::int64_t>(word);
    if (!size || *size < 0) throw InvalidArgument(text("'{}' in '{}' is not a size", word, value));
    shape.push_back(*size);
  }
  TensorView tensor(nullptr, parse_dtype(parts[1]), shape);
  if (is_transposed) {
    const int last = shape.size() - 1;
    if (last < 1) throw InvalidArgument(text("'{}' has too few axes to be transposed", value));
    tensor.strides[last - 1] = 1;
    tensor.strides[last] = shape[last - 1];
    std::swap(shape[last - 1], shape[last]);
  }
  if (parts.size() == 2) return tensor;
  return without_memory({.type = parse_code_type(parts[2]),
                         .shape = shape,
                         .block = parse_block_shape(parts[3]),
                         .transposed = is_transposed},
                        tensor.dtype, Device::cpu());
}

std::string describe_type(const TensorView& tensor) {
  return text("{} {}", to_string(tensor.dtype), to_string(tensor.shape));
}

ProgramCall::ProgramCall(const ProgramRequest& request, const TensorReader& read_tensor)
    : options_(read_options(request)), device_(choose_device(request.device, options_)) {
  const ir::ParsedProgram program(request.program.starts_with('@') ? read_file(request.program.substr(1))
                                                                   : request.program);
  const std::vector<std::string>& names = program.argument_names();
  const std::vector<std::string> values = values_for(names, request.arguments);

  ir::Builder builder(options_.batch_invariant);
  std::vector<ir::Term> terms;
  for (std::size_t index = 0; index < names.size(); ++index) {
    const std::string& name = names[index];
    if (const std::optional<ir::Term> constant = to_constant(values[index])) {
      terms.push_back(*constant);
      continue;
    }
    if (const std::optional<double> scalar = to_number<double>(values[index])) {
      arguments_.emplace_back(*scalar);
    } else {
      InputTensor tensor = naming([&] { return text("argument '{}': ", name); },
                                  [&] { return read_tensor(name, values[index]); });
      if (const auto* quantized = std::get_if<Quantized>(&tensor)) {
        quantized_.emplace(arguments_.size(), *quantized);
        arguments_.emplace_back(without_memory(quantized->state()->form, quantized->dtype(), device_));
      } else {
        std::get<TensorView>(tensor).device = device_;
        arguments_.emplace_back(std::get<TensorView>(tensor));
      }
    }
    terms.emplace_back(api::declare(builder, name, arguments_.back()));
  }
  traced_ = std::make_unique<api::Specialization>(builder.finish(program.evaluate(terms)), options_);
  for (const ir::NodeId result : traced_->graph().results) {
    if (ir::is_quantized_as(traced_->graph().nodes[result], ir::QuantizedAs::memory))
      throw Unsupported("the command has no file for a quantized result: return dequantize() of it");
  }
  for (const TensorType& type : traced_->result_types())
    results_.emplace_back(nullptr, type.dtype, type.shape, device_);
}

void ProgramCall::place(const std::function<void*(const TensorView&, std::optional<std::size_t>)>& place) {
  for (std::size_t position = 0; position < arguments_.size(); ++position) {
    Argument& argument = arguments_[position];
    if (argument.is_scalar() || argument.form() != nullptr) continue;
    TensorView tensor = argument.tensor();
    tensor.data = place(tensor, position);
    argument = tensor;
  }
  for (std::size_t index = 0; index < results_.size(); ++index) {
    if (const std::optional<int> updated = updated_argument(traced_->graph(), index)) {
      results_[index] = arguments_[*updated].tensor();
    } else {
      results_[index].data = place(results_[index], std::nullopt);
    }
  }
}

void ProgramCall::place_quantized(const std::function<Quantized(const Quantized&, std::size_t)>& place) {
  for (const auto& [position, quantized] : quantized_) arguments_[position] = place(quantized, position);
}

}  // namespace fusemm::cli
