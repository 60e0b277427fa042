#include "api/dlpack.hpp"

#include <array>
#include <bit>
#include <cstdint>

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::api {
namespace {

// Older headers lack some of these.
enum DlDevice : std::uint8_t { kCpu = 1, kCuda = 2, kPinnedHost = 3, kCudaManaged = 13 };
enum DlCode : std::uint8_t {
  kInt = 0,
  kUint = 1,
  kFloat = 2,
  kBfloat = 4,
  kBool = 6,
  kE4m3 = 10,
  kE5m2 = 12
};

struct KnownType {
  DlCode code;
  std::uint8_t bits;
  DType dtype;
};

constexpr std::array<KnownType, 12> kKnownTypes = {{
    {kBfloat, 16, DType::bf16},
    {kFloat, 16, DType::f16},
    {kFloat, 32, DType::f32},
    {kFloat, 64, DType::f64},
    {kE4m3, 8, DType::e4m3},
    {kE5m2, 8, DType::e5m2},
    {kInt, 8, DType::i8},
    {kInt, 16, DType::i16},
    {kInt, 32, DType::i32},
    {kInt, 64, DType::i64},
    {kUint, 8, DType::u8},
    {kBool, 8, DType::boolean},
}};

}  // namespace

DType dtype_of(DLDataType type) {
  for (const KnownType& known : kKnownTypes) {
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return known.dtype;
  }
  constexpr std::array<const char*, 6> kKinds = {"int", "uint", "float", "handle", "bfloat", "complex"};
  const std::string name = type.code < kKinds.size() ? text("{}{}", kKinds[type.code], type.bits)
                                                     : text("{}-bit (DLPack code {})", type.bits, type.code);
  throw Unsupported(
      text("has {}{} elements: the known types are {}", name, type.lanes == 1 ? "" : text("x{}", type.lanes),
           join(kKnownTypes, ", ", [](const KnownType& known) { return to_string(known.dtype); })));
}

Device device_of(const DLDevice& device) {
  const auto type = std::bit_cast<std::int32_t>(device.device_type);
  if (type == kCpu || type == kPinnedHost) return Device::cpu();
  if (type == kCuda || type == kCudaManaged) return Device::cuda(device.device_id);
  throw Unsupported(text("is on a device of DLPack type {}: only the CPU and CUDA GPUs are supported", type));
}

TensorView view_of(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank) {
    throw InvalidArgument(text("has rank {}, past the limit of {}", tensor.ndim, kMaxRank));
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) throw InvalidArgument("has a null shape");
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  const Dims shape(std::span(tensor.shape, rank));
  const Dims strides = tensor.strides ? Dims(std::span(tensor.strides, rank)) : contiguous_strides(shape);
  // A tensor with no memory must stay null, whatever its offset.
  void* data = tensor.data ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr;
  return {data, dtype_of(tensor.dtype), shape, strides, device_of(tensor.device)};
}

DLDataType to_dlpack(DType dtype) {
  const auto* known = std::find_if(kKnownTypes.begin(), kKnownTypes.end(),
                                   [&](const KnownType& each) { return each.dtype == dtype; });
  return {known->code, known->bits, 1};
}

DLDevice to_dlpack(Device device) {
  return {device.kind == Device::Kind::cuda ? kDLCUDA : kDLCPU, device.index};
}

}  // namespace fusemm::api
