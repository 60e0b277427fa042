// compressed-tensors: the codes are in weight or weight_packed, beside weight_scale and the like.
#include <algorithm>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/stored_values.hpp"
#include "quantization/checkpoints/compressed_config.hpp"
#include "quantization/checkpoints/formats.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::quantization {
namespace {

DType dtype_of_stored_codes(const CompressedScheme& scheme) {
  if (!scheme.is_packed) return lower::dtype_of_codes(scheme.type);
  return is_integer(scheme.type) ? DType::i32 : DType::u8;
}

/// All that does not depend on the scheme.
StoredWeight take_compressed_parts(const std::string& name, bool is_packed, const ModelConfig& model,
                                   PartFinder& parts) {
  StoredWeight weight{.codes = parts.take(is_packed ? name + "_packed" : name),
                      .scales = parts.take(name + "_scale"),
                      .zero_points = parts.take_if_present(name + "_zero_point"),
                      .global_scale = parts.take_if_present(name + "_global_scale"),
                      .global_scale_divides = true,
                      .group_indices = parts.take_if_present(name + "_g_idx")};
  Dims& shape = weight.form.shape;
  shape = weight.codes.matrix_shape();
  if (is_packed && weight.codes.dtype == DType::i32) {
    const StoredPart sizes = parts.take(name + "_shape");
    sizes.require(sizes.dtype, {shape.size()});
    shape = Dims(read_integers(parts.shards(), sizes));
  } else if (is_packed) {
    shape[shape.size() - 1] *= 2;
  }
  // Scales have the model's type, but for the narrow ones, and the f32 that 8-bit codes often have.
  const DType scales = weight.scales.dtype;
  weight.dtype = scales < DType::f16 || (scales == DType::f32 && !is_packed)
                     ? acting_dtype(model, weight.scales)
                     : scales;
  return weight;
}

/// Throws InvalidArgument unless the parts fit the scheme.
StoredWeight in_scheme(StoredWeight weight, const CompressedScheme& scheme) {
  weight.form.type = scheme.type;
  weight.form.block = scheme.block;
  if (weight.codes.dtype == DType::i32) {
    weight.codes.packing = WordPacking{bits_of(scheme.type)};
    if (weight.zero_points && weight.zero_points->dtype == DType::i32 &&
        scheme.block != BlockShape::tensor()) {
      weight.zero_points->packing = WordPacking{.bits = bits_of(scheme.type), .runs_down = true};
    }
  }
  if (scheme.has_exponent_scales != (weight.scales.dtype == DType::u8)) {
    weight.scales.refuse("uint8 in the MX formats, and in no others");
  }
  if (scheme.has_global_scale && !weight.global_scale) throw InvalidArgument("it has no weight_global_scale");
  weight.check();
  if (!scheme.is_symmetric && !weight.zero_points)
    throw InvalidArgument("it is not symmetric, but has no weight_zero_point");
  if (scheme.has_group_indices && !weight.group_indices)
    throw InvalidArgument("its groups are in activation order, but it has no weight_g_idx");
  return weight;
}

/// The config names its groups' targets by module class, which a file does not record: so by shapes.
StoredWeight choose_scheme(const StoredWeight& weight, bool is_packed, const CompressedConfig& config) {
  std::vector<StoredWeight> fitting;
  std::set<std::string> objections;
  for (CompressedScheme scheme : config.schemes) {
    if (scheme.type == CodeType::e4m3 && weight.codes.dtype == DType::e5m2) scheme.type = CodeType::e5m2;
    if (scheme.is_packed != is_packed || weight.codes.dtype != dtype_of_stored_codes(scheme)) continue;
    try {
      fitting.push_back(in_scheme(weight, scheme));
    } catch (const InvalidArgument& error) {
      objections.emplace(error.what());
    }
  }
  if (fitting.empty()) {
    if (!config.refusals.empty()) throw Unsupported(join(config.refusals, "; "));
    if (!objections.empty()) throw InvalidArgument(join(objections, "; or "));
    throw Unsupported(text("no config group stores {} as {}", is_packed ? "weight_packed" : "weight",
                           to_string(weight.codes.dtype)));
  }
  const QuantizedForm& first = fitting[0].form;
  const auto differs = [&](const StoredWeight& other) {
    return other.form.type != first.type || other.form.group() != first.group() ||
           BlockGrid(other.form).block_rows != BlockGrid(first).block_rows;
  };
  if (std::ranges::any_of(fitting, differs)) throw Unsupported("its shapes fit several config groups");
  return fitting[0];
}

/// Found from the tensors and not from the config, so that a weight of any format is read or refused.
std::set<std::string> compressed_names(const PartFinder& parts, const CompressedConfig& config) {
  std::set<std::string> names = parts.names_of_codes();
  std::erase_if(names, [](const std::string& name) { return name.ends_with("_packed"); });
  names.merge(parts.renamed("_packed", ""));
  for (const std::string& name : parts.renamed("weight_scale", "weight")) {
    if (!config.has_dense_group || !parts.shards().is_wide_float(name)) names.insert(name);
  }
  return names;
}

}  // namespace

StoredWeights find_compressed_weights(const ModelConfig& config, PartFinder& parts) {
  const CompressedConfig groups = reading_settings([&] { return read_compressed_config(config); });
  StoredWeights weights = describe_weights(compressed_names(parts, groups), [&](const std::string& name) {
    // The parts of a format that we cannot read may have other names.
    if (groups.schemes.empty() && !groups.refusals.empty()) throw Unsupported(groups.refusals[0]);
    const bool is_packed = parts.shards().contains(name + "_packed");
    return choose_scheme(take_compressed_parts(name, is_packed, config, parts), is_packed, groups);
  });
  // A weight of such a group may have had the shapes of another's.
  if (!groups.refusals.empty()) throw Unsupported(join(groups.refusals, "; "));
  return weights;
}

}  // namespace fusemm::quantization
