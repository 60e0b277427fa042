// What the config.json of a compressed-tensors checkpoint says about its weights.
#pragma once

#include <string>
#include <vector>

#include "fusemm/quantization.hpp"
#include "quantization/checkpoints/model_config.hpp"

namespace fusemm::quantization {

/// How one of the config's groups stores weights.
struct CompressedScheme {
  CodeType type = CodeType::int4;  ///< e4m3 stands for either fp8: the tensor's own type tells.
  bool is_packed = true;           ///< The codes are in weight_packed, not in weight.
  BlockShape block;
  bool is_symmetric = true;
  bool has_exponent_scales = false;  ///< As in the MX formats.
  bool has_global_scale = false;
  bool has_group_indices = false;

  friend bool operator==(const CompressedScheme&, const CompressedScheme&) = default;
};

struct CompressedConfig {
  std::vector<CompressedScheme> schemes;
  std::vector<std::string> refusals;  ///< One for each group that no scheme can stand for.
  bool has_dense_group = false;       ///< Its weights are plain values, though they have scales.
};

CompressedConfig read_compressed_config(const ModelConfig& model);

}  // namespace fusemm::quantization
