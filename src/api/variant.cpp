#include "api/variant.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "api/aliasing.hpp"
#include "api/backends.hpp"
#include "core/dtype.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/lease.hpp"
#include "tune/tuner.hpp"

namespace fusemm {
namespace api {
namespace {

static_assert(kWorkspaceAlignment == lower::kWorkspaceAlignment);

/// More than any address space, and little enough that sums of a few offsets cannot overflow.
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 58;

std::int64_t number_of(const void* address) { return reinterpret_cast<std::intptr_t>(address); }

bool is_empty(const TensorView& view) { return std::ranges::find(view.shape, 0) != view.shape.end(); }

// These two leave out what cannot matter: the stride of an axis of size 1, and all about an empty tensor.

int alignment_of(const TensorView& view) {
  const auto bits = (is_empty(view) ? 0 : reinterpret_cast<std::uintptr_t>(view.data)) | lower::kMaxAlignment;
  return static_cast<int>(bits & -bits);
}

Dims strides_of(const TensorView& view) {
  if (is_empty(view)) return contiguous_strides(view.shape);
  Dims strides = view.strides;
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

lower::Layout layout_of(const Operands& operands, std::size_t index) {
  const TensorView* view = operands.tensor(index);
  lower::Layout layout =
      view == nullptr ? lower::Layout{} : lower::Layout{strides_of(*view), alignment_of(*view)};
  if (const QuantizedForm* form = operands.form(index)) layout.quantized = *form;
  return layout;
}

ByteSpan extent_of(const Operands& operands, std::size_t index) {
  const TensorView* view = operands.tensor(index);
  if (view == nullptr || is_empty(*view)) return {};
  if (const QuantizedForm* form = operands.form(index)) return {0, form->bytes()};
  const std::int64_t bytes = bytes_of(view->dtype);
  if (number_of(view->data) % bytes != 0) {
    throw InvalidArgument(text("{} is at address {}, which is not a multiple of its element size, {} bytes",
                               operands.name(index), view->data, bytes));
  }
  ByteSpan extent{0, bytes};
  for (int axis = 0; axis < view->shape.size(); ++axis) {
    const std::int64_t steps = view->shape[axis] - 1;
    if (steps == 0) continue;
    const std::int64_t room = (kMaxBytes - (extent.end - extent.begin)) / bytes / steps;
    const std::int64_t stride = view->strides[axis];
    if (stride > room || stride < -room) {
      throw InvalidArgument(
          text("{} with shape {} and strides {} has offsets that overflow any address space",
               operands.name(index), to_string(view->shape), to_string(view->strides)));
    }
    (stride < 0 ? extent.begin : extent.end) += stride * steps * bytes;
  }
  return extent;
}

void check_address(const Operands& operands, std::size_t index, ByteSpan extent) {
  const void* data = operands.tensor(index)->data;
  if (data == nullptr) {
    throw InvalidArgument(
        text("{} has a null address, which only an empty tensor may", operands.name(index)));
  }
  std::uintptr_t address = 0;
  const auto origin = reinterpret_cast<std::uintptr_t>(data);
  if (__builtin_add_overflow(origin, extent.begin, &address) ||
      __builtin_add_overflow(origin, extent.end, &address)) {
    throw InvalidArgument(
        text("{} at address {} has offsets from {} to {} bytes, which overflow the address space",
             operands.name(index), data, extent.begin, extent.end));
  }
}

/// The quick test that settles nearly every call.
bool intersect(const void* a, ByteSpan of_a, const void* b, ByteSpan of_b) {
  const std::int64_t distance = number_of(b) - number_of(a);
  return of_a.begin - of_b.end < distance && distance < of_a.end - of_b.begin;
}

std::size_t first_tensor(const Operands& operands) {
  std::size_t index = 0;
  while (index < operands.size() && operands.tensor(index) == nullptr) ++index;
  return index;
}

}  // namespace

/// Operands in the form that a kernel takes.
class Addresses {
 public:
  Addresses(const Operands& operands, bool works_in_place) : works_in_place_(works_in_place) {
    for (const Argument& argument : operands.arguments) {
      tensors_.push_back(argument.tensor().data);
      scalars_.push_back(argument.scalar());
      if (argument.lease() != nullptr) leases_.push_back(argument.lease());
    }
    for (const TensorView& result : operands.results) results_.push_back(result.data);
  }

