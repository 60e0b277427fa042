#pragma once

#include <memory>
#include <vector>

#include "api/addresses.hpp"
#include "api/signature.hpp"
#include "api/variant.hpp"

namespace fusemm::api {

/// What a Launch does. Copies share the kernel and the workspace, and each has its own operands.
///
/// Kernels keep no address between runs: a GPU encodes its tensor maps at each launch, and finds a recorded
/// graph by all of a call's addresses. So new operands need only the checks.
class BoundCall {
 public:
  /// Checks the operands and compiles. `workspace_owner` keeps the caller's workspace alive, if it is set.
  BoundCall(std::shared_ptr<const Variant> variant, const Operands& operands, const CallOptions& call,
            std::shared_ptr<void> workspace_owner = nullptr);

  /// See Launch::rebind().
  void rebind(std::span<const Argument> arguments, std::span<const TensorView> results,
              void* workspace = nullptr, std::size_t workspace_bytes = 0);

  /// Keeps `tensors`, the owner of the operands on a GPU, until they are replaced and their runs are done.
  /// Their allocator already waits for `stream`. Call it once for each set of operands.
  void hold(std::shared_ptr<void> tensors, void* stream);

  void run(void* stream) const;
  /// The one that it was prepared with.
  [[nodiscard]] void* stream() const { return call_.stream; }

 private:
  void keep_workspace(std::shared_ptr<void> owner);

  std::shared_ptr<const Variant> variant_;
  const target::Kernel* kernel_;  ///< One of the variant's.
  std::shared_ptr<const CallSignature> signature_;
  CallOptions call_;
  std::shared_ptr<void> host_workspace_;
  std::shared_ptr<cuda::Lease> workspace_lease_;

  Addresses addresses_;
  std::vector<Argument> arguments_;  ///< They keep quantized tensors alive.
  std::shared_ptr<cuda::Lease> tensors_lease_;
};

}  // namespace fusemm::api
