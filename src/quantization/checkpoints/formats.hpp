// Each format is a function that finds its weights among a checkpoint's tensors.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "io/shards.hpp"
#include "quantization/checkpoints/model_config.hpp"
#include "quantization/checkpoints/stored_weight.hpp"

namespace fusemm::quantization {

/// By their names before quantizing.
using StoredWeights = std::map<std::string, StoredWeight>;

/// Hands out tensors as parts of weights. Those that it never hands out are the plain ones.
class PartFinder {
 public:
  explicit PartFinder(const io::Shards& shards) : shards_(shards) {}

  [[nodiscard]] const io::Shards& shards() const { return shards_; }
  [[nodiscard]] bool is_taken(const std::string& name) const { return taken_.contains(name); }
  StoredPart take(const std::string& name);
  std::optional<StoredPart> take_if_present(const std::string& name);

  /// For each tensor whose name has this ending, the name with `replacement` in its place.
  [[nodiscard]] std::set<std::string> renamed(std::string_view ending, std::string_view replacement) const;
  /// The tensors whose types and names show that they would be misread as plain values.
  [[nodiscard]] std::set<std::string> names_of_codes() const;

 private:
  const io::Shards& shards_;
  std::set<std::string> taken_;
};

/// Describes and checks each weight. An error names the weight.
StoredWeights describe_weights(const std::set<std::string>& names,
                               const std::function<StoredWeight(const std::string&)>& describe);

/// Runs `read`, which reads the settings of a format. An error says so.
template <class Read>
auto reading_settings(Read read) {
  return io::naming_json("in its quantization config, ", read);
}

/// "mlp.up_proj." for "mlp.up_proj.weight".
std::string layer_of_weight(const std::string& name);

/// The model's type, or else that of the scales, or bf16 if they are narrower.
DType acting_dtype(const ModelConfig& config, const StoredPart& scales);

StoredWeights find_compressed_weights(const ModelConfig& config, PartFinder& parts);
StoredWeights find_gptq_weights(const ModelConfig& config, PartFinder& parts);
StoredWeights find_awq_weights(const ModelConfig& config, PartFinder& parts);
StoredWeights find_fp8_weights(const ModelConfig& config, PartFinder& parts);
StoredWeights find_modelopt_weights(const ModelConfig& config, PartFinder& parts);
StoredWeights find_mxfp4_weights(const ModelConfig& config, PartFinder& parts);
StoredWeights find_state_dict_weights(PartFinder& parts);

/// In the format that the config names. Throws unless all other tensors are plain.
StoredWeights find_weights(const ModelConfig& config, PartFinder& parts);

}  // namespace fusemm::quantization
