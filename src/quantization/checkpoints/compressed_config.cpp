#include "quantization/checkpoints/compressed_config.hpp"

#include <algorithm>

#include "core/quantized_form.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"

namespace fusemm::quantization {
namespace {

using nlohmann::json;

/// A way to store codes. Integers may have fewer bits than `type`, if they are not packed.
struct CompressedFormat {
  std::string_view name;
  CodeType type;
  bool is_packed;
};

constexpr CompressedFormat kCompressedFormats[] = {
    {"pack-quantized", CodeType::int8, true},       {"pack-quantized", CodeType::int4, true},
    {"pack-quantized", CodeType::int2, true},       {"int-quantized", CodeType::int8, false},
    {"naive-quantized", CodeType::int8, false},     {"naive-quantized", CodeType::e4m3, false},
    {"float-quantized", CodeType::e4m3, false},     {"mxfp8-quantized", CodeType::e4m3, false},
    {"mxfp4-pack-quantized", CodeType::e2m1, true}, {"nvfp4-pack-quantized", CodeType::e2m1, true}};

BlockShape block_of_strategy(const json& weights) {
  const std::string strategy = weights.at("strategy");
  if (strategy == "tensor") return BlockShape::tensor();
  if (strategy == "channel") return BlockShape::row();
  if (strategy == "group" || strategy == "tensor_group")
    return BlockShape::group(io::integer_of(weights.at("group_size")));
  if (strategy != "block") {
    throw Unsupported(
        text("strategy '{}' is not tensor, channel, group, tensor_group or block", printable(strategy)));
  }
  const std::vector<std::int64_t> sizes = io::integers_of(weights.at("block_structure"));
  if (sizes.size() != 2) throw InvalidArgument("block_structure must be two numbers");
  return BlockShape::tile(sizes[0], sizes[1]);
}

/// A group of a mixed checkpoint that names no format may have any.
void add_schemes(const json& weights, std::string_view format, std::vector<CompressedScheme>& schemes) {
  const std::int64_t bits = io::integer_of(weights.at("num_bits"));
  const std::string kind = weights.at("type");
  const json order = member_of(weights, "actorder");
  bool is_known = false;
  for (const CompressedFormat& known : kCompressedFormats) {
    const bool holds_bits = bits == bits_of(known.type) || (kind == "int" && !known.is_packed && bits < 8);
    if ((format != known.name && format != "mixed-precision") ||
        kind != (is_integer(known.type) ? "int" : "float") || !holds_bits) {
      continue;
    }
    is_known = true;
    const CompressedScheme scheme{
        .type = known.type,
        .is_packed = known.is_packed,
        .block = block_of_strategy(weights),
        .is_symmetric = weights.at("symmetric").get<bool>(),
        .has_exponent_scales = known.name.starts_with("mx"),
        .has_global_scale = known.name.starts_with("nv"),
        .has_group_indices = order == "group" || order == "dynamic" || order == true};
    if (std::ranges::find(schemes, scheme) == schemes.end()) schemes.push_back(scheme);
  }
  if (is_known) return;
  throw Unsupported(text("fusemm cannot read weights of type '{}' with num_bits {} in the format '{}'",
                         printable(kind), bits, printable(format)));
}

void check_weights_are_whole(const ModelConfig& model) {
  if (!model.find({"transform_config"}).empty()) {
    throw Unsupported("it has a transform_config, so its weights are not the model's own");
  }
  const json format = member_of(model.find({"sparsity_config"}), "format");
  if (!format.is_null() && format != "dense") {
    throw Unsupported(text("its sparsity_config has the format '{}', but only 'dense' is read",
                           printable(format.get<std::string>())));
  }
}

}  // namespace

CompressedConfig read_compressed_config(const ModelConfig& model) {
  check_weights_are_whole(model);
  CompressedConfig read;
  const json groups = model.find({"config_groups"});
  if (groups.is_null()) return read;
  for (const auto& [name, group] : groups.get<json::object_t>()) {
    const json weights = group.value("weights", json());
    if (weights.is_null()) continue;
    const json own_format = member_of(group, "format");
    const std::string format = own_format.is_null() ? model.get({"format"}) : own_format;
    if (format == "dense") {
      read.has_dense_group = true;
      continue;
    }
    try {
      add_schemes(weights, format, read.schemes);
    } catch (const Unsupported& error) {
      read.refusals.push_back(text("in config group '{}', {}", printable(name), error.what()));
    }
  }
  return read;
}

}  // namespace fusemm::quantization
