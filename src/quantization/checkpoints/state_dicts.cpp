// The state_dict of fusemm's own PyTorch layers. NAME is a weight's description, as the bytes of JSON, and
// NAME.data and so on are its QuantizedParts.

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"
#include "quantization/checkpoints/formats.hpp"

namespace fusemm::quantization {
namespace {

constexpr std::int64_t kStateDictVersion = 1;

nlohmann::json read_description(const std::string& name, PartFinder& parts) {
  const StoredPart part = parts.take(name);
  if (part.dtype != DType::u8 || part.shape.size() != 1) part.refuse("the bytes of a description");
  const io::Array source = parts.shards().read(name);
  nlohmann::json description = io::parse_json(std::string(source.bytes.begin(), source.bytes.end()));
  if (const std::int64_t version = io::integer_of(description.at("version")); version != kStateDictVersion)
    throw Unsupported(text("it has version {}, but this release reads only {}", version, kStateDictVersion));
  return description;
}

StoredWeight describe_layer_weight(const std::string& name, PartFinder& parts) {
  const nlohmann::json description = read_description(name, parts);
  const auto listed = description.at("parts").get<std::set<std::string>>();
  const auto take_if_listed = [&](const std::string& part) {
    return listed.contains(part) ? std::optional(parts.take(name + "." + part)) : std::nullopt;
  };
  StoredWeight weight{parts.take(name + ".data"), parts.take(name + ".scales")};
  weight.form.type = parse_code_type(description.at("type").get<std::string>());
  weight.form.block = parse_block_shape(description.at("block").get<std::string>());
  weight.form.shape = Dims(io::integers_of(description.at("shape")));
  weight.dtype = parse_dtype(description.at("dtype").get<std::string>());
  weight.is_grouped_by_outputs = description.at("transposed").get<bool>();
  weight.zero_points = take_if_listed("zero_points");
  weight.global_scale = take_if_listed("tensor_scale");
  weight.column_order = take_if_listed("column_order");
  return weight;
}

}  // namespace

StoredWeights find_state_dict_weights(PartFinder& parts) {
  std::set<std::string> names = parts.renamed(".data", "");
  std::erase_if(names, [&](const std::string& name) { return !parts.shards().contains(name); });
  return describe_weights(names, [&](const std::string& name) { return describe_layer_weight(name, parts); });
}

}  // namespace fusemm::quantization
