// Tensors in memory that fusemm allocates, on any device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "fusemm/tensor.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

/// Where new memory comes from, and the stream that fills it.
struct MemoryOptions {
  void* stream = nullptr;  ///< A cudaStream_t. The CPU ignores it.
  /// Gives memory that is aligned to 16 bytes. Once freed, it must not be reused before the work that is
  /// queued on the stream has run. Empty: fusemm finds its own.
  std::function<std::shared_ptr<void>(std::size_t bytes, Device device)> allocate;
};

/// A row-major tensor and its memory, which copies share.
struct OwnedTensor {
  TensorView view;
  std::shared_ptr<void> memory;
};

/// Its elements are not initialized.
OwnedTensor allocate_tensor(DType dtype, const Dims& shape, Device device = {},
                            const MemoryOptions& memory = {});

/// Between row-major tensors of one type and shape that share no memory: on one device, or on the CPU and a
/// GPU. It follows the work on `stream`, and returns when the copy is done.
void copy_tensor(const TensorView& from, const TensorView& to, void* stream = nullptr);

}  // namespace fusemm
#pragma GCC visibility pop
