#include <algorithm>
#include <filesystem>
#include <set>

#include "call.hpp"
#include "core/naming.hpp"
#include "io/npy.hpp"
#include "io/safetensors.hpp"
#include "location.hpp"
#include "output.hpp"
#include "overwriting.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::cli {
namespace {

/// The norm of what was lost, over the tensor's.
double relative_error(const TensorView& tensor, const Quantized& quantized) {
  io::Array values(DType::f32, tensor.shape);
  dequantize(quantized, values.view());
  const Function error = jit(
      [](const Value& given, const Value& kept) {
        const Value exact = cast(given, DType::f64);
        const Value lost = sum(square(kept - exact));
        return where(lost == 0, lost, sqrt(lost / sum(square(exact))));
      },
      {.strategy = Strategy::automatic});
  double result = 0;
  error({tensor, values.view()}, {{&result, DType::f64, {}}});
  return result;
}

bool is_weight_matrix(const io::Safetensors::TensorInfo& entry) {
  const bool is_wide =
      entry.type == "F16" || entry.type == "BF16" || entry.type == "F32" || entry.type == "F64";
  return is_wide && entry.shape.size() >= 2;
}

/// A tensor of the inputs, under the name that it will have.
struct NamedInput {
  std::string name;
  std::function<io::Array()> read;  ///< Empty if it is left out.
};

/// Reads only headers.
void add_sources(const Location& input, std::vector<NamedInput>& sources) {
  if (!input.is_safetensors()) {
    sources.push_back(
        {std::filesystem::path(input.path).stem(), [input] { return io::read_npy(input.path); }});
    return;
  }
  const auto file = std::make_shared<const io::Safetensors>(input.path);
  // Its scales would pass for weights.
  const auto is_scale = [](const auto& entry) { return entry.first.ends_with(".weight_scale"); };
  if (file->metadata().contains(quantization::kQuantizedKey) ||
      (input.tensor.empty() && std::ranges::any_of(file->entries(), is_scale))) {
    throw InvalidArgument(text("'{}' is already quantized: give the original weights", input.path));
  }
  const auto source = [&](const std::string& name) {
    return NamedInput{name, [file, name] { return file->read(name); }};
  };
  if (!input.tensor.empty()) return sources.push_back(source(input.tensor));
  for (const auto& [name, entry] : file->entries()) {
    sources.push_back(is_weight_matrix(entry) ? source(name) : NamedInput{name});
  }
}

std::set<std::string> names_to_save(const std::vector<NamedInput>& sources) {
  std::set<std::string> names;
  for (const NamedInput& source : sources) {
    if (!source.read || names.insert(source.name).second) continue;
    throw InvalidArgument(text("two inputs are named '{}'", printable(source.name)));
  }
  if (names.empty()) throw InvalidArgument("the inputs have no floating-point matrix");
  return names;
}

}  // namespace

void quantize_files(const QuantizeRequest& request) {
  if (!request.output.ends_with(Location::kSafetensors)) {
    throw InvalidArgument(text("output '{}' must end in .safetensors", request.output));
  }
  const CodeType type = parse_code_type(request.type);
  const BlockShape block = parse_block_shape(request.block);
  const ScaleType scale_type = parse_scale_type(request.scale_dtype);
  std::vector<NamedInput> sources;
  std::vector<std::string> input_paths;
  for (const std::string& given : request.inputs) {
    const Location input(given);
    input_paths.push_back(input.path);
    add_sources(input, sources);
  }
  const std::set<std::string> names = names_to_save(sources);
  check_output(request.output, request.force, input_paths,
               [&] { return find_quantized_loss(request.output, names); });

  NamedQuantized tensors;
  std::string report;
  for (const NamedInput& source : sources) {
    const std::string shown = printable(source.name);
    if (!source.read) {
      report += text("{}: left out\n", shown);
      continue;
    }
    const io::Array array = source.read();
    const Quantized quantized =
        naming([&] { return text("tensor '{}': ", shown); },
               [&] { return fusemm::quantize(array.view(), type, block, scale_type); });
    tensors.emplace(source.name, quantized);
    report += text("{}: {}, error {:.2f}%\n", shown, describe_type(array.view()),
                   100 * relative_error(array.view(), quantized));
  }
  save_quantized(request.output, tensors, nullptr, request.force);
  print(report);
}

}  // namespace fusemm::cli
