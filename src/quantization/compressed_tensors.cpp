// Reads the quantized weights of a compressed-tensors checkpoint.
#include <algorithm>
#include <filesystem>
#include <set>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/interrupt.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/shards.hpp"
#include "ir/shapes.hpp"
#include "lower/stored_values.hpp"
#include "quantization/compressed_config.hpp"
#include "quantization/quantized.hpp"

namespace fusemm {
namespace {

using quantization::CompressedConfig;
using quantization::CompressedScheme;

std::vector<std::int64_t> integers_of(std::string_view name, const io::Array& array) {
  if (!is_integer(array.dtype)) {
    throw InvalidArgument(text("{} is {}, but it must be of integers", name, to_string(array.dtype)));
  }
  std::vector<std::int64_t> values;
  for (std::size_t byte = 0; byte < array.bytes.size(); byte += bytes_of(array.dtype)) {
    values.push_back(load_element(&array.bytes[byte], array.dtype).integer);
  }
  return values;
}

/// Zero points of rows and groups are packed down the rows, and held as the codes are.
io::Array unpacked_zero_points(const io::Array& packed, const QuantizedForm& form) {
  const int bits = bits_of(form.type);
  const std::int64_t per_word = 32 / bits;
  const quantization::BlockGrid grid(form);
  const std::int64_t words_down = ceil_div(grid.rows, per_word);
  const std::int64_t groups = form.groups();
  const Dims wanted = ir::spliced(form.shape, form.shape.size() - 2, 2, {words_down, groups});
  if (packed.dtype != DType::i32 || packed.shape != wanted) {
    throw InvalidArgument(text("weight_zero_point is {} {}, but it must be int32 {}", to_string(packed.dtype),
                               to_string(packed.shape), to_string(wanted)));
  }
  const std::vector<std::int64_t> words = integers_of("weight_zero_point", packed);
  io::Array points(DType::i8, grid.shape);
  for (std::int64_t index = 0; index < form.rows() * groups; ++index) {
    const std::int64_t matrix = index / groups / grid.rows;
    const std::int64_t row = index / groups % grid.rows;
    const std::int64_t word = words[(matrix * words_down + row / per_word) * groups + index % groups];
    points.bytes[index] =
        static_cast<char>((word >> row % per_word * bits & ((1 << bits) - 1)) - (1 << (bits - 1)));
  }
  return points;
}

DType dtype_of_stored_codes(const CompressedScheme& scheme) {
  if (!scheme.is_packed) return lower::dtype_of_codes(scheme.type);
  return is_integer(scheme.type) ? DType::i32 : DType::u8;
}

/// One weight's tensors.
class CompressedWeight {
 public:
  CompressedWeight(const io::Shards& shards, const std::string& name, const CompressedConfig& config)
      : config_(config),
        is_packed_(shards.holders().contains(name + "_packed")),
        codes_(shards.read(is_packed_ ? name + "_packed" : name)),
        scales_(shards.read(name + "_scale")),
        global_scale_(shards.find(name + "_global_scale")),
        zero_points_(shards.find(name + "_zero_point")),
        group_indices_(shards.find(name + "_g_idx")),
        shape_(codes_.shape) {
    if (is_in_words()) shape_ = Dims(integers_of("weight_shape", shards.read(name + "_shape")));
    if (shape_.size() < 2)
      throw InvalidArgument(text("its shape is {}, which is no matrix's", to_string(shape_)));
    if (is_packed_ && !is_in_words()) shape_[shape_.size() - 1] *= 2;
  }

  /// The config names its groups' targets by module class, which a file does not record: so by shapes.
  [[nodiscard]] CompressedScheme choose() const {
    std::vector<CompressedScheme> fitting;
    std::vector<std::string> objections;
    for (CompressedScheme scheme : config_.schemes) {
      if (scheme.type == CodeType::e4m3 && codes_.dtype == DType::e5m2) scheme.type = CodeType::e5m2;
      if (scheme.is_packed != is_packed_ || codes_.dtype != dtype_of_stored_codes(scheme)) continue;
      try {
        check_fit(scheme);
        fitting.push_back(scheme);
      } catch (const InvalidArgument& error) {
        objections.emplace_back(error.what());
      }
    }
    if (fitting.empty()) {
      if (!config_.refusals.empty()) throw Unsupported(join(config_.refusals, "; "));
      if (!objections.empty()) throw InvalidArgument(join(objections, "; or "));
      throw Unsupported(text("no config group stores {} as {}", is_packed_ ? "weight_packed" : "weight",
                             to_string(codes_.dtype)));
    }
    const auto differs = [&](const CompressedScheme& other) {
      return other.type != fitting[0].type || form(other).group() != form(fitting[0]).group() ||
             quantization::BlockGrid(form(other)).block_rows !=
                 quantization::BlockGrid(form(fitting[0])).block_rows;
    };
    if (std::any_of(fitting.begin(), fitting.end(), differs))
      throw Unsupported("its shapes fit several config groups");
    return fitting[0];
  }

