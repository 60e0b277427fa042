// What a Quantized holds, and what the sources that make, read and store one share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "core/quantized_blocks.hpp"
#include "core/quantized_form.hpp"
#include "fusemm/quantized.hpp"
#include "io/array.hpp"

namespace fusemm {

struct Quantized::State {
  QuantizedForm form;
  DType dtype = DType::f32;
  Device device;
  std::shared_ptr<void> memory;
  std::shared_ptr<cuda::Lease> lease = nullptr;  ///< On a GPU, once it has been published.

  [[nodiscard]] std::byte* at(std::int64_t byte) const {
    return static_cast<std::byte*>(memory.get()) + byte;
  }
};

namespace quantization {

/// Where, in the metadata of a safetensors file, its quantized tensors are described.
inline constexpr const char* kQuantizedKey = "fusemm.quantized";

/// Throws InvalidArgument unless the parts agree with each other.
QuantizedForm form_of(const QuantizedParts& parts);

/// The parts as they are saved, on the host and by name: "data", "scales" and, where they exist,
/// "zero_points", "tensor_scale" and "column_order". A transpose leaves them alone.
std::map<std::string, io::Array> parts_of(const Quantized& quantized, void* stream);

/// load_quantized(), for these names or else for all.
NamedQuantized load_some(const std::string& path, const std::optional<std::set<std::string>>& names,
                         Device device, const MemoryOptions& memory);

/// Makes it safe on every stream. The work that fills it must have been queued on `stream`.
std::shared_ptr<const Quantized::State> publish(Quantized::State state, void* stream);

}  // namespace quantization

/// As io::find_loss(), for saving quantized tensors of these names over the file.
std::string find_quantized_loss(const std::string& path, const std::set<std::string>& names);

}  // namespace fusemm