  void add(cuda::Lease& lease) { leases_.push_back(&lease); }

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
  SmallVector<cuda::Lease*, 4> leases_;
};

Device device_of(const Operands& operands) {
  const std::size_t first = first_tensor(operands);
  return first < operands.size() ? operands.tensor(first)->device : Device::cpu();
}

lower::Problem problem_of(const ir::Graph& graph, const Operands& operands) {
  lower::Problem problem{graph, {}, {}};
  for (std::size_t index = 0; index < operands.size(); ++index) {
    (index < operands.arguments.size() ? problem.arguments : problem.results)
        .push_back(layout_of(operands, index));
  }
  for (std::size_t result = 0; result < problem.results.size(); ++result)
    problem.results[result].updates = updated_argument(graph, result);
  return problem;
}

Key Variant::key_of(const Operands& operands, cuda::Partition partition) {
  const Device device = device_of(operands);
  Key key;
  key.add(device);
  key.add(partition.sms);
  key.add(partition.largest_cluster);
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const TensorView* view = operands.tensor(index);
    if (view == nullptr) continue;
    if (view->device != device) {
      throw InvalidArgument(text("{} is on {}, but {} is on {}: all tensors of a call must be on one device",
                                 operands.name(index), to_string(view->device),
                                 operands.name(first_tensor(operands)), to_string(device)));
    }
    if (view->strides.size() != view->shape.size()) {
      throw InvalidArgument(text("{} has shape {} and strides {}: each axis needs one stride",
                                 operands.name(index), to_string(view->shape), to_string(view->strides)));
    }
    if (const QuantizedForm* form = operands.form(index)) {
      key.add(0);  // No alignment is 0, so this cannot be a plain tensor's key.
      key.add(*form);
      continue;
    }
    key.add(alignment_of(*view));
    key.add(strides_of(*view));
  }
  return key;
}

Variant::Variant(const ir::Graph& graph, const Ownership& ownership, const Options& options,
                 const Operands& operands, cuda::Partition partition)
    : options_(options), device_(device_of(operands)) {
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const bool is_output = index >= operands.arguments.size();
    extents_.push_back(extent_of(operands, index));
    if (is_output && !extents_.back().empty()) check_distinct_elements(operands, index);
  }
  lower::Problem problem = problem_of(graph, operands);
  problem.has_new_results = ownership.has_new_results;
  for (const int position : ownership.spent_arguments) problem.arguments.at(position).is_spent = true;
  for (const lower::Layout& result : problem.results) updates_.push_back(result.updates);
  kernel_ = untuned_kernel_ = make_kernel(problem, options, device_, partition);
  if (!tune::is_tunable(kernel_->pipeline(), options)) return;