  Quantized convert(const CompressedScheme& scheme, const MemoryOptions& memory) && {
    check_order(form(scheme).group());
    if (is_in_words()) {
      // Each code is held with half its range added, which flips its sign bit.
      const int bits = bits_of(scheme.type);
      const int signs = 255 / ((1 << bits) - 1) << (bits - 1);
      for (char& byte : codes_.bytes) byte = static_cast<char>(byte ^ signs);
      if (zero_points_ && zero_points_->dtype == DType::i32) {
        zero_points_ = unpacked_zero_points(*zero_points_, form(scheme));
      }
    }
    QuantizedParts all = parts(scheme);
    // Symmetric weights may come with zeros, which would only slow their products.
    if (zero_points_ && std::ranges::any_of(zero_points_->bytes, std::identity())) {
      all.zero_points = zero_points_->view();
    }
    return Quantized(all, memory);
  }

 private:
  [[nodiscard]] bool is_in_words() const { return is_packed_ && codes_.dtype == DType::i32; }

  /// Scales have the model's type, but for the narrow ones, and the f32 that 8-bit codes often have.
  [[nodiscard]] DType acts_as() const {
    if (bits_of(scales_.dtype) == 8) return config_.dtype.value_or(DType::bf16);
    return scales_.dtype == DType::f32 && !is_packed_ ? config_.dtype.value_or(DType::f32) : scales_.dtype;
  }

  [[nodiscard]] QuantizedForm form(const CompressedScheme& scheme) const {
    return {scheme.type, shape_, scheme.block};
  }

  [[nodiscard]] QuantizedParts parts(const CompressedScheme& scheme) const {
    QuantizedParts all{codes_.view(), scales_.view(), scheme.type, scheme.block, shape_, acts_as()};
    if (!global_scale_) return all;
    if (!is_floating(global_scale_->dtype) || element_count(global_scale_->shape) != 1) {
      throw InvalidArgument(text("weight_global_scale is {} {}, but it must be one floating-point number",
                                 to_string(global_scale_->dtype), to_string(global_scale_->shape)));
    }
    // Theirs divides.
    all.tensor_scale = 1 / load_element(global_scale_->bytes.data(), global_scale_->dtype).real;
    return all;
  }

  void check_fit(const CompressedScheme& scheme) const {
    if (scheme.has_exponent_scales != (scales_.dtype == DType::u8)) {
      throw InvalidArgument(text("weight_scale is {}, but the MX formats have uint8, and no others do",
                                 to_string(scales_.dtype)));
    }
    if (scheme.has_global_scale && !global_scale_) throw InvalidArgument("it has no weight_global_scale");
    quantization::form_of(parts(scheme));
    if (!scheme.is_symmetric && !zero_points_)
      throw InvalidArgument("it is not symmetric, but has no weight_zero_point");
  }

  void check_order(std::int64_t group) const {
    if (!group_indices_) return;
    const std::vector<std::int64_t> indices = integers_of("weight_g_idx", *group_indices_);
    if (std::all_of(indices.begin(), indices.end(), [](std::int64_t index) { return index == -1; })) return;
    for (std::int64_t k = 0; k < std::ssize(indices); ++k) {
      if (indices[k] == k / group) continue;
      throw Unsupported(text("weight_g_idx puts column {} in group {}, but a group must be adjacent columns",
                             k, indices[k]));
    }
  }

  const CompressedConfig& config_;
  bool is_packed_;
  io::Array codes_;
  io::Array scales_;
  std::optional<io::Array> global_scale_;
  std::optional<io::Array> zero_points_;
  std::optional<io::Array> group_indices_;
  Dims shape_;
};

/// Found from the tensors and not from the config, so that a weight of any format is read or refused.
std::set<std::string> quantized_names(const io::Shards& shards, const CompressedConfig& config) {
  const auto is_plain = [&](const std::string& tensor) {
    const std::string type = shards.type_of(tensor);
    return type == "F16" || type == "BF16" || type == "F32" || type == "F64";
  };
  std::set<std::string> names;
  for (const auto& holder : shards.holders()) {
    const std::string& name = holder.first;
    const std::string stem = name.substr(0, name.rfind('_'));
    if (name.ends_with("_packed")) {
      names.insert(stem);
    } else if (name.ends_with("weight_scale")) {
      if (!config.has_dense_group || !is_plain(stem)) names.insert(stem);
    } else if (!is_plain(name) && (name.ends_with("weight") || shards.holders().contains(name + "_scale"))) {
      names.insert(name);
    }
  }
  return names;
}

}  // namespace

NamedQuantized load_compressed_tensors(const std::string& folder, Device device,
                                       const MemoryOptions& memory) {
  const CompressedConfig config =
      quantization::read_compressed_config(std::filesystem::path(folder) / "config.json");
  const auto whole = [&] { return text("cannot load '{}': ", folder); };
  const io::Shards shards = naming(whole, [&] { return io::Shards(folder); });
  NamedQuantized weights;
  for (const std::string& name : quantized_names(shards, config)) {
    stop_if_interrupted();
    naming([&] { return text("cannot load '{}' of '{}': ", printable(name), folder); },
           [&] {
             // The parts of a format that we cannot read may have other names.
             if (config.schemes.empty() && !config.refusals.empty()) throw Unsupported(config.refusals[0]);
             CompressedWeight weight(shards, name, config);
             const CompressedScheme scheme = weight.choose();
             weights.emplace(name, std::move(weight).convert(scheme, memory).to(device, memory));
           });
  }
  // A weight of such a group may have had the shapes of another's.
  if (!config.refusals.empty()) throw Unsupported(whole() + join(config.refusals, "; "));
  if (weights.empty()) throw InvalidArgument(whole() + "no safetensors file in it has a quantized weight");
  return weights;
}

}  // namespace fusemm
