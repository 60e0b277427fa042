// GPTQ and AWQ: qweight, qzeros and scales, all with the inputs first. They differ in how qweight is packed.
#include <algorithm>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "quantization/checkpoints/formats.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::quantization {
namespace {

struct GroupedIntegers {
  std::int64_t bits = 4;
  std::int64_t group_size = -1;  ///< -1 is a whole row.
};

struct GptqSettings {
  GroupedIntegers integers;
  bool is_first_version = true;
  bool is_by_gptqmodel = false;
  bool is_symmetric = false;
  bool needs_group_indices = false;
  bool differs_by_layer = false;
};

GroupedIntegers read_grouped_integers(const ModelConfig& config) {
  return {config.integer({"bits", "w_bit"}), config.integer({"group_size", "q_group_size"})};
}

/// The name of the layout, which must be one of `known`. The first is the default.
std::string read_layout(const ModelConfig& config, ModelConfig::Spellings names,
                        std::initializer_list<std::string_view> known) {
  const nlohmann::json named = config.find(names);
  std::string layout = named.is_null() ? std::string(*known.begin()) : named.get<std::string>();
  if (std::ranges::count(known, layout) > 0) return layout;
  throw Unsupported(
      text("{} is '{}', but fusemm reads only {}", *names.begin(), printable(layout), join(known, " and ")));
}

GptqSettings read_gptq_settings(const ModelConfig& config) {
  if (config.flag({"is_marlin_format"}))
    throw Unsupported("is_marlin_format is set, and that layout is not read");
  const nlohmann::json meta = config.find({"meta"});
  if (!config.find({"rotation"}).is_null() || !member_of(meta, "rotation").is_null()) {
    throw Unsupported("there is a rotation, so its weights are not the model's own");
  }
  const GroupedIntegers integers = read_grouped_integers(config);
  return {
      .integers = integers,
      .is_first_version = read_layout(config, {"checkpoint_format", "format"}, {"gptq", "gptq_v2"}) == "gptq",
      .is_by_gptqmodel = member_of(meta, "quantizer").dump().find("gptqmodel") != std::string::npos,
      .is_symmetric = config.flag({"sym"}),
      .needs_group_indices =
          config.flag({"desc_act"}) && !config.flag({"static_groups"}) && integers.group_size != -1,
      .differs_by_layer = !config.find({"dynamic"}).empty()};
}

/// Any one part is enough to find a weight, so that one that has lost the others is refused.
std::set<std::string> qweight_names(const PartFinder& parts) {
  std::set<std::string> names;
  for (const char* part : {"qweight", "qzeros"}) names.merge(parts.renamed(part, "weight"));
  return names;
}

StoredPart take_transposed(const std::string& name, PartFinder& parts,
                           std::optional<WordPacking> packing = {}) {
  StoredPart part = parts.take(name);
  part.is_transposed = true;
  part.packing = packing;
  return part;
}

StoredWeight take_qweight_parts(const std::string& layer, const ModelConfig& config, PartFinder& parts) {
  StoredWeight weight{.codes = take_transposed(layer + "qweight", parts),
                      .scales = take_transposed(layer + "scales", parts)};
  weight.dtype = acting_dtype(config, weight.scales);
  return weight;
}

/// Codes of 3 bits are widened to 4.
void set_integer_form(StoredWeight& weight, const GroupedIntegers& integers, std::int64_t inputs) {
  Dims shape = weight.scales.matrix_shape();
  shape[shape.size() - 1] = inputs;
  const CodeType type = integers.bits == 2   ? CodeType::int2
                        : integers.bits == 8 ? CodeType::int8
                                             : CodeType::int4;
  weight.form = {type, shape,
                 integers.group_size == -1 ? BlockShape::row() : BlockShape::group(integers.group_size)};
  check_form(weight.form, weight.dtype);
  if (weight.scales.dtype < DType::f16) weight.scales.refuse("f16, bf16 or f32");
  weight.scales.require(weight.scales.dtype, BlockGrid(weight.form).shape);
}

std::int64_t last_size(const Dims& shape) { return shape.empty() ? 1 : shape[shape.size() - 1]; }

/// The config picks a layer's own settings by regular expressions. Its tensors tell the same.
GroupedIntegers integers_of_layer(const io::Shards& shards, const StoredPart& indices, std::int64_t words) {
  std::vector<std::int64_t> groups = read_integers(shards, indices);
  if (groups.empty()) indices.refuse("an integer for each column");
  groups.resize(last_size(indices.shape));
  return {words * 32 / std::ssize(groups), std::ranges::count(groups, 0)};
}

StoredWeight describe_gptq(const std::string& layer, const GptqSettings& settings, const ModelConfig& config,
                           PartFinder& parts) {
  StoredWeight weight = take_qweight_parts(layer, config, parts);
  const bool needs_indices = settings.needs_group_indices || settings.differs_by_layer;
  const auto indices = needs_indices ? parts.take(layer + "g_idx") : parts.take_if_present(layer + "g_idx");
  const std::int64_t words = last_size(weight.codes.matrix_shape());
  const GroupedIntegers integers = settings.differs_by_layer && indices
                                       ? integers_of_layer(parts.shards(), *indices, words)
                                       : settings.integers;
  if (integers.bits < 2 || (integers.bits > 4 && integers.bits != 8)) {
    throw Unsupported(text("it has {} bits, but fusemm reads 2, 3, 4 and 8", integers.bits));
  }
  const int bits = static_cast<int>(integers.bits);
  set_integer_form(weight, integers, indices ? last_size(indices->shape) : words * 32 / bits);
  weight.group_indices = indices;
  weight.codes.packing = WordPacking{bits};
  weight.zero_points = take_transposed(layer + "qzeros", parts, WordPacking{.bits = bits, .runs_down = true});
  weight.is_said_to_be_symmetric = settings.is_symmetric;
  if (settings.is_first_version) {
    weight.zero_point_bias =
        settings.is_by_gptqmodel && bits != 3 ? ZeroPointBias::by_word : ZeroPointBias::by_field;
  }
  return weight;
}

}  // namespace

StoredWeights find_gptq_weights(const ModelConfig& config, PartFinder& parts) {
  const GptqSettings settings = reading_settings([&] { return read_gptq_settings(config); });
  return describe_weights(qweight_names(parts), [&](const std::string& name) {
    return describe_gptq(layer_of_weight(name), settings, config, parts);
  });
}

StoredWeights find_awq_weights(const ModelConfig& config, PartFinder& parts) {
  const GroupedIntegers integers = reading_settings([&] {
    read_layout(config, {"version", "format", "checkpoint_format"}, {"gemm"});
    const GroupedIntegers read = read_grouped_integers(config);
    if (read.bits != 4) throw Unsupported(text("bits is {}, but fusemm reads only 4", read.bits));
    return read;
  });
  return describe_weights(qweight_names(parts), [&](const std::string& name) {
    const std::string layer = layer_of_weight(name);
    StoredWeight weight = take_qweight_parts(layer, config, parts);
    set_integer_form(weight, integers, last_size(weight.codes.matrix_shape()));
    weight.codes.packing = WordPacking{.bits = 4, .runs_down = true, .is_interleaved = true};
    weight.zero_points = take_transposed(layer + "qzeros", parts, weight.codes.packing);
    return weight;
  });
}

}  // namespace fusemm::quantization
