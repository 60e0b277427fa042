#include "api/variant.hpp"

#include <utility>

#include "api/addresses.hpp"
#include "api/aliasing.hpp"
#include "api/backends.hpp"
#include "core/dtype.hpp"
#include "fusemm/error.hpp"
#include "tune/tuner.hpp"

namespace fusemm::api {
namespace {

static_assert(kWorkspaceAlignment == lower::kWorkspaceAlignment);

/// More than any address space, and little enough that sums of a few offsets cannot overflow.
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 58;

std::int64_t number_of(const void* address) { return reinterpret_cast<std::intptr_t>(address); }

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

}  // namespace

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
    check_stride_count(*view, [&] { return operands.name(index); });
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
  check(*kernel_, operands, {});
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

bool Variant::check(const target::Kernel& kernel, const Operands& operands, const CallOptions& call) const {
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
        check_sharing(operands, output, other, kernel.pipeline());
        works_in_place |= other < operands.arguments.size();
      } else if (std::cmp_not_equal(other, *updated)) {
        check_apart_from_update(operands, *updated, other);
      }
    }
  }
  if (call.workspace != nullptr) check_workspace(kernel.workspace_bytes(), operands, call);
  return works_in_place;
}

void Variant::check_not_in_place(const Operands& operands) const {
  for (std::size_t result = 0; result < updates_.size(); ++result) {
    const std::size_t output = operands.arguments.size() + result;
    if (updates_[result] || extents_[output].empty()) continue;
    for (std::size_t argument = 0; argument < operands.arguments.size(); ++argument) {
      if (!extents_[argument].empty() && operands.form(argument) == nullptr)
        check_apart_as_prepared(operands, output, argument);
    }
  }
}

void Variant::check_workspace(std::size_t needed, const Operands& operands, const CallOptions& call) const {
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
  const target::Kernel& kernel = kernel_for(call);
  const bool works_in_place = check(kernel, operands, call);
  Addresses(operands, works_in_place).run(kernel, device_, call);
}

}  // namespace fusemm::api
