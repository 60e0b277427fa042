// Hugging Face folders, quantized or not. docs/checkpoints.md lists the formats.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "fusemm/memory.hpp"
#include "fusemm/quantized.hpp"
#include "fusemm/tensor.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

/// A quantized weight is [outputs, inputs], or a stack of those. A plain tensor is as its file has it.
using CheckpointTensor = std::variant<Quantized, OwnedTensor>;

/// An open folder. Copies share its files, and any thread may read from it.
class Checkpoint {
 public:
  /// Reads the config and the files' headers, and checks the types and shapes of every weight's parts.
  explicit Checkpoint(const std::string& folder);

  // There is no move, so that no Checkpoint is ever empty.
  Checkpoint(const Checkpoint&) = default;
  Checkpoint& operator=(const Checkpoint&) = default;

  /// The values of config.json, under names such as "hidden_size" and "rope_scaling.factor". A string comes
  /// without its quotes, a null is left out, and any other value is in JSON.
  [[nodiscard]] const std::map<std::string, std::string>& settings() const;

  /// The name that each tensor had before quantizing, sorted.
  [[nodiscard]] const std::vector<std::string>& names() const;
  [[nodiscard]] bool is_quantized(const std::string& name) const;
  [[nodiscard]] Dims shape(const std::string& name) const;
  /// For a quantized weight, what it acts as.
  [[nodiscard]] DType dtype(const std::string& name) const;

  /// Returns when the tensor is on the device.
  [[nodiscard]] CheckpointTensor read(const std::string& name, Device device = {},
                                      const MemoryOptions& memory = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// Every tensor, read one at a time. One that cannot be read is refused, by name.
std::map<std::string, CheckpointTensor> load_checkpoint(const std::string& folder, Device device = {},
                                                        const MemoryOptions& memory = {});

}  // namespace fusemm
#pragma GCC visibility pop
