#pragma once

#include "api/operands.hpp"
#include "api/small_vector.hpp"
#include "gpu/cuda/lease.hpp"
#include "target/kernel.hpp"

namespace fusemm::api {

/// Operands in the form that a kernel takes. It owns nothing.
class Addresses {
 public:
  Addresses(const Operands& operands, bool works_in_place) : works_in_place_(works_in_place) {
    assign(operands);
  }

  /// Also forgets the leases that were added.
  void assign(const Operands& operands) {
    tensors_.clear();
    scalars_.clear();
    results_.clear();
    leases_.clear();
    for (const Argument& argument : operands.arguments) {
      tensors_.push_back(argument.tensor().data);
      scalars_.push_back(argument.scalar());
      add(argument.lease());
    }
    for (const TensorView& result : operands.results) results_.push_back(result.data);
  }

  /// Null is ignored.
  void add(cuda::Lease* lease) {
    if (lease != nullptr) leases_.push_back(lease);
  }

  [[nodiscard]] bool works_in_place() const { return works_in_place_; }

  /// Calls work(target::Arguments), which may queue kernels on the stream.
  template <class Work>
  void use(Device device, const CallOptions& call, Work work) const {
    const target::Arguments arguments{tensors_.span(), scalars_.span(), results_.span(),
                                      call.workspace,  call.stream,     works_in_place_};
    if (leases_.span().empty()) return work(arguments);
    cuda::with_leases(leases_.span(), device.index, call.stream, [&] { work(arguments); });
  }

  void run(const target::Kernel& kernel, Device device, const CallOptions& call) const {
    use(device, call, [&](const target::Arguments& arguments) { kernel.run(arguments); });
  }

 private:
  bool works_in_place_;
  SmallVector<void*, 16> tensors_;
  SmallVector<double, 16> scalars_;
  SmallVector<void*, 8> results_;
  SmallVector<cuda::Lease*, 8> leases_;
};

}  // namespace fusemm::api
