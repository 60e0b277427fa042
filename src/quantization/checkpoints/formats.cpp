#include "quantization/checkpoints/formats.hpp"

#include <algorithm>
#include <array>

#include "core/interrupt.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::quantization {
namespace {

struct QuantMethod {
  std::string_view name;
  StoredWeights (*find)(const ModelConfig&, PartFinder&);
};

constexpr QuantMethod kQuantMethods[] = {{"awq", find_awq_weights},
                                         {"compressed-tensors", find_compressed_weights},
                                         {"fbgemm_fp8", find_fp8_weights},
                                         {"fp8", find_fp8_weights},
                                         {"gptq", find_gptq_weights},
                                         {"modelopt", find_modelopt_weights},
                                         {"mxfp4", find_mxfp4_weights},
                                         {"mxfp8", find_fp8_weights},
                                         {"sparseml", find_compressed_weights}};

StoredWeights find_by_method(const ModelConfig& config, PartFinder& parts) {
  if (config.method().empty()) return find_state_dict_weights(parts);
  for (const QuantMethod& method : kQuantMethods) {
    if (method.name == config.method()) return method.find(config, parts);
  }
  throw Unsupported(text("its quant_method is '{}', but the known ones are {}", printable(config.method()),
                         join(kQuantMethods, ", ", [](const QuantMethod& method) { return method.name; })));
}

}  // namespace

StoredPart PartFinder::take(const std::string& name) {
  const TensorView header = shards_.describe(name);
  taken_.insert(name);
  return {name, header.dtype, header.shape};
}

std::optional<StoredPart> PartFinder::take_if_present(const std::string& name) {
  if (!shards_.contains(name)) return std::nullopt;
  return take(name);
}

std::set<std::string> PartFinder::renamed(std::string_view ending, std::string_view replacement) const {
  std::set<std::string> names;
  for (std::string& name : shards_.names()) {
    if (name.ends_with(ending))
      names.insert(name.replace(name.size() - ending.size(), ending.size(), replacement));
  }
  return names;
}

std::set<std::string> PartFinder::names_of_codes() const {
  constexpr std::array kEndings = {"weight", "_packed", "qzeros", "blocks", "_proj"};
  std::set<std::string> names;
  for (const std::string& name : shards_.names()) {
    const bool is_named_so =
        std::ranges::any_of(kEndings, [&](const char* end) { return name.ends_with(end); });
    const bool has_scales = shards_.contains(name + "_scale") || shards_.contains(name + "_scale_inv");
    if ((is_named_so || has_scales) && !shards_.is_wide_float(name)) names.insert(name);
  }
  return names;
}

StoredWeights describe_weights(const std::set<std::string>& names,
                               const std::function<StoredWeight(const std::string&)>& describe) {
  StoredWeights weights;
  for (const std::string& name : names) {
    stop_if_interrupted();
    io::naming_json(text("in '{}', ", printable(name)),
                    [&] { weights.emplace(name, describe(name)).first->second.check(); });
  }
  return weights;
}

std::string layer_of_weight(const std::string& name) { return name.substr(0, name.rfind("weight")); }

DType acting_dtype(const ModelConfig& config, const StoredPart& scales) {
  return config.dtype().value_or(scales.dtype < DType::f16 ? DType::bf16 : scales.dtype);
}

StoredWeights find_weights(const ModelConfig& config, PartFinder& parts) {
  StoredWeights weights = find_by_method(config, parts);
  for (const auto& weight : weights) {
    if (!parts.shards().contains(weight.first) || parts.is_taken(weight.first)) continue;
    throw InvalidArgument(text("it has '{}' both quantized and plain", printable(weight.first)));
  }
  for (const std::string& name : parts.names_of_codes()) {
    if (parts.is_taken(name)) continue;
    throw Unsupported(
        text("'{}' holds codes, but {}", printable(name),
             config.method().empty()
                 ? "there is no config.json with a quantization_config that says how to read them"
                 : text("the quant_method '{}' has no such tensor", config.method())));
  }
  return weights;
}

}  // namespace fusemm::quantization
