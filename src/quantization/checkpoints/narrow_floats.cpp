// The formats that hold fp8 or fp4 codes as Quantized takes them: fp8, ModelOpt's, and gpt-oss's MXFP4.
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "quantization/checkpoints/formats.hpp"

namespace fusemm::quantization {
namespace {

constexpr std::int64_t kMxGroup = 32;

/// Some models stack their experts as [experts, inputs, outputs]. The hidden size tells, unless they are
/// square.
bool has_inputs_first(const StoredPart& codes, const ModelConfig& config) {
  const bool is_down = codes.name.ends_with("down_proj");
  if (codes.shape.size() != 3 || (!is_down && !codes.name.ends_with("up_proj"))) return false;
  if (codes.shape[1] != codes.shape[2])
    return config.of_model({"hidden_size"}) == codes.shape[is_down ? 2 : 1];
  const nlohmann::json model = config.of_model({"model_type"});
  return model == "gpt_oss" || model == "llama4" || model == "llama4_text" || model == "qwen3_vl_moe";
}

/// For scales that do not divide a row.
BlockShape block_of_whole_rows(const StoredWeight& weight) {
  const Dims& shape = weight.form.shape;
  const std::int64_t count = element_count(weight.scales.shape);
  if (count == 1) return BlockShape::tensor();
  if (shape.size() == 3 && count == shape[0]) return BlockShape::tile(shape[1], shape[2]);
  if (shape.size() == 3 && weight.scales.shape == Dims{shape[0], 2, 1} && shape[1] % 2 == 0) {
    return BlockShape::tile(shape[1] / 2, shape[2]);  // An expert's gate and up projections have one each.
  }
  // One for each column of a square weight would pass for one for each row.
  if (weight.scales.shape.size() == shape.size() && weight.scales.matrix_shape()[shape.size() - 1] != 1) {
    weight.scales.refuse("one scale, or one for each output, since the config gives no block size");
  }
  return BlockShape::row();
}

StoredWeight fp8_weight(StoredPart codes, StoredPart scales, std::optional<BlockShape> tile,
                        const ModelConfig& config) {
  if (codes.dtype != DType::e4m3 && codes.dtype != DType::e5m2)
    codes.refuse("e4m3 or e5m2, since it has scales");
  codes.is_transposed = has_inputs_first(codes, config);
  scales.is_transposed = codes.is_transposed && scales.shape.size() == codes.shape.size();
  if (codes.is_transposed && tile) std::swap(tile->rows, tile->columns);
  StoredWeight weight{.codes = codes, .scales = scales, .dtype = acting_dtype(config, scales)};
  weight.form = {codes.dtype == DType::e4m3 ? CodeType::e4m3 : CodeType::e5m2, codes.matrix_shape()};
  weight.form.block = tile ? *tile : block_of_whole_rows(weight);
  return weight;
}

StoredWeight fp4_weight(const StoredPart& codes, const StoredPart& scales, DType scale_dtype,
                        std::int64_t group, const ModelConfig& config) {
  if (codes.dtype != DType::u8 && codes.dtype != DType::i8) codes.refuse("bytes, with two codes in each");
  if (scales.dtype != scale_dtype) scales.refuse(to_string(scale_dtype));
  Dims shape = codes.matrix_shape();
  shape[shape.size() - 1] *= 2;
  return {codes, scales, {CodeType::e2m1, shape, BlockShape::group(group)}, acting_dtype(config, scales)};
}

std::optional<BlockShape> read_weight_block_size(const ModelConfig& config) {
  const nlohmann::json given = config.find({"weight_block_size"});
  if (given.is_null()) return std::nullopt;
  const std::vector<std::int64_t> sizes = io::integers_of(given);
  if (sizes.size() != 2) throw InvalidArgument("weight_block_size must be two numbers");
  return BlockShape::tile(sizes[0], sizes[1]);
}

/// All of them multiply, whatever their name says.
StoredPart take_fp8_scales(const std::string& name, PartFinder& parts) {
  std::vector<std::string> spellings = {name + "_scale_inv", name + "_scale"};
  if (name.ends_with("weight")) spellings.push_back(layer_of_weight(name) + "scale");
  for (const std::string& scales : spellings) {
    if (parts.shards().contains(scales)) return parts.take(scales);
  }
  throw InvalidArgument(text("there is no tensor '{0}_scale_inv' or '{0}_scale'", printable(name)));
}

/// A mixed checkpoint names that of each layer, or of the module that holds its experts.
nlohmann::json modelopt_settings(std::string name, const nlohmann::json& whole,
                                 const nlohmann::json& layers) {
  if (whole.at("quant_algo") != "mixed_precision") return whole;
  for (std::size_t dot = name.size(); dot != std::string::npos; dot = name.rfind('.')) {
    name.resize(dot);
    if (layers.contains(name)) return layers.at(name);
  }
  throw InvalidArgument("it is not among the config's quantized_layers");
}

StoredWeight describe_modelopt(const std::string& name, const nlohmann::json& settings,
                               const ModelConfig& config, PartFinder& parts) {
  const std::string algorithm = in_lower_case(settings.at("quant_algo"));
  const bool is_nvfp4 = algorithm == "nvfp4" || algorithm == "w4a16_nvfp4";
  const bool has_tiles = algorithm == "fp8_pb_wo";
  if (!is_nvfp4 && !has_tiles && algorithm != "fp8" && algorithm != "fp8_per_channel_per_token") {
    throw Unsupported(text("its quant_algo is '{}', which fusemm does not read", printable(algorithm)));
  }
  const std::string layer = name.ends_with("weight") ? layer_of_weight(name) : name + "_";
  if (parts.shards().contains(layer + "pre_quant_scale")) {
    throw Unsupported("it has a pre_quant_scale, so it is not the model's own weight");
  }
  const auto group_or = [&](std::int64_t usual) {
    const nlohmann::json size = member_of(settings, "group_size");
    return size.is_null() ? usual : integer_setting("group_size", size);
  };
  StoredPart codes = parts.take(name);
  StoredPart scales = parts.take(layer + "weight_scale");
  if (has_tiles) return fp8_weight(codes, scales, BlockShape::tile(group_or(128), group_or(128)), config);
  if (!is_nvfp4) return fp8_weight(codes, scales, std::nullopt, config);

  // A stack with its inputs first is packed and grouped along them all the same.
  codes.is_transposed = scales.is_transposed = codes.shape.size() == 3 && scales.shape.size() == 3 &&
                                               codes.shape[1] != scales.shape[1] &&
                                               codes.shape[2] == scales.shape[2];
  StoredWeight weight = fp4_weight(codes, scales, DType::e4m3, group_or(16), config);
  weight.global_scale = parts.take(layer + "weight_scale_2");
  return weight;
}

}  // namespace

StoredWeights find_fp8_weights(const ModelConfig& config, PartFinder& parts) {
  const std::optional<BlockShape> tile = reading_settings([&] { return read_weight_block_size(config); });
  std::set<std::string> names = parts.names_of_codes();
  names.merge(parts.renamed("_scale_inv", ""));
  names.merge(parts.renamed("weight_scale", "weight"));
  return describe_weights(names, [&](const std::string& name) {
    const StoredPart codes = parts.take(name);
    const StoredPart scales = take_fp8_scales(name, parts);
    // DeepSeek's experts in fp4, and a table of embeddings with one scale, lie among weights in tiles.
    if (codes.dtype == DType::i8) return fp4_weight(codes, scales, DType::u8, kMxGroup, config);
    const bool has_one_scale = scales.name.ends_with("_scale") && element_count(scales.shape) == 1;
    return fp8_weight(codes, scales, has_one_scale ? std::nullopt : tile, config);
  });
}

StoredWeights find_modelopt_weights(const ModelConfig& config, PartFinder& parts) {
  std::set<std::string> names = parts.names_of_codes();
  names.merge(parts.renamed(".weight_scale", ".weight"));
  names.merge(parts.renamed("_weight_scale", ""));
  if (names.empty()) return {};  // Only its cache of keys and values is quantized.
  const nlohmann::json whole = reading_settings([&] {
    return nlohmann::json{{"quant_algo", config.get({"quant_algo"})},
                          {"group_size", config.find({"group_size"})}};
  });
  const nlohmann::json layers = config.find({"quantized_layers"});
  return describe_weights(names, [&](const std::string& name) {
    return describe_modelopt(name, modelopt_settings(name, whole, layers), config, parts);
  });
}

StoredWeights find_mxfp4_weights(const ModelConfig& config, PartFinder& parts) {
  std::set<std::string> names = parts.renamed("_blocks", "");
  names.merge(parts.renamed("_proj_scales", "_proj"));
  return describe_weights(names, [&](const std::string& name) {
    StoredPart codes = parts.take(name + "_blocks");
    const StoredPart scales = parts.take(name + "_scales");
    Dims blocks = scales.matrix_shape();
    blocks.push_back(kMxGroup / 2);
    codes.require(DType::u8, blocks);
    codes.shape = scales.shape;
    codes.shape[codes.shape.size() - 1] *= kMxGroup / 2;
    return fp4_weight(codes, scales, DType::u8, kMxGroup, config);
  });
}

}  // namespace fusemm::quantization
