#include "c/tensors.hpp"

#include <algorithm>
#include <memory>

#include "api/dlpack.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::c {
namespace {

static_assert(FUSEMM_MAX_RANK == kMaxRank);

/// Both `data` and `shape` of a quantized DLTensor point here. That tells it from another library's handle
/// before anything is read through it.
struct QuantizedHandle {
  std::int64_t shape[kMaxRank];
  const Quantized* quantized;
};

/// A DLManagedTensor, and all that it points to.
struct ManagedTensor {
  CheckpointTensor tensor;
  QuantizedHandle handle{};
  DLManagedTensor managed{};
};

bool is_unchanged(const DLTensor& tensor, const Quantized& quantized) {
  const Dims shape = quantized.shape();
  return tensor.ndim == shape.size() && std::equal(shape.begin(), shape.end(), tensor.shape) &&
         tensor.strides == nullptr && tensor.byte_offset == 0 &&
         api::device_of(tensor.device) == quantized.device();
}

}  // namespace

DLManagedTensor* to_managed(const CheckpointTensor& tensor) {
  auto owner = std::make_unique<ManagedTensor>(ManagedTensor{tensor});
  DLTensor& described = owner->managed.dl_tensor;
  if (auto* plain = std::get_if<OwnedTensor>(&owner->tensor)) {
    TensorView& view = plain->view;
    described = {view.data,          api::to_dlpack(view.device),
                 view.shape.size(),  api::to_dlpack(view.dtype),
                 view.shape.begin(), view.strides.begin()};
  } else {
    QuantizedHandle& handle = owner->handle;
    handle.quantized = &std::get<Quantized>(owner->tensor);
    const Dims shape = handle.quantized->shape();
    std::ranges::copy(shape, handle.shape);
    described = {&handle,
                 api::to_dlpack(handle.quantized->device()),
                 shape.size(),
                 {kDLOpaqueHandle, 64, 1},
                 handle.shape};
  }
  owner->managed.manager_ctx = owner.get();
  owner->managed.deleter = [](DLManagedTensor* self) {
    delete static_cast<ManagedTensor*>(self->manager_ctx);
  };
  return &owner.release()->managed;
}

const Quantized* quantized_in(const DLTensor& tensor) {
  if (tensor.dtype.code != kDLOpaqueHandle) return nullptr;
  if (tensor.data != nullptr && tensor.data == tensor.shape) {
    const Quantized* quantized = static_cast<const QuantizedHandle*>(tensor.data)->quantized;
    if (is_unchanged(tensor, *quantized)) return quantized;
  }
  throw InvalidArgument("is an opaque handle, but not a quantized tensor as fusemm made it");
}

TensorView plain_view_of(const DLTensor& tensor) {
  if (quantized_in(tensor) != nullptr) throw InvalidArgument("is quantized, but it must be a plain tensor");
  return api::view_of(tensor);
}

fusemm_result_type to_c(const TensorType& type) {
  fusemm_result_type converted{api::to_dlpack(type.dtype), type.shape.size(), {}};
  std::ranges::copy(type.shape, converted.shape);
  return converted;
}

TensorType from_c(const fusemm_result_type& type) {
  if (type.ndim < 0 || type.ndim > kMaxRank)
    throw InvalidArgument(text("has rank {}, past the limit of {}", type.ndim, kMaxRank));
  return {api::dtype_of(type.dtype), Dims(std::span(type.shape, type.ndim))};
}

}  // namespace fusemm::c
