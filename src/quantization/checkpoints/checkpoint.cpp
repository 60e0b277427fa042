#include "fusemm/checkpoint.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "core/interrupt.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/memory.hpp"
#include "quantization/checkpoints/formats.hpp"
#include "quantization/quantized.hpp"

namespace fusemm {
namespace {

OwnedTensor read_plain(const io::Shards& shards, const std::string& name, Device device,
                       const MemoryOptions& memory) {
  OwnedTensor tensor{shards.describe(name)};
  tensor.view.device = device;
  const std::int64_t bytes = io::dense_bytes(tensor.view.shape, bytes_of(tensor.view.dtype));
  if (bytes == 0) return tensor;
  tensor.memory = quantization::allocate(bytes, device, memory);
  tensor.view.data = tensor.memory.get();
  if (device.kind == Device::Kind::cpu) {
    shards.read_into(name, tensor.view.data);
  } else {
    const io::Array on_host = shards.read(name);
    cuda::copy(device.index, tensor.view.data, on_host.bytes.data(), bytes, memory.stream);
    cuda::synchronize(device.index, memory.stream);
  }
  return tensor;
}

}  // namespace

struct Checkpoint::State {
  explicit State(const std::string& path) : folder(path), shards(path) {
    quantization::PartFinder parts(shards);
    weights = quantization::find_weights(quantization::ModelConfig(folder), parts);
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
};

Checkpoint::Checkpoint(const std::string& folder)
    : state_(io::naming_json(text("cannot load '{}': ", folder),
                             [&] { return std::make_shared<const State>(folder); })) {}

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
