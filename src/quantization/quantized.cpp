#include "quantization/quantized.hpp"

#include <span>
#include <utility>

#include "api/memory.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/lease.hpp"
#include "gpu/cuda/memory.hpp"

namespace fusemm {

std::shared_ptr<const Quantized::State> quantization::publish(Quantized::State state, void* stream) {
  const bool is_on_gpu = state.device.kind == Device::Kind::cuda;
  state.lease = is_on_gpu ? std::make_shared<cuda::Lease>(state.memory, state.device.index, stream) : nullptr;
  return std::make_shared<const Quantized::State>(std::move(state));
}

Argument::Argument(const Quantized& quantized)
    : tensor_(quantized.state()->memory.get(), quantized.dtype(), quantized.shape(), quantized.device()),
      form_(quantized.state(), &quantized.state()->form),
      lease_(quantized.state()->lease.get()) {}

CodeType Quantized::type() const { return state_->form.type; }
BlockShape Quantized::block() const { return state_->form.block; }
ScaleType Quantized::scale_type() const { return state_->form.scale_type; }
DType Quantized::dtype() const { return state_->dtype; }
Device Quantized::device() const { return state_->device; }
std::size_t Quantized::bytes() const { return state_->form.bytes(); }

Dims Quantized::shape() const {
  Dims sizes = state_->form.shape;
  if (state_->form.transposed) std::swap(sizes[sizes.size() - 2], sizes[sizes.size() - 1]);
  return sizes;
}

Quantized Quantized::transposed() const {
  if (shape().size() < 2) {
    throw InvalidArgument(text("a transpose needs two axes, but the shape is {}", to_string(shape())));
  }
  State swapped = *state_;
  swapped.form.transposed = !swapped.form.transposed;
  return Quantized(std::make_shared<const State>(std::move(swapped)));
}

Quantized Quantized::to(Device device, const MemoryOptions& memory) const {
  if (device == state_->device) return *this;
  if (device.kind == state_->device.kind) {
    throw Unsupported(text("a copy from {} to {} needs two streams: copy it to the CPU first",
                           to_string(state_->device), to_string(device)));
  }
  State copy = *state_;
  copy.device = device;
  copy.memory = api::allocate(copy.form.bytes(), device, memory);
  const int gpu = (device.kind == Device::Kind::cuda ? device : state_->device).index;
  cuda::with_leases(std::span(&state_->lease, state_->lease ? 1 : 0), gpu, memory.stream,
                    [&] { cuda::copy(gpu, copy.at(0), state_->at(0), bytes(), memory.stream); });
  cuda::synchronize(gpu, memory.stream);
  return Quantized(quantization::publish(std::move(copy), memory.stream));
}

}  // namespace fusemm
