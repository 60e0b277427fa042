#include "fusemm/checkpoint.hpp"

#include <algorithm>

#include "core/interrupt.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "quantization/checkpoints/formats.hpp"
#include "quantization/quantized.hpp"

namespace fusemm {
namespace {

OwnedTensor read_plain(const io::Shards& shards, const std::string& name, Device device,
                       const MemoryOptions& memory) {
  const TensorView stored = shards.describe(name);
  OwnedTensor tensor = allocate_tensor(stored.dtype, stored.shape, device, memory);
  if (tensor.memory == nullptr) return tensor;
  if (device.kind == Device::Kind::cpu) {
    shards.read_into(name, tensor.view.data);
  } else {
    copy_tensor(shards.read(name).view(), tensor.view, memory.stream);
  }
  return tensor;
}

}  // namespace

struct Checkpoint::State {
  explicit State(const std::string& path) : folder(path), shards(path) {
    quantization::PartFinder parts(shards);
    const quantization::ModelConfig config(folder);
    settings = config.flattened();
    weights = quantization::find_weights(config, parts);
    names = shards.names();
    std::erase_if(names, [&](const std::string& name) { return parts.is_taken(name); });
    for (const auto& weight : weights) names.push_back(weight.first);
    std::ranges::sort(names);
  }

  /// Calls `work` with the weight of that name, or with null for a plain tensor. An error names it.
  template <class Work>
  [[nodiscard]] auto with_tensor(const std::string& name, Work work) const {
    return naming([&] { return text("cannot load '{}' of '{}': ", printable(name), folder); },
                  [&] {
                    if (!std::ranges::binary_search(names, name))
                      throw InvalidArgument("it has no such tensor");
                    const auto found = weights.find(name);
                    return work(found == weights.end() ? nullptr : &found->second);
                  });
  }

  std::string folder;
  io::Shards shards;
  quantization::StoredWeights weights;
  std::vector<std::string> names;
  std::map<std::string, std::string> settings;
};

Checkpoint::Checkpoint(const std::string& folder)
    : state_(io::naming_json(text("cannot load '{}': ", folder),
                             [&] { return std::make_shared<const State>(folder); })) {}

const std::map<std::string, std::string>& Checkpoint::settings() const { return state_->settings; }

const std::vector<std::string>& Checkpoint::names() const { return state_->names; }

bool Checkpoint::is_quantized(const std::string& name) const {
  return state_->with_tensor(name, [](const auto* weight) { return weight != nullptr; });
}

Dims Checkpoint::shape(const std::string& name) const {
  return state_->with_tensor(name, [&](const auto* weight) {
    return weight ? weight->shape() : state_->shards.describe(name).shape;
  });
}

DType Checkpoint::dtype(const std::string& name) const {
  return state_->with_tensor(
      name, [&](const auto* weight) { return weight ? weight->dtype : state_->shards.describe(name).dtype; });
}

CheckpointTensor Checkpoint::read(const std::string& name, Device device, const MemoryOptions& memory) const {
  stop_if_interrupted();
  return state_->with_tensor(name, [&](const auto* weight) -> CheckpointTensor {
    if (weight) return weight->read(state_->shards, memory).to(device, memory);
    return read_plain(state_->shards, name, device, memory);
  });
}

std::map<std::string, CheckpointTensor> load_checkpoint(const std::string& folder, Device device,
                                                        const MemoryOptions& memory) {
  const Checkpoint checkpoint(folder);
  std::map<std::string, CheckpointTensor> tensors;
  for (const std::string& name : checkpoint.names())
    tensors.emplace(name, checkpoint.read(name, device, memory));
  return tensors;
}

NamedQuantized load_compressed_tensors(const std::string& folder, Device device,
                                       const MemoryOptions& memory) {
  const Checkpoint checkpoint(folder);
  NamedQuantized weights;
  for (const std::string& name : checkpoint.names()) {
    if (checkpoint.is_quantized(name))
      weights.emplace(name, std::get<Quantized>(checkpoint.read(name, device, memory)));
  }
  if (!weights.empty()) return weights;
  throw InvalidArgument(text("cannot load '{}': no safetensors file in it has a quantized weight", folder));
}

}  // namespace fusemm