  auto tuner = std::make_shared<const tune::Tuner>(std::move(problem), options, device_, partition,
                                                   kernel_->pipeline());
  if (std::optional<tune::Tuned> found = tuner->find()) adopt(std::move(*found));
  if (options.strategy == Strategy::autotune && (!record_ || record_->level < options.level))
    tuner_ = std::move(tuner);
}

void Variant::adopt(tune::Tuned tuned) {
  kernel_ = std::move(tuned.kernel);
  record_ = std::make_shared<const tune::Record>(std::move(tuned.record));
}

std::shared_ptr<const Variant> Variant::tuned(const Operands& operands, void* stream) const {
  check(operands, {});
  if (tune::is_capturing(device_, stream)) return nullptr;
  std::optional<tune::Tuned> found;
  Addresses(operands, false).use(device_, {.stream = stream}, [&](const target::Arguments& arguments) {
    found = tuner_->tune(arguments);
  });
  auto successor = std::make_shared<Variant>(*this);
  successor->tuner_.reset();
  if (found) successor->adopt(std::move(*found));
  return successor;
}

Plan Variant::describe() const {
  Plan plan = kernel_->describe();
  if (record_) plan.report += tune::describe(*record_);
  if (tuner_) plan.report += "not tuned yet: the first call outside graph capture will tune\n";
  return plan;
}

const target::Kernel& Variant::kernel_for(const CallOptions& call) const {
  const bool is_short =
      record_ && call.workspace != nullptr && call.workspace_bytes < kernel_->workspace_bytes();
  return is_short && call.workspace_bytes >= untuned_kernel_->workspace_bytes() ? *untuned_kernel_ : *kernel_;
}

bool Variant::check(const Operands& operands, const CallOptions& call) const {
  bool works_in_place = false;
  check_runnable(options_, device_);
  for (std::size_t index = 0; index < operands.size(); ++index) {
    if (!extents_[index].empty()) check_address(operands, index, extents_[index]);
  }
  for (std::size_t output = operands.arguments.size(); output < operands.size(); ++output) {
    if (extents_[output].empty()) continue;
    const void* written = operands.tensor(output)->data;
    const std::optional<int>& updated = updates_[output - operands.arguments.size()];
    if (updated) check_update(operands, output, *updated);
    for (std::size_t other = 0; other < output; ++other) {
      if (extents_[other].empty() ||
          !intersect(written, extents_[output], operands.tensor(other)->data, extents_[other]))
        continue;
      if (!updated || other >= operands.arguments.size()) {
        check_sharing(operands, output, other, kernel_for(call).pipeline());
        works_in_place |= other < operands.arguments.size();
      } else if (std::cmp_not_equal(other, *updated)) {
        check_apart_from_update(operands, *updated, other);
      }
    }
  }
  if (call.workspace != nullptr) check_workspace(operands, call);
  return works_in_place;
}

void Variant::check_workspace(const Operands& operands, const CallOptions& call) const {
  const std::size_t needed = kernel_for(call).workspace_bytes();
  if (needed == 0) return;
  if (call.workspace_bytes < needed) {
    throw InvalidArgument(
        text("the workspace has {} bytes, but the plan needs {}", call.workspace_bytes, needed));
  }
  if (reinterpret_cast<std::uintptr_t>(call.workspace) % kWorkspaceAlignment != 0) {
    throw InvalidArgument(text("the workspace is at address {}, which is not aligned to {} bytes",
                               call.workspace, kWorkspaceAlignment));
  }
  const ByteSpan used{0, static_cast<std::int64_t>(needed)};
  for (std::size_t index = 0; index < operands.size(); ++index) {
    if (extents_[index].empty()) continue;
    if (intersect(call.workspace, used, operands.tensor(index)->data, extents_[index])) {
      check_apart(operands, index, call.workspace, needed);
    }
  }
}

void Variant::run(const Operands& operands, const CallOptions& call) const {
  const bool works_in_place = check(operands, call);
  Addresses(operands, works_in_place).run(kernel_for(call), device_, call);
}

}  // namespace api

struct Launch::State {
  std::shared_ptr<const api::Variant> variant;
  const target::Kernel* kernel;
  Device device;
  api::Addresses addresses;
  CallOptions call;
  std::vector<Argument> arguments;  ///< They keep quantized tensors alive.
  std::shared_ptr<void> memory;     ///< All else that it holds: on a GPU, through a lease.
};

Launch api::Variant::prepare(const Operands& operands, const CallOptions& call,
                             std::shared_ptr<void> owner) const {
  const bool works_in_place = check(operands, call);
  const target::Kernel& kernel = kernel_for(call);
  kernel.compile(works_in_place);
  const bool is_on_gpu = device_.kind == Device::Kind::cuda;
  Launch::State state{shared_from_this(),
                      &kernel,
                      device_,
                      Addresses(operands, works_in_place),
                      call,
                      {operands.arguments.begin(), operands.arguments.end()},
                      std::move(owner)};
  if (call.workspace == nullptr && kernel.workspace_bytes() > 0) {
    const std::shared_ptr<void> workspace = kernel.allocate_workspace();
    if (is_on_gpu) cuda::keep_if_captured(workspace, device_.index, call.stream);
    state.call.workspace = workspace.get();
    state.memory =
        std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array{workspace, state.memory});
  }
  if (is_on_gpu && state.memory) {
    const auto lease = std::make_shared<cuda::Lease>(state.memory, device_.index, call.stream);
    state.addresses.add(*lease);
    state.memory = lease;
  }
  return Launch(std::make_shared<const Launch::State>(std::move(state)));
}

void Launch::operator()() const { (*this)(state_->call.stream); }

void Launch::operator()(void* stream) const {
  state_->addresses.run(*state_->kernel, state_->device, {stream, state_->call.workspace});
}

}  // namespace fusemm
