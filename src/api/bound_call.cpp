#include "api/bound_call.hpp"

#include <algorithm>
#include <utility>

namespace fusemm::api {

BoundCall::BoundCall(std::shared_ptr<const Variant> variant, const Operands& operands,
                     const CallOptions& call, std::shared_ptr<void> workspace_owner)
    : variant_(std::move(variant)),
      kernel_(&variant_->kernel_for(call)),
      signature_(std::make_shared<const CallSignature>(operands)),
      call_(call),
      addresses_(operands, variant_->check(*kernel_, operands, call)),
      arguments_(operands.arguments.begin(), operands.arguments.end()) {
  kernel_->compile(addresses_.works_in_place());
  if (call.workspace == nullptr && kernel_->workspace_bytes() > 0) {
    workspace_owner = kernel_->allocate_workspace();
    call_.workspace = workspace_owner.get();
    call_.workspace_bytes = kernel_->workspace_bytes();
    if (const Device device = signature_->device(); device.kind == Device::Kind::cuda)
      cuda::keep_if_captured(workspace_owner, device.index, call.stream);
  }
  if (workspace_owner) keep_workspace(std::move(workspace_owner));
}

void BoundCall::keep_workspace(std::shared_ptr<void> owner) {
  const Device device = signature_->device();
  if (device.kind == Device::Kind::cpu) {
    host_workspace_ = std::move(owner);
  } else {
    workspace_lease_ = std::make_shared<cuda::Lease>(std::move(owner), device.index, call_.stream);
    addresses_.add(workspace_lease_.get());
  }
}

void BoundCall::rebind(std::span<const Argument> arguments, std::span<const TensorView> results,
                       void* workspace, std::size_t workspace_bytes) {
  const Operands operands = signature_->match(arguments, results);
  const CallOptions call =
      workspace != nullptr ? CallOptions{call_.stream, workspace, workspace_bytes} : call_;
  // Working in place takes other kernels on a GPU. They are also right for operands that lie apart.
  if (variant_->check(*kernel_, operands, call) && !addresses_.works_in_place())
    variant_->check_not_in_place(operands);

  // Nothing throws from here on: the counts are as before, so there is room for everything.
  call_ = call;
  std::ranges::copy(arguments, arguments_.begin());
  tensors_lease_.reset();
  addresses_.assign(operands);
  addresses_.add(workspace_lease_.get());
}

void BoundCall::hold(std::shared_ptr<void> tensors, void* stream) {
  tensors_lease_ = std::make_shared<cuda::Lease>(std::move(tensors), signature_->device().index, stream);
  addresses_.add(tensors_lease_.get());
}

void BoundCall::run(void* stream) const {
  addresses_.run(*kernel_, signature_->device(), {stream, call_.workspace});
}

}  // namespace fusemm::api
