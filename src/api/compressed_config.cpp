#include "api/compressed_config.hpp"

#include <algorithm>

#include "core/files.hpp"
#include "core/json.hpp"
#include "core/quantized_form.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/arguments.hpp"

namespace fusemm::api {
namespace {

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

const Json* member_of(const Json& object, std::string_view name) {
  const Json* found = object.find(name);
  return found == nullptr || found->is_null() ? nullptr : found;
}

/// A model of several parts keeps the settings of its language model apart.
const Json* setting_of(const Json& file, std::string_view name, std::string_view older_name) {
  for (const Json* holder : {&file, member_of(file, "text_config")}) {
    for (const std::string_view key : {name, older_name}) {
      if (const Json* found = holder == nullptr ? nullptr : member_of(*holder, key)) return found;
    }
  }
  return nullptr;
}

BlockShape block_of_strategy(const Json& weights) {
  const std::string& strategy = weights.at("strategy").string();
  if (strategy == "tensor") return BlockShape::tensor();
  if (strategy == "channel") return BlockShape::row();
  if (strategy == "group" || strategy == "tensor_group")
    return BlockShape::group(weights.at("group_size").integer());
  if (strategy != "block") {
    throw Unsupported(
        text("strategy '{}' is not tensor, channel, group, tensor_group or block", printable(strategy)));
  }
  const Json::Items& sizes = weights.at("block_structure").items();
  if (sizes.size() != 2) throw InvalidArgument("block_structure must be two numbers");
  return BlockShape::tile(sizes[0].integer(), sizes[1].integer());
}

/// A group of a mixed checkpoint that names no format may have any.
void add_schemes(const Json& weights, std::string_view format, std::vector<CompressedScheme>& schemes) {
  const std::int64_t bits = weights.at("num_bits").integer();
  const std::string& kind = weights.at("type").string();
  bool is_known = false;
  for (const CompressedFormat& known : kCompressedFormats) {
    const bool holds_bits = bits == bits_of(known.type) || (kind == "int" && !known.is_packed && bits < 8);
    if ((format != known.name && format != "mixed-precision") ||
        kind != (is_integer(known.type) ? "int" : "float") || !holds_bits) {
      continue;
    }
    is_known = true;
    const CompressedScheme scheme{.type = known.type,
                                  .is_packed = known.is_packed,
                                  .block = block_of_strategy(weights),
                                  .is_symmetric = weights.at("symmetric").flag(),
                                  .has_exponent_scales = known.name.starts_with("mx"),
                                  .has_global_scale = known.name.starts_with("nv")};
    if (std::ranges::find(schemes, scheme) == schemes.end()) schemes.push_back(scheme);
  }
  if (is_known) return;
  throw Unsupported(text("fusemm cannot read weights of type '{}' with num_bits {} in the format '{}'",
                         printable(kind), bits, printable(format)));
}

void check_weights_are_whole(const Json& config) {
  const Json* transforms = member_of(config, "transform_config");
  if (transforms != nullptr && !transforms->members().empty()) {
    throw Unsupported("it has a transform_config, so its weights are not the model's own");
  }
  const Json* sparsity = member_of(config, "sparsity_config");
  const Json* format = sparsity == nullptr ? nullptr : member_of(*sparsity, "format");
  if (format != nullptr && format->string() != "dense") {
    throw Unsupported(text("its sparsity_config has the format '{}', but only 'dense' is read",
                           printable(format->string())));
  }
}

}  // namespace

CompressedConfig read_compressed_config(const std::string& path) {
  const Json file = Json::parse(read_file(path));
  const Json* config = setting_of(file, "quantization_config", "compression_config");
  if (config == nullptr) throw InvalidArgument("it has no quantization_config");
  check_weights_are_whole(*config);
  CompressedConfig read;
  if (const Json* dtype = setting_of(file, "dtype", "torch_dtype")) {
    const std::optional<DType> named = ir::dtype_named(dtype->string());
    if (named >= DType::f16) read.dtype = named;
  }
  for (const auto& [name, group] : config->at("config_groups").members()) {
    const Json* weights = member_of(group, "weights");
    if (weights == nullptr) continue;
    const Json* own_format = member_of(group, "format");
    const std::string& format = (own_format != nullptr ? *own_format : config->at("format")).string();
    if (format == "dense") {
      read.has_dense_group = true;
      continue;
    }
    try {
      add_schemes(*weights, format, read.schemes);
    } catch (const Unsupported& error) {
      read.refusals.push_back(text("in config group '{}', {}", printable(name), error.what()));
    }
  }
  return read;
}

}  // namespace fusemm::api
