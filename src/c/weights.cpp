// Quantized tensors and checkpoints.
#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "api/dlpack.hpp"
#include "c/status.hpp"
#include "c/tensors.hpp"
#include "core/naming.hpp"
#include "quantization/quantized.hpp"

struct fusemm_checkpoint {
  fusemm::Checkpoint checkpoint;
};

namespace fusemm::c {
namespace {

/// Runs `work`, whose errors lack their subject.
template <class Work>
auto about(std::string_view subject, Work work) {
  return naming([&] { return text("{} ", subject); }, work);
}

TensorView required_view(const DLTensor* tensor, std::string_view name) {
  required(tensor, name);
  return about(name, [&] { return plain_view_of(*tensor); });
}

std::optional<TensorView> optional_view(const DLTensor* tensor, std::string_view name) {
  return tensor != nullptr ? std::optional(required_view(tensor, name)) : std::nullopt;
}

Device to_device(DLDevice device) {
  return about("the destination", [&] { return api::device_of(device); });
}

MemoryOptions to_memory_options(const fusemm_memory* given) {
  if (given == nullptr) return {};
  if ((given->allocate == nullptr) != (given->release == nullptr))
    throw InvalidArgument("memory has only one of allocate and release: give both, or neither");
  if (given->allocate == nullptr) return {given->stream};
  const auto allocate = [memory = *given](std::size_t bytes, Device device) -> std::shared_ptr<void> {
    const DLDevice where = api::to_dlpack(device);
    void* const address = memory.allocate(memory.context, bytes, where);
    if (address == nullptr)
      throw Error(text("allocate gave NULL for {} bytes on {}", bytes, to_string(device)));
    return {address, [memory, where](void* spent) { memory.release(memory.context, spent, where); }};
  };
  return {given->stream, allocate};
}

QuantizedParts to_parts(const fusemm_quantized_parts& parts) {
  const TensorType acts_as = about("acts_as", [&] { return from_c(parts.acts_as); });
  return {.data = required_view(parts.data, "data"),
          .scales = required_view(parts.scales, "scales"),
          .type = parse_code_type(required(parts.type, "type")),
          .block = parse_block_shape(required(parts.block, "block")),
          .shape = acts_as.shape,
          .dtype = acts_as.dtype,
          .zero_points = optional_view(parts.zero_points, "zero_points"),
          .tensor_scale = parts.tensor_scale != nullptr ? std::optional(*parts.tensor_scale) : std::nullopt,
          .column_order = optional_view(parts.column_order, "column_order")};
}

std::set<std::string> to_names(const char* const* given, std::size_t count) {
  std::set<std::string> names;
  for (const char* name : required_items(given, count, "names")) {
    if (!names.insert(required(name, text("name {}", names.size()))).second)
      throw InvalidArgument(text("the name '{}' is given twice", printable(name)));
  }
  return names;
}

const Checkpoint& checkpoint_of(const fusemm_checkpoint* handle) {
  return required(handle, "checkpoint")->checkpoint;
}

struct ManagedDeleter {
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};

}  // namespace

// Inside a namespace, definitions do not take their visibility from the header.
#pragma GCC visibility push(default)
extern "C" {

fusemm_status fusemm_quantize(const DLTensor* tensor, const char* type, const char* block,
                              const char* scale_type, const fusemm_memory* memory,
                              DLManagedTensor** quantized) {
  return create(quantized, "quantized", [&] {
    return to_managed(quantize(required_view(tensor, "tensor"), parse_code_type(required(type, "type")),
                               parse_block_shape(required(block, "block")),
                               parse_scale_type(required(scale_type, "scale_type")),
                               to_memory_options(memory)));
  });
}

fusemm_status fusemm_quantized_from_parts(const fusemm_quantized_parts* parts, const fusemm_memory* memory,
                                          DLManagedTensor** quantized) {
  return create(quantized, "quantized", [&] {
    return to_managed(Quantized(to_parts(*required(parts, "parts")), to_memory_options(memory)));
  });
}

fusemm_status fusemm_save_quantized(const char* path, const char* const* names,
                                    DLManagedTensor* const* quantized, size_t count, void* stream,
                                    int force) {
  return guarded([&] {
    to_names(names, count);
    NamedQuantized tensors;
    for (const DLManagedTensor* tensor : required_items(quantized, count, "quantized")) {
      const char* name = names[tensors.size()];
      const std::string subject = text("tensor '{}'", printable(name));
      required(tensor, subject);
      const Quantized* held = about(subject, [&] { return quantized_in(tensor->dl_tensor); });
      if (held == nullptr) throw InvalidArgument(text("{} is plain, but it must be quantized", subject));
      tensors.emplace(name, *held);
    }
    save_quantized(required(path, "path"), tensors, stream, force != 0);
  });
}

fusemm_status fusemm_load_quantized(const char* path, const char* const* names, size_t count, DLDevice device,
                                    const fusemm_memory* memory, DLManagedTensor** quantized) {
  return guarded([&] {
    std::ranges::fill(required_items(quantized, count, "quantized"), nullptr);
    const NamedQuantized tensors = quantization::load_some(required(path, "path"), to_names(names, count),
                                                           to_device(device), to_memory_options(memory));
    std::vector<std::unique_ptr<DLManagedTensor, ManagedDeleter>> made(count);
    for (std::size_t index = 0; index < count; ++index)
      made[index].reset(to_managed(tensors.at(names[index])));
    for (std::size_t index = 0; index < count; ++index) quantized[index] = made[index].release();
  });
}

fusemm_status fusemm_checkpoint_open(const char* folder, fusemm_checkpoint** checkpoint) {
  return create(checkpoint, "checkpoint",
                [&] { return new fusemm_checkpoint{Checkpoint(required(folder, "folder"))}; });
}

void fusemm_checkpoint_free(fusemm_checkpoint* checkpoint) { delete checkpoint; }

const char* fusemm_checkpoint_name(const fusemm_checkpoint* checkpoint, size_t index) {
  if (checkpoint == nullptr || index >= checkpoint->checkpoint.names().size()) return nullptr;
  return checkpoint->checkpoint.names()[index].c_str();
}

const char* fusemm_checkpoint_setting(const fusemm_checkpoint* checkpoint, const char* name) {
  if (checkpoint == nullptr || name == nullptr) return nullptr;
  // find() would make a string, which can throw.
  for (const auto& [key, value] : checkpoint->checkpoint.settings()) {
    if (key == name) return value.c_str();
  }
  return nullptr;
}

fusemm_status fusemm_checkpoint_describe(const fusemm_checkpoint* checkpoint, const char* name,
                                         fusemm_result_type* type, int* is_quantized) {
  return guarded([&] {
    const Checkpoint& folder = checkpoint_of(checkpoint);
    const std::string key = required(name, "name");
    *required(type, "type") = to_c({folder.dtype(key), folder.shape(key)});
    if (is_quantized != nullptr) *is_quantized = folder.is_quantized(key) ? 1 : 0;
  });
}

fusemm_status fusemm_checkpoint_read(const fusemm_checkpoint* checkpoint, const char* name, DLDevice device,
                                     const fusemm_memory* memory, DLManagedTensor** tensor) {
  return create(tensor, "tensor", [&] {
    return to_managed(
        checkpoint_of(checkpoint).read(required(name, "name"), to_device(device), to_memory_options(memory)));
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fusemm::c
